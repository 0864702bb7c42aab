"""Ends a function as the command line would end a command."""

from opd_jax import errors


def exit_code(command):
    try:
        command()
    except (Exception, KeyboardInterrupt) as error:
        return errors.report_failure(error, "Interrupted.")
    return 0
