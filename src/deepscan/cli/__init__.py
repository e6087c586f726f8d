"""The `deepscan` program: argument parsing, logging and exit codes.

Commands import the library when they run, so that `--help` imports no numerical library.
"""

import argparse
import atexit
import io
import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

import deepscan
from deepscan.cli import analysis, installation, models, prediction
from deepscan.errors import (
    EXIT_FAILED,
    EXIT_INTERRUPTED,
    EXIT_PARTIAL,
    DeepscanError,
    PartialResultError,
    RunInterrupted,
)
from deepscan.system.process import configure_allocator, exit_immediately
from deepscan.urls import redact_secrets

COMMANDS = {
    command.name: command
    for command in (
        prediction.PREDICT,
        prediction.INSPECT,
        analysis.PLOT,
        analysis.SUMMARIZE,
        analysis.SAMPLE,
        analysis.EVALUATE,
        models.TRAIN,
        models.MODELS,
        prediction.SLURM,
        installation.DEMO,
        installation.DOCTOR,
    )
}


class _RedactingFormatter(logging.Formatter):
    """Redacts the URLs in each message, and in the chain of exceptions that `--verbose` shows."""

    def format(self, record: logging.LogRecord) -> str:
        return redact_secrets(super().format(record))


def run_program() -> NoReturn:
    """Run `main` in a process that deepscan owns, and exit with its code."""
    configure_allocator()
    exit_code = EXIT_FAILED
    atexit.register(lambda: exit_immediately(exit_code))  # Registered first, so it runs last.
    try:
        exit_code = main()
    except SystemExit as argparse_exit:
        exit_code = int(argparse_exit.code or 0)
    if exit_code == EXIT_INTERRUPTED:
        exit_immediately(exit_code)
    sys.exit(exit_code)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, which defaults to `sys.argv[1:]`, and return its exit code."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = COMMANDS[_build_main_parser().parse_args(arguments[:1]).command]
    args = command.parse_arguments(arguments[1:])

    if isinstance(sys.stdout, io.TextIOWrapper):  # Class names may not fit the console's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("deepscan")
    handler, previous_level = logging.StreamHandler(), logger.level
    handler.setFormatter(_RedactingFormatter())
    logger.addHandler(handler)
    logger.setLevel(args.log_level)
    try:
        command.execute(args)
    except (RunInterrupted, KeyboardInterrupt) as error:
        logger.error("deepscan: %s", str(error) or "Interrupted.")
        return EXIT_INTERRUPTED
    except (DeepscanError, OSError) as error:
        logger.error("deepscan: error: %s", error, exc_info=args.verbose)
        return EXIT_PARTIAL if isinstance(error, PartialResultError) else EXIT_FAILED
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
    return 0


def _build_main_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="deepscan",
        description=deepscan.__doc__,
        epilog="`deepscan COMMAND --help` describes a command, with an example.",
    )
    parser.add_argument("--version", action="version", version=f"deepscan {deepscan.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparsers.add_parser(name, help=command.summary)
    return parser
