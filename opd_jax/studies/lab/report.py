"""Judges the claims by the finished arms' results, and writes both as Markdown tables."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opd_jax.evaluation import statistics
from opd_jax.evaluation.statistics import Estimate
from opd_jax.studies.lab import arms, budgets, site

# A gain in accuracy that is surely under this counts as none.
NEGLIGIBLE = 0.03

# By arm, each seed's measurements.
Seeds = Mapping[str, Sequence[Mapping[str, float]]]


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
        seeds = {name: results[name]["seeds"] for name in group if name in results}
        if curves := {
            name: [seed["curve"] for seed in own]
            for name, own in seeds.items()
            if all("curve" in seed for seed in own)
        }:
            sections.append(_budgets_table(curves))
    return "\n\n".join(sections) + "\n"


def claims_table(results: Results) -> str:
    seeds, rows = {name: result["seeds"] for name, result in results.items()}, []
    for claim in arms.CLAIMS:
        if {*claim.more, *claim.less} <= seeds.keys():
            difference = measure(claim, seeds)
            names = " - ".join([" + ".join(map(_code, claim.more)), *map(_code, claim.less)])
            if claim.kind == "variance":
                shown = f"{_interval(difference, '+.3g')} in noise"
            else:
                shown = f"{_interval(difference, '+.1f', 100)} points"
            rows.append((claim.source, claim.text, names, shown, verdict(claim, difference)))
    return _table(("Source", "Claim", "Arms", "Measured", "Verdict"), rows)


def _budgets_table(curves: Mapping[str, Sequence[budgets.Curve]]) -> str:
    runs = [own for seeds in curves.values() for own in seeds]
    limits = {cost: budgets.common(runs, cost) for cost in budgets.COSTS}
    rows = []
    for name, seeds in curves.items():
        spent = [f"{np.mean([own[-1][cost] for own in seeds]):,.0f}" for cost in limits]
        reached = ([budgets.accuracy_at(own, *limit) for own in seeds] for limit in limits.items())
        rows.append([_code(name), *spent, *map(_accuracy, reached)])
    at_limits = (f"Accuracy at {limit:,.0f} {cost}, %" for cost, limit in limits.items())
    return _table(("Arm", "Trained tokens", "Passes", *at_limits), rows)


def _accuracy(by_seed: Sequence[float]) -> str:
    mean = statistics.mean(by_seed, minimum=0)
    return _interval(dataclasses.replace(mean, high=min(mean.high, 1)), ".1f", 100)


def _arm_row(name: str, result: Mapping[str, Any]) -> list[str]:
    def mean(metric: str) -> Estimate:
        return statistics.mean([seed[metric] for seed in result["seeds"]], minimum=0)

    scores = [
        _accuracy([seed["accuracy"] for seed in result["seeds"]]),
        _interval(mean("kl"), ".3f"),
    ]
    if broken := sum("broke" in seed for seed in result["seeds"]):
        scores[0] += f", with 0 for {broken} that broke"
    if not arms.ARMS[name].trains:
        return [_code(name), "untrained", *scores, "", ""]
    mean_noise = statistics.mean(noise(result["seeds"]), minimum=0)
    spread = _interval(mean("gradient_variance"), ".3g"), _interval(mean_noise, ".3g")
    return [_code(name), f"{result['rate']:g}", *scores, *spread]


def _code(name: str) -> str:
    return f"`{name}`"


def _interval(estimate: Estimate, form: str, scale: float = 1) -> str:
    value, low, high = (format(scale * x, form) for x in dataclasses.astuple(estimate))
    return f"{value} [{low}, {high}]"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def noise(seeds: Sequence[Mapping[str, float]]) -> np.ndarray:
    """Returns each seed's variance over the squared mean gradient, whatever the loss's scale.

    The seeds begin with the same weights, or nearly, so they share one estimate of the latter.
    """
    signal = np.mean([seed["gradient_signal"] for seed in seeds])
    return np.array([seed["gradient_variance"] for seed in seeds]) / signal


def measure(claim: arms.Claim, results: Seeds) -> Estimate:
    """Pairs the arms by seed: a seed has the same prompts and test problems in every arm."""

    def total(names: Sequence[str]) -> np.ndarray:
        if claim.kind == "variance":
            return np.sum([noise(results[name]) for name in names], axis=0)
        return np.sum([[seed["accuracy"] for seed in results[name]] for name in names], axis=0)

    return statistics.mean_difference(total(claim.more), total(claim.less))


def verdict(claim: arms.Claim, difference: Estimate) -> str:
    if claim.kind == "no_gain":
        holds, is_opposite = difference.high < NEGLIGIBLE, difference.low > NEGLIGIBLE
    else:
        holds, is_opposite = difference.low > 0, difference.high < 0
    yes, no = ("Yes", "No") if claim.source == "Ours" else ("Reproduced", "Not reproduced")
    return yes if holds else f"{no}: {'the opposite' if is_opposite else 'no clear difference'}"
