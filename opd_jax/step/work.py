"""A step counts its own work, which gives figures of speed that hold on any machine."""

from collections.abc import Iterable, Sequence

from opd_jax.step.program import StepOutputs


def scalars(outputs: StepOutputs, prompts: Iterable[Sequence[int]]) -> dict[str, float]:
    """Takes a step's outputs on the host, and the student's prompts, in which equal ones recur."""
    assert outputs.decoded
    passes, slot_passes, kept_tokens = map(int, outputs.decoded)
    counted = {"perf/decode_steps": float(passes)}
    if slot_passes:
        counted["perf/slot_use"] = kept_tokens / slot_passes
    if real := sum(map(len, {*map(tuple, prompts)})) + int(outputs.rollout.lengths_PG.sum()):
        counted["perf/padding"] = int(outputs.updates.positions.sum()) / real
    return counted
