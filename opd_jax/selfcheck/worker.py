"""This process holds the devices. It runs the checks in order, and sends `command` each result."""

import dataclasses
import gc
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax

from opd_jax import hosts
from opd_jax.errors import UserError, first_line, redacted, suggestion
from opd_jax.selfcheck import (
    attention,
    ceilings,
    layers,
    long_tail,
    recipe,
    results,
    small_step,
    speed,
)
from opd_jax.selfcheck.results import Check, Result


def all_checks(tiny: bool, deadline: float) -> list[Check]:
    """Lists them with the most important first."""
    return [
        *attention.checks(tiny),
        *small_step.checks(tiny),
        *long_tail.checks(tiny),
        *layers.checks(tiny),
        *ceilings.checks(tiny),
        *speed.checks(tiny),
        *recipe.checks(tiny, deadline),
    ]


def serve(checks_for: Callable[[bool, float], list[Check]] = all_checks) -> None:
    orders = json.loads(sys.argv[1])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The command ends this process.
    threading.Thread(target=_exit_with_the_command, daemon=True).start()
    # A cached program would hide how long compiling takes.
    jax.config.update("jax_enable_compilation_cache", False)
    pipe = os.fdopen(orders["pipe"], "w")

    def send(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=pipe, flush=True)

    try:
        with hosts.together():
            tiny = orders["tiny"] or jax.default_backend() == "cpu"
            checks = _chosen(checks_for(tiny, orders["deadline"]), orders["only"])
            # After a restart, one host may have got further than another.
            first = max(hosts.all_gather(orders["first"]))
            limits = {check.name: check.seconds for check in checks}
            send({"device": _device(tiny), "host": hosts.index(), "limits": limits, "first": first})
            for check in checks[first:]:
                left = min(hosts.all_gather(orders["deadline"] - time.time()))
                has_time = orders["only"] or left > check.leaves * orders["whole_seconds"]
                skipped = Result(check.name, None, note=results.NOT_REACHED)
                send(_of_all_hosts(_run(check) if has_time else skipped))
    except UserError as error:
        send({"error": str(error)})


def _exit_with_the_command() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _chosen(checks: list[Check], only: str | None) -> list[Check]:
    if only is None:
        return checks

    def names_of(check: Check) -> set[str]:
        parts = check.name.split("/")
        return {"/".join(parts[: end + 1]) for end in range(len(parts))}

    wanted = [name.strip() for name in only.split(",")]
    known = set().union(*map(names_of, checks))
    if unknown := [name for name in wanted if name not in known]:
        raise UserError(f"--only names no check {unknown[0]!r}. {suggestion(unknown[0], known)}")
    return [check for check in checks if names_of(check) & set(wanted)]


def _device(tiny: bool) -> dict[str, Any]:
    device = jax.devices()[0]
    return {
        "platform": device.platform,
        "kind": device.device_kind,
        "count": jax.device_count(),
        "hosts": hosts.count(),
        "jax": jax.__version__,
        "tiny": tiny,
    }


def _run(check: Check) -> Result:
    result, started = Result(check.name), time.perf_counter()
    try:
        check.run(result)
    except results.Skipped as reason:
        if result.passed:
            result.passed, result.note = None, str(reason)
    except Exception as error:
        print(redacted(traceback.format_exc()), file=sys.stderr)
        result.require(False, f"{type(error).__name__}: {first_line(error)}.")
    result.seconds = round(time.perf_counter() - started, 1)
    gc.collect()  # The next check needs the devices' memory.
    return result


def _of_all_hosts(result: Result) -> dict[str, Any]:
    """Returns the result of the first host on which the check failed, or else host 0's."""
    by_host: Sequence[dict[str, Any]] = hosts.all_gather(dataclasses.asdict(result))
    failed = [host for host, each in enumerate(by_host) if each["passed"] is False]
    if not failed or len(by_host) == 1:
        return by_host[0]
    first = by_host[failed[0]]
    return first | {"note": f"On host {', '.join(map(str, failed))}: {first['note']}"}


if __name__ == "__main__":
    serve()
