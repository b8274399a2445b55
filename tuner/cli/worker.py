"""The command that tunes for a service, unattended."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from tuner.cli.options import Db, ServiceUrl, Timeout, Trials
from tuner.cli.output import printable
from tuner.spec.errors import TunerError

app = typer.Typer()


@app.command()
def worker(
    once: Annotated[bool, typer.Option("--once", help="Make one pass, and exit.")] = False,
    ops: Annotated[
        list[str] | None,
        typer.Option("--op", help="Only this operator: a name, or package.module:object. May be repeated."),
    ] = None,
    trials: Trials = None,
    budget: Annotated[str | None, typer.Option(help="Time for each bucket, like 60s.")] = None,
    timeout: Timeout = "60s",
    device: Annotated[
        str | None, typer.Option(help="cpu or cuda:N. [default: the first idle GPU, else cpu]")
    ] = None,
    url: ServiceUrl = None,
    db: Db = None,
) -> None:
    """Tune a service's misses and stale winners, and push the results. Needs TUNER_PUBLISH_TOKEN."""
    with _until_stopped():
        from tuner.measure import forkserver
        from tuner.search.remote import Service

        service = Service.required(url)
        service.check_publish_token()
        forkserver.server()  # Its imports overlap those below.
        from tuner.db.store import Store
        from tuner.fleet.worker import FleetWorker
        from tuner.search.workload import load_operator
        from tuner.spec.labels import counted
        from tuner.sweeps import read_options

        only = [load_operator(op) for op in ops or ()]
        options = read_options("auto", trials, budget, timeout, seed=0, stale=False)
        with Store(db) as store:
            running = FleetWorker(service, store, device, only, options, _log)
            running.run(once)
        _log(f"Tuned {counted(running.tuned, 'bucket')}.")
        if running.failed:
            raise TunerError(f"no winner for {running.failed} of {running.failed + running.tuned} buckets")


@contextmanager
def _until_stopped() -> Iterator[None]:
    before = {number: signal.signal(number, _stop) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    except KeyboardInterrupt:
        _log("Stopped.")
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _stop(number: int, frame: object) -> None:
    """The first signal ends the work in good order. A second one ends the process at once."""
    signal.signal(number, signal.SIG_DFL)
    raise KeyboardInterrupt


def _log(message: str) -> None:
    print(printable(message), flush=True)
