"""The `tuner` command. Each module here holds a group of commands, which import what they need when run."""

import logging
import sys

import typer

from tuner.cli import database, history, lookup, replay, serve, sweep
from tuner.cli.output import printable
from tuner.spec.errors import InputError, TunerError

app = typer.Typer(
    help="Tune GPU kernels, keep the winners, and serve them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(sweep.app)
app.add_typer(lookup.app)
app.add_typer(serve.app)
app.add_typer(history.app)
app.add_typer(database.app)
app.add_typer(replay.app)


@app.callback()
def _group() -> None:
    logging.basicConfig(format="tuner: %(message)s")


def main(args: list[str] | None = None) -> None:
    """Run a command and exit: with 2 for bad input, 1 for any other failure, and 130 after Ctrl-C."""
    try:
        app(args, prog_name="tuner")
    except TunerError as error:
        print(f"tuner: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
