"""`tuner run`: starts a program whose Triton kernels are tuned as it calls them."""

from typing import Annotated

import typer

from tuner.cli.output import complain
from tuner.live.command import exec_with_tuner

app = typer.Typer()


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(metavar="[--] COMMAND...", show_default=False)],
) -> None:
    """Run a program with every @triton.autotune kernel tuned once and stored.

    It applies to each Python process that the command starts. The command takes this one's place, so its
    output, signals and exit status are its own.
    """
    try:
        exec_with_tuner(command)
    except (OSError, ValueError) as error:
        advice = ": put `python` before a script" if command[0].endswith(".py") else ""
        cause = getattr(error, "strerror", None) or error
        complain(f"cannot run {command[0]} ({cause}){advice}")
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None
