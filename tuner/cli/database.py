"""The commands that move results in and out of the database."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tuner.cli.options import Db, Json, OnlyArch, OnlyGpu, OnlyOp, only
from tuner.cli.output import print_json, say

if TYPE_CHECKING:
    from tuner.db.documents import Merged

app = typer.Typer()

File = Annotated[Path, typer.Argument(metavar="FILE", readable=False)]
Force = Annotated[bool, typer.Option("--force", help="Replace standing winners, beaten or not.")]


@app.command()
def export(
    file: File,
    trials: Annotated[bool, typer.Option("--trials", help="Write every trial too.")] = False,
    brief: Annotated[
        bool, typer.Option("--brief", help="Leave the finals out: all that dispatch needs.")
    ] = False,
    op: OnlyOp = None,
    arch: OnlyArch = None,
    gpu: OnlyGpu = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Write the standing winners to a JSON file that the runtime can read. FILE.gz is compressed."""
    from tuner.search.exchange import export_file
    from tuner.spec.labels import counted

    written = export_file(file, db, trials, brief, **only(op, arch, gpu))
    if as_json:
        print_json(written)
    else:
        counts = f"{counted(written['winners'], 'winner')} and {counted(written['trials'], 'trial')}"
        say(f"Wrote {counts} of revision {written['revision']} to {file}.")


@app.command("import")
def import_(file: File, force: Force = False, db: Db = None, as_json: Json = False) -> None:
    """Add an exported file's results. A standing winner stays unless it was beaten or is stale."""
    from tuner.search.exchange import import_file

    _report(import_file(file, db, force), as_json)


@app.command()
def push(
    url: Annotated[str | None, typer.Option(help="The service. [default: TUNER_URL]")] = None,
    force: Force = False,
    op: OnlyOp = None,
    arch: OnlyArch = None,
    gpu: OnlyGpu = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Send winners and trials to a service, which takes them as `import` does. Needs TUNER_PUBLISH_TOKEN."""
    from tuner.db.connection import Database
    from tuner.search import exchange

    with Database(db, "read") as database:
        _report(exchange.push(database, url, force=force, **only(op, arch, gpu)), as_json)


@app.command()
def migrate(db: Db = None, as_json: Json = False) -> None:
    """Create the database's tables, or bring them up to this release."""
    from tuner.db.connection import Database
    from tuner.db.schemas import SCHEMA

    with Database(db, "migrate") as database:
        if as_json:
            print_json({"database": database.name, "schema": SCHEMA})
        else:
            say(f"{database.name} is at schema {SCHEMA}.")


def _report(merged: Merged, as_json: bool) -> None:
    from tuner.spec.labels import bucket_label, counted

    if as_json:
        print_json(merged.model_dump(mode="json"))
        return
    for one in merged.skipped:
        say(f"Skipped {one.op} on {one.gpu}, {bucket_label(one.key)}: {one.reason}.")
    say(
        f"Winners: {merged.promoted} promoted, {merged.unchanged} unchanged, {len(merged.skipped)} skipped. "
        f"{counted(merged.new_trials, 'new trial')}. The revision is {merged.revision}."
    )
    if merged.skipped:
        say("--force promotes the skipped ones too.")
