"""Steps that are not a neat block: uneven lengths, a cap far above them, and long prompts."""

import argparse
import json
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks import compare, long_question, opd_side, random_models, workloads

_STEPS = 3
# The weights stay as they are, so that the lengths do too.
_STOPPING = {"rollout.ignore_stop": False, "optimizer.learning_rate": 0.0}


def _pair(scratch: Path, group_size: int, cap: int, mean_length: int = 0) -> workloads.Workload:
    compare.in_fresh_process(random_models.write_narrow, scratch, 8192, (256, 384), mean_length)
    return workloads.random_pair(scratch, group_size, cap)


def _in_turn(
    pair: workloads.Workload, scratch: Path, sides: Mapping[str, dict[str, Any]]
) -> dict[str, tuple[float, list[int]]]:
    """Each side's seconds a step, and its responses' lengths. They take turns, against drift."""
    trainers = {name: opd_side.prepare(pair, scratch, **own)[1] for name, own in sides.items()}
    seconds, lengths = ({name: list[Any]() for name in sides} for _ in range(2))
    for step in range(_STEPS + 1):
        for name, trainer in trainers.items():
            finished, taken = opd_side.timed(trainer.run_step, step + 1)
            if step:  # The first touches its memory.
                seconds[name].append(taken)
                lengths[name] += finished.outputs.rollout.lengths_PG.ravel().tolist()
    for trainer in trainers.values():
        trainer.close()
    return {name: (statistics.mean(seconds[name]), lengths[name]) for name in sides}


def ragged(scratch: Path) -> Iterator[str]:
    pair = _pair(scratch, group_size=32, cap=512, mean_length=128)
    refilled = _STOPPING | {"rollout.slots": 16}
    sides = {
        "even": {"rollout.max_new_tokens": 128},
        "ragged, 16 slots": refilled,
        "ragged, all slots": _STOPPING,
        "ragged, 16 slots, padded": refilled | {"train.length_buckets": 1},
    }
    even = None
    for name, (seconds, lengths) in _in_turn(pair, scratch, sides).items():
        rate = sum(lengths) / _STEPS / seconds
        even = even or rate
        yield (
            f"{name}: {seconds:.1f} s, mean length {statistics.mean(lengths):.0f}, "
            f"{rate:.0f} tokens/s, {rate / even:.0%} of even"
        )
    yield f"TRL, ragged: {compare.in_fresh_process(_trl_rate, pair, scratch):.0f} tokens/s"


def _trl_rate(pair: workloads.Workload, scratch: Path) -> float:
    from benchmarks import trl_side

    stops = json.loads(Path(pair.student, "generation_config.json").read_text())["eos_token_id"]
    run = trl_side.measure(pair, 2, scratch, 8, generation_kwargs={"eos_token_id": stops})
    return run["tokens_per_step"][-1] / run["step_seconds"][-1]


def cap(scratch: Path) -> Iterator[str]:
    pair = _pair(scratch, group_size=32, cap=0, mean_length=32)
    sides = {str(size): _STOPPING | {"rollout.max_new_tokens": size} for size in (1024, 16384)}
    (low, lengths), (high, same) = _in_turn(pair, scratch, sides).values()
    if lengths != same or max(lengths) > 256:
        raise RuntimeError(f"Expected the same responses, ending by 256: {lengths}, {same}.")
    yield f"cap 1,024: {low:.2f} s; cap 16,384: {high:.2f} s, {high / low - 1:+.0%}"


def prompts(scratch: Path) -> Iterator[str]:
    pair, data = _pair(scratch, group_size=8, cap=64), scratch / "long.jsonl"
    data.write_text(
        "".join(json.dumps({"prompt": str(i) * long_question.DIGITS}) + "\n" for i in range(8))
    )
    long = {"data.source": str(data), "data.holdout": 0, "data.max_prompt_tokens": 1024}
    sides = {
        "shared": long | {"rollout.prompts": 1},
        "whole": long | {"rollout.prompts": 8, "rollout.group_size": 1},
    }
    yield _shared_and_whole(pair, scratch, sides)


def turns(scratch: Path) -> Iterator[str]:
    pair = _pair(scratch, group_size=8, cap=64)
    agent = {
        "environment.name": f"{long_question.__file__}:LongQuestion",
        "environment.max_turns": 1,
        "environment.workers": 1,
        "data.source": "",
        "data.max_prompt_tokens": 1024,
        "rollout.prompts": 1,
    }
    sides = {str(shares): agent | {"train.share_prompts": shares} for shares in (True, False)}
    yield _shared_and_whole(pair, scratch, sides)


def _shared_and_whole(pair: workloads.Workload, scratch: Path, sides: Any) -> str:
    (shared, _), (whole, _) = _in_turn(pair, scratch, sides).values()
    return f"shared: {shared:.2f} s; each row whole: {whole:.2f} s, {whole / shared:.1f} times"


def main() -> None:
    cases = {case.__name__: case for case in (ragged, cap, prompts, turns)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs="*", choices=cases, default=cases)
    for name in parser.parse_args().case:
        with tempfile.TemporaryDirectory() as scratch:
            print(name, *cases[name](Path(scratch)), sep="\n  ", flush=True)


if __name__ == "__main__":
    main()
