"""The `plan` command says whether a run fits a slice of accelerators, without using any."""

import json

import jax

from opd_jax import keeping, storage
from opd_jax.config import schema
from opd_jax.errors import UserError, first_line, printable
from opd_jax.workdir import paths as workdirs


def run(
    settings: schema.Settings, topology: str, given_workdir: str | None, lengths: str | None
) -> None:
    """Prints the plan, and writes it to the workdir's plan.json."""
    # On a TPU machine too, it leaves the chips to whatever is using them.
    jax.config.update("jax_platforms", "cpu")
    # A cached program would come without the compiler's report.
    jax.config.update("jax_enable_compilation_cache", False)
    # Imported only now, so that nothing can have started a backend before that.
    from opd_jax.planning import plan, plan_text, slices
    from opd_jax.tracking import console

    workdir = workdirs.locate(given_workdir, settings.origin)
    target = slices.parse(topology)
    with console.messages():
        result = plan.make(settings, target, _lengths(lengths) if lengths else ())
    print(printable(plan_text.describe(result)))
    try:
        keeping.write(workdir / "plan.json", json.dumps(result, indent=2) + "\n")
    except OSError as error:
        raise UserError(
            f"Cannot write plan.json to {workdir}: {first_line(error)}. Give another --workdir."
        ) from error
    print(printable(f"The plan is in {workdir / 'plan.json'}"))


def _lengths(name: str) -> list[int]:
    """Reads the lengths of the responses that a run or an evaluation has saved."""
    path = storage.locate(name)
    try:
        lengths = [len(row["response_ids"]) for row in storage.read_json_lines(path)]
    except (OSError, ValueError, KeyError, TypeError):
        lengths = []
    if not lengths:
        raise UserError(
            f"--lengths is {name}, which holds no saved responses. Give a file of a workdir, such "
            "as rollouts/10.jsonl or eval/0/holdout.jsonl."
        )
    return lengths
