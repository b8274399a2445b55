"""Writers that are killed at random, beside steady readers of a service."""

import multiprocessing
import os
import random
import threading
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from tests.support import scale
from tests.support.servers import eventually, http_client, serve_command
from tuner.db import history
from tuner.db.store import Store
from tuner.spec.keys import key_to_json

_TOKEN = "publish"
_GPU = "H100"


@dataclass(frozen=True)
class Tally:
    acknowledged: int
    lost: int
    kills: int
    failed_writers: int
    statuses: Counter


def stress(db, folder, seconds, writers=8, workers=2):
    """Three in four writers use the database, and the others the service. All race for a few keys."""
    context, chance = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload([__name__])
    log, stop, statuses, kills, failed = Path(folder, "acknowledged"), threading.Event(), Counter(), 0, 0
    log.write_text("")
    env = os.environ | {"TUNER_PUBLISH_TOKEN": _TOKEN}
    with serve_command("--db", db, "--workers", str(workers), env=env) as server, ExitStack() as stack:
        url = str(server.client.base_url)

        def start(slot):
            process = context.Process(
                target=_write, args=(db, url if slot % 4 == 3 else None, log), daemon=True
            )
            process.start()
            stack.callback(process.kill)
            return process

        readers = [threading.Thread(target=_read, args=(url, stop, statuses)) for _ in range(2)]
        stack.callback(stop.set)
        for reader in readers:
            reader.start()
        running = [start(slot) for slot in range(writers)]
        eventually(lambda: log.stat().st_size, 60)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(chance.uniform(0.05, 0.4))
            slot = chance.randrange(writers)
            running[slot].kill()
            running[slot].join()
            kills, failed = kills + 1, failed + (running[slot].exitcode > 0)
            running[slot] = start(slot)
        failed += sum(not process.is_alive() for process in running)
        stack.close()
        for waited in (*running, *readers):
            waited.join()
    acknowledged = set(log.read_text().splitlines())
    return Tally(len(acknowledged), len(acknowledged - _stored(db)), kills, failed, statuses)


def _write(db, url, log):
    """Each result carries a mark of its own, which is logged once the write has been acknowledged."""
    with Store(db) as store, open(log, "a", buffering=1) as acknowledged, http_client(url or "") as client:
        for number in count():
            mark = float(os.getpid() * 100_000 + number)
            winner = scale.winner(2 << number % 3, rows=2 << number % 5, beat=(), gpu=_GPU)
            if url:
                body = {
                    **key_to_json(winner.key),
                    "config": winner.config,
                    **vars(scale.OLD),
                    "time_us": mark,
                }
                body |= {"measured_at": time.time()}
                trial = {**body, "uid": str(mark), "problem": {}, "outcome": "ok"}
                results = {"winners": [{**body, "final": {"points": [], "finalists": []}}], "trials": [trial]}
                headers = {"Authorization": f"Bearer {_TOKEN}"}
                client.post("/v1/results?force=true", json=results, headers=headers).raise_for_status()
                acknowledged.write(f"trial {mark}\nwinner {mark}\n")
                continue
            store.add_trials(winner.key, [scale.trial(time_us=mark)])
            acknowledged.write(f"trial {mark}\n")
            if store.promote(type(winner)(**{**vars(winner), "time_us": mark}), store.winner(winner.key)):
                acknowledged.write(f"winner {mark}\n")


def _read(url, stop, statuses):
    paths = (
        "/v1/lookup?op=rmsnorm&gpu=H100&rows=8&cols=64",
        "/v1/snapshot?gpu=H100",
        "/v1/misses",
        "/metrics",
    )
    with http_client(url) as client:
        while not stop.wait(0.01):
            for path in paths:
                try:
                    statuses[client.get(path).status_code] += 1
                except Exception as error:
                    statuses[type(error).__name__] += 1


def _stored(db):
    with Store(db, "read") as store:
        trials = {f"trial {one.time_us}" for key in store.searched(op="scale") for one in store.trials(key)}
        revisions = history.history(store, 10**9, op="scale")
    return trials | {f"winner {change.time_us}" for revision in revisions for change in revision.changes}
