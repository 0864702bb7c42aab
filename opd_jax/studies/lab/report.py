"""The finished arms' results, as Markdown tables."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opd_jax.evaluation import statistics
from opd_jax.evaluation.statistics import Estimate
from opd_jax.studies.lab import arms, claims, site

Results = Mapping[str, Mapping[str, Any]]


def read(lab: site.Site) -> Results:
    """A number that was not finite is stored as null."""

    def numbers(row: dict[str, Any]) -> dict[str, Any]:
        return {name: math.nan if value is None else value for name, value in row.items()}

    return {
        name: json.loads(lab.result(name).read_text(), object_hook=numbers)
        for name in arms.ARMS
        if lab.result(name).exists()
    }


def as_markdown(results: Results) -> str:
    sections = [f"## Claims\n\n{claims_table(results)}"]
    for title, group in arms.GROUPS.items():
        if rows := [_arm_row(name, results[name]) for name in group if name in results]:
            header = "Arm", "Rate", "Accuracy, %", "Held-out KL", "Gradient variance", "Noise"
            sections.append(f"## {title}\n\n{_table(header, rows)}")
    return "\n\n".join(sections) + "\n"


def claims_table(results: Results) -> str:
    seeds, rows = {name: result["seeds"] for name, result in results.items()}, []
    for claim in claims.CLAIMS:
        if {*claim.more, *claim.less} <= seeds.keys():
            difference = claims.measure(claim, seeds)
            names = " - ".join([" + ".join(map(_code, claim.more)), *map(_code, claim.less)])
            if claim.kind == "variance":
                shown = f"{_interval(difference, '+.3g')} in noise"
            else:
                shown = f"{_interval(difference, '+.1f', 100)} points"
            rows.append((claim.source, claim.text, names, shown, claims.verdict(claim, difference)))
    return _table(("Source", "Claim", "Arms", "Measured", "Verdict"), rows)


def _arm_row(name: str, result: Mapping[str, Any]) -> list[str]:
    def mean(metric: str) -> Estimate:
        return statistics.mean([seed[metric] for seed in result["seeds"]], minimum=0)

    accuracy = mean("accuracy")
    accuracy = dataclasses.replace(accuracy, high=min(accuracy.high, 1))
    scores = [_interval(accuracy, ".1f", 100), _interval(mean("kl"), ".3f")]
    if not arms.ARMS[name].trains:
        return [_code(name), "untrained", *scores, "", ""]
    noise = statistics.mean(claims.noise(result["seeds"]), minimum=0)
    spread = _interval(mean("gradient_variance"), ".3g"), _interval(noise, ".3g")
    return [_code(name), f"{result['rate']:g}", *scores, *spread]


def _code(name: str) -> str:
    return f"`{name}`"


def _interval(estimate: Estimate, form: str, scale: float = 1) -> str:
    value, low, high = (format(scale * x, form) for x in dataclasses.astuple(estimate))
    return f"{value} [{low}, {high}]"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
