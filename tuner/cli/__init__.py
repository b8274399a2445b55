"""The `tuner` command. Each module here holds a group of commands, which import what they need when run."""

import logging
import re
import sys
from typing import Annotated

import typer

from tuner.cli import database, history, lookup, ops, replay, run, serve, show, sweep, worker
from tuner.cli.output import complain
from tuner.spec.errors import InputError, TunerError

app = typer.Typer(
    help="Tune GPU kernels, keep the winners, and serve them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _group in (run, sweep, ops, lookup, serve, worker, show, history, database, replay):
    app.add_typer(_group.app)
    for _command in _group.app.registered_commands:  # Else the list of commands cuts their summaries short.
        _command.short_help = re.split(r"(?<=\.)\s", _command.callback.__doc__ or "")[0]


def _print_version(asked: bool) -> None:
    if asked:
        from tuner.spec.provenance import version

        print(f"cutedsl-tuner {version('cutedsl-tuner')}")
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    logging.basicConfig(format="tuner: %(message)s")


def main(args: list[str] | None = None) -> None:
    """Run a command and exit: with 2 for bad input, 1 for any other failure, and 130 after Ctrl-C."""
    try:
        app(args, prog_name="tuner")
    except TunerError as error:
        complain(str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
