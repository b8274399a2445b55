"""The command that runs the service."""

from typing import Annotated

import typer

from tuner.cli.options import Db

app = typer.Typer()


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="Any but a loopback address needs TUNER_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    workers: Annotated[int, typer.Option(min=1, max=256, help="Processes that answer.")] = 1,
    open_reads: Annotated[bool, typer.Option("--open-reads", help="Let anyone read, with no token.")] = False,
    db: Db = None,
) -> None:
    """Serve winners over HTTP, with a dashboard at /."""
    from tuner.api import server

    server.serve(host, port, workers, open_reads, db, lambda url: print(f"Serving on {url}", flush=True))
