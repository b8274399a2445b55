"""The commands that move results in and out of the database."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tuner.cli.options import Db, Json, OnlyArch, OnlyGpu, OnlyOp, ServiceUrl, note_local, only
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

    note_local(db, "`tuner pull` brings a service's results into it.")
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

    note_local(db, "`tuner push` sends its results to a service.")
    _report(import_file(file, db, force), as_json)


@app.command()
def push(
    url: ServiceUrl = None,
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
def pull(
    url: ServiceUrl = None,
    force: Force = False,
    op: OnlyOp = None,
    arch: OnlyArch = None,
    gpu: OnlyGpu = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Add a service's winners and trials to the database, as `import` does."""
    from tuner.search import exchange
    from tuner.search.remote import Service

    _report(exchange.pull(Service.required(url), db, force, **only(op, arch, gpu)), as_json)


@app.command()
def backup(file: File, url: ServiceUrl = None, db: Db = None) -> None:
    """Copy the whole database to a SQLite file, even while it is in use.

    From a service it needs TUNER_PUBLISH_TOKEN.
    """
    from tuner.db.connection import Database
    from tuner.search.exchange import back_up
    from tuner.search.remote import Service

    service = Service.named(url, db)
    with nullcontext(service) if service else Database(db, "read") as source:
        back_up(file, source)
    say(f"Copied {source.name} to {file}.")


@app.command()
def restore(
    file: File,
    force: Annotated[bool, typer.Option("--force", help="Erase what the database holds.")] = False,
    db: Db = None,
) -> None:
    """Make the database hold what a backup does, even while it is in use."""
    from tuner.db import backup

    note_local(db, "Restore on the service's own database.")
    say(f"Restored {backup.restore(file, db, force)} from {file}.")


@app.command()
def migrate(db: Db = None, as_json: Json = False) -> None:
    """Create the database's tables, or bring them up to this release."""
    from tuner.db.connection import Database
    from tuner.db.schemas import SCHEMA

    note_local(db)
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
    if merged.withdrawn:
        say(f"Withdrew {counted(merged.withdrawn, 'winner')} that the new trials disprove.")
    say(
        f"Winners: {merged.promoted} promoted, {merged.unchanged} unchanged, {len(merged.skipped)} skipped. "
        f"{counted(merged.new_trials, 'new trial')}. The revision is {merged.revision}."
    )
    if forcible := sum(one.can_be_forced for one in merged.skipped):
        say(f"--force promotes {forcible} of the skipped ones too.")
