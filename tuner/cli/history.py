"""The commands that list revisions, and go back to one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from tuner.cli.options import Db, Json, OnlyArch, OnlyGpu, OnlyOp, only
from tuner.cli.output import print_json, say

if TYPE_CHECKING:
    from tuner.db.history import Revision

app = typer.Typer()
_CHANGES_SHOWN = 10


@app.command()
def history(
    op: OnlyOp = None,
    arch: OnlyArch = None,
    gpu: OnlyGpu = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="How many revisions.")] = 20,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List the latest revisions, and the winners that each changed."""
    from tuner.db import history
    from tuner.db.connection import Database

    with Database(db, "read") as database:
        revisions = history.history(database, limit, **only(op, arch, gpu))
    if as_json:
        print_json([_revision_json(revision) for revision in revisions])
    elif not revisions:
        say(f"No revisions in {database.name}.")
    for revision in () if as_json else revisions:
        _print_revision(revision)


@app.command()
def rollback(
    revision: Annotated[
        int | None, typer.Argument(min=0, help="[default: the one before the latest]")
    ] = None,
    op: OnlyOp = None,
    arch: OnlyArch = None,
    gpu: OnlyGpu = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Make the winners of an earlier revision stand again. This is a new revision: nothing is erased."""
    from tuner.db import history
    from tuner.db.connection import Database

    with Database(db) as database:
        made = history.rollback(database, revision, **only(op, arch, gpu))
    if as_json:
        print_json(_revision_json(made) if made else {"revision": None, "changes": []})
    elif made:
        _print_revision(made)
    else:
        say("Nothing changed: those winners already stand.")


def _revision_json(revision: Revision) -> dict[str, Any]:
    from tuner.spec.keys import key_to_json

    changes = [
        {**key_to_json(one.key), "before": one.before, "after": one.after, "time_us": one.time_us}
        for one in revision.changes
    ]
    made = {"created_at": revision.created_at, "action": revision.action, "note": revision.note}
    return {"revision": revision.number, **made, "changes": changes}


def _print_revision(revision: Revision) -> None:
    from tuner.spec.labels import bucket_label, date_label, fields_text

    what = f"{revision.action} {revision.note}".strip()
    say(f"Revision {revision.number}, {date_label(revision.created_at)}: {what}")
    for one in revision.changes[:_CHANGES_SHOWN]:
        before, after = (fields_text(config) or "no winner" for config in (one.before, one.after))
        change = f"{after}, confirmed" if before == after else f"{before} -> {after}"
        say(f"  {one.key.op} on {one.key.gpu}, {bucket_label(one.key)}: {change}")
    if (more := len(revision.changes) - _CHANGES_SHOWN) > 0:
        say(f"  and {more} more, which --json lists")
