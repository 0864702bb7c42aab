"""The command line: `python -m opd_jax.main`, also installed as `opd`."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from opd_jax import keeping
from opd_jax.config import schema
from opd_jax.errors import UserError, exit_code, first_line, printable
from opd_jax.hosts import gpu_memory

# All else is imported where it is used: `selfcheck` runs with no other package than JAX's own.

_OVERRIDE = "--config."
_COMMANDS = "train", "export", "eval", "write", "compare", "report", "plan", "doctor", "selfcheck"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="opd",
        description="On-policy distillation of language models.",
        epilog="Any setting can be overridden: --config.steps=10 --config.rollout.top_p=0.95",
        allow_abbrev=False,
    )
    parser.add_argument(
        "command",
        nargs="?",
        default="train",
        choices=_COMMANDS,
        help="train (the default; resumes if it can); export the workdir's latest checkpoint; "
        "eval student.model on eval.sources; write the teacher's responses to a data file; "
        "compare two evaluations; report on workdirs in HTML; plan for TPUs or GPUs; "
        "have doctor check the student, the teacher and the task before training; "
        "or selfcheck the devices at hand",
    )
    parser.add_argument(
        "evaluations",
        nargs="*",
        metavar="FOLDER",
        help="for compare: the earlier, then the later; for report: more workdirs",
    )
    parser.add_argument(
        "--config",
        default=schema.DEFAULT_CONFIG,
        metavar="FILE[:PRESET]",
        help="default: %(default)s",
    )
    parser.add_argument(
        "--workdir",
        action="append",
        dest="workdirs",
        default=[],
        metavar="DIR",
        help="default: runs/<config name>[-<preset>]; report takes several",
    )
    parser.add_argument("--output", metavar="FILE", help="for report; default: DIR/report.html")
    parser.add_argument("--topology", metavar="SLICE", help="for plan: v6e-16, 2xv5e-256, h100-8")
    add = parser.add_argument_group("selfcheck").add_argument
    add("--tiny", action="store_true", help="use small shapes, as on a CPU")
    add("--minutes", type=float, metavar="N", help="end within this time; default: 9")
    add("--only", metavar="NAMES", help="run only these checks or groups: attention,step/sharded")
    return parser


def _split_overrides(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Takes out `--config.KEY=VALUE`, `--config.KEY VALUE`, and `--config.KEY` meaning True."""
    overrides, others, remaining = {}, [], list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith(_OVERRIDE):
            others.append(argument)
            continue
        key, equals, value = argument.removeprefix(_OVERRIDE).partition("=")
        if not equals:
            from opd_jax.config import overrides as overriding

            if remaining and not remaining[0].startswith("--"):
                value = remaining.pop(0)
            elif overriding.type_of(key) in (bool, bool | None):
                value = "True"
            else:
                raise UserError(f"{argument} has no value. Write {argument}=VALUE.")
        overrides[key] = value
    return overrides, others


def _run(arguments: Sequence[str]) -> None:
    overrides, others = _split_overrides(arguments)
    parser = _parser()
    options = parser.parse_intermixed_args(others)
    options.workdir = options.workdirs[-1] if options.workdirs else None
    if options.command == "selfcheck":
        return _selfcheck(options, overrides)
    if options.tiny or options.minutes is not None or options.only is not None:
        raise UserError("--tiny, --minutes and --only are for selfcheck: opd selfcheck --tiny")
    from opd_jax.config import files, stages, validation
    from opd_jax.workdir import paths as workdirs

    if options.command == "report":
        given = [*options.workdirs, *options.evaluations]
        return _report(given or [workdirs.locate(None, options.config)], options.output)
    if options.output:
        raise UserError("--output is for report. The other commands write to --workdir.")
    if options.command == "compare":
        return _compare(options.evaluations)
    if options.evaluations:
        parser.error(printable(f"unrecognized arguments: {' '.join(options.evaluations)}"))
    if (options.command == "plan") != bool(options.topology):
        raise UserError("plan and --topology go together: opd plan --topology=v6e-16 --config=...")
    config = files.load_config(options.config, overrides)
    # Ahead of the slow imports, so a typo is told at once.
    is_about_training = options.command in ("train", "plan", "doctor")
    settings = validation.resolve(config, needs_teacher=is_about_training)
    if settings.stages and is_about_training:
        stages.resolve(settings)
    if options.command == "train":
        from opd_jax.training import loop

        loop.train(config, options.workdir)
    elif options.command == "plan":
        _plan(settings, options.topology, workdirs.locate(options.workdir, settings.origin))
    elif options.command == "doctor":
        from opd_jax.doctoring import command

        command.doctor(config, options.workdir)
    elif options.command == "write":
        from opd_jax.teacher_data import writing

        writing.write_responses(config, options.workdir)
    elif options.command == "eval":
        from opd_jax.training.stages import commands

        commands.evaluate(config, options.workdir)
    else:
        from opd_jax.training.stages import commands

        dtype = settings.export.dtype if "export.dtype" in overrides else None
        commands.export_checkpoint(workdirs.locate(options.workdir, settings.origin), dtype)


def _selfcheck(options: argparse.Namespace, overrides: dict[str, str]) -> None:
    from opd_jax.selfcheck import command

    others = overrides, options.evaluations, options.output, options.topology
    if any(others) or options.config != schema.DEFAULT_CONFIG:
        raise UserError("selfcheck takes only --tiny, --minutes, --only and --workdir.")
    command.run(options.workdir, tiny=options.tiny, minutes=options.minutes, only=options.only)


def _plan(settings: schema.Settings, topology: str, workdir: Path) -> None:
    import jax

    # On a TPU machine too, it leaves the chips to whatever is using them.
    jax.config.update("jax_platforms", "cpu")
    # A cached program would come without the compiler's report.
    jax.config.update("jax_enable_compilation_cache", False)
    from opd_jax.planning import slices, staged_plan
    from opd_jax.tracking import console

    target = slices.parse(topology)
    with console.messages():
        result = staged_plan.make(settings, target)
    print(printable(staged_plan.describe(result)))
    try:
        keeping.write(workdir / "plan.json", json.dumps(result, indent=2) + "\n")
    except OSError as error:
        raise UserError(
            f"Cannot write plan.json to {workdir}: {first_line(error)}. Give another --workdir."
        ) from error
    print(printable(f"The plan is in {workdir / 'plan.json'}"))


def _report(folders: Sequence[str | Path], output: str | None) -> None:
    from opd_jax.reporting import page

    print(printable(f"The report is in {page.report(*folders, output=output)}"))


def _compare(folders: Sequence[str]) -> None:
    if len(folders) != 2:
        raise UserError("compare takes two evaluations: opd compare runs/a/eval/0 runs/a/eval/100")
    from opd_jax.evaluation import comparison, scores
    from opd_jax.tracking import console

    with console.messages():
        differences = comparison.compare(*folders)
    print("Paired differences, with 95% intervals:")
    print(printable(scores.as_table(differences, sign="+")))


def main(arguments: Sequence[str] | None = None) -> int:
    # Otherwise TensorFlow logs its start-up, and transformers advises installing PyTorch.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    gpu_memory.claim()
    return exit_code(
        lambda: _run(sys.argv[1:] if arguments is None else arguments),
        "Interrupted. Training, evaluation and writing resume from what was last saved.",
    )


if __name__ == "__main__":
    sys.exit(main())
