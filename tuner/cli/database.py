"""Commands that move results in and out of the database."""

import typer

from tuner.cli.output import Db, Json, print_json, say

app = typer.Typer()


@app.command()
def migrate(db: Db = None, as_json: Json = False) -> None:
    """Create the database's tables, or bring them up to this release."""
    from tuner.db.connection import SCHEMA, Database

    with Database(db, "migrate") as database:
        if as_json:
            print_json({"database": database.name, "schema": SCHEMA})
        else:
            say(f"{database.name} is at schema {SCHEMA}.")
