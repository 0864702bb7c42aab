"""Writes a plan for people to read."""

from collections.abc import Mapping
from typing import Any

from opd_jax.config.overrides import as_flags


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f} GB"


def _verdict(plan: Mapping[str, Any]) -> str:
    needed, limit = plan["bytes_per_chip"], plan["hbm_bytes_per_chip"]
    source = "the compiler's account" if plan["bytes_per_chip_source"] == "compiler" else "estimate"
    amounts = f"{_gigabytes(needed)} of {_gigabytes(limit)} a chip, by {source}"
    if plan["fits"]:
        return f"It fits {plan['topology']}: {amounts}. {1 - needed / limit:.0%} is free."
    if needed <= limit:
        return f"It does not fit {plan['topology']}: the compiler ran out of {_gigabytes(limit)}."
    return f"It does not fit {plan['topology']}: {amounts}."


def _advice(plan: Mapping[str, Any]) -> list[str]:
    if plan["fits"]:
        return []
    if not (proposal := plan["proposal"]):
        return [
            "A short search found no layout that fits a slice of this family. Use smaller "
            "models, or lower rollout.max_new_tokens or data.max_prompt_tokens."
        ]
    size = _gigabytes(proposal["bytes_per_chip"])
    if proposal["topology"] == plan["topology"]:
        lead = f"This layout fits, at {size} a chip:"
    else:
        lead = f"The smallest slice found to fit is {proposal['topology']}, at {size} a chip:"
    return [lead, f"  {as_flags(proposal['layout'])}"]


def _pass(loop: Mapping[str, Any]) -> str:
    read, of_cache = _gigabytes(loop["bytes_read"]), _gigabytes(loop["cache_bytes_read"])
    exchanges = sum(collective["count"] for collective in loop["collectives"])
    copies = sum(loop["cache_copies"].values())
    return (
        f"  reads {read} ({of_cache} of the cache {loop['cache']}), {exchanges} collectives, "
        + (f"{copies} copies of a cache array" if copies else "no copy of the cache")
    )


def describe(whole: Mapping[str, Any]) -> str:
    if "stages" not in whole:
        return _of_run(whole)
    parts = [
        f"The stage {name}\n{own.get('note') or _of_run(own)}"
        for name, own in whole["stages"].items()
    ]
    misfits = ", ".join(name for name, own in whole["stages"].items() if own.get("fits") is False)
    verdict = (
        f"These stages do not fit {whole['topology']}: {misfits}."
        if misfits
        else f"Every training stage fits {whole['topology']}. The largest is {whole['stage']}."
    )
    return "\n\n".join([*parts, verdict])


def _of_run(plan: Mapping[str, Any]) -> str:
    lines = [f"Layout on {plan['chips']} chip(s)", f"  {as_flags(plan['layout'])}", "Memory a chip"]
    if "tasks" in plan:
        sizes = ", ".join(
            f"{n} {_gigabytes(t['bytes_per_chip'])}" for n, t in plan["tasks"].items()
        )
        lines[-1] += f" ({sizes}). What follows is the worst task's, {plan['task']}"
    lines += [f"  {part:<14}{_gigabytes(size):>10}" for part, size in plan["bytes_by_part"].items()]
    lines.append("The scratch by phase, an estimate from shapes")
    for phase, parts in plan["estimated_scratch_bytes"].items():
        sizes = ", ".join(f"{part} {size / 1e9:.2f}" for part, size in parts.items())
        lines.append(f"  {phase:<14}{_gigabytes(sum(parts.values())):>10}  ({sizes})")
    if (kernels := plan["attention_kernels"]) is not None:
        named = ", ".join(kernels) or "none, only plain XLA"
        lines.append(f"Compiled in {plan['compile_seconds']:.0f} s. Attention kernels: {named}")
    if plan["token_loops"]:
        lines.append(
            "A pass of the token loop on a chip, beside the live pages that a kernel reads"
        )
        lines += map(_pass, plan["token_loops"])
    if (collectives := plan["decoding_collectives"]) is not None:
        lines.append("Collectives in a decoding step" + ("" if collectives else ": none"))
        lines += [
            f"  {each['count']:>4} x {each['operation']:<20}{' '.join(each['arrays'])}"
            for each in collectives
        ]
    lines.append("Roofline, an estimate: all lengths at their caps, peak rates, no communication")
    lines += [
        f"  {phase:<14}{work['seconds']:>8.3g} s  bound by {work['bound_by']}"
        for phase, work in plan["roofline_estimate"].items()
    ]
    lines.append(
        "A step with shorter responses, an estimate on the same terms, with a token a pass"
    )
    for name, phases in plan["estimated_step_seconds"].items():
        parts = ", ".join(f"{phase} {seconds:.3g}" for phase, seconds in phases.items())
        lines.append(f"  {name:<14}{sum(phases.values()):>8.3g} s  ({parts})")
    return "\n".join([*lines, "", _verdict(plan), *_advice(plan)])
