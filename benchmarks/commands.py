"""Times every command and endpoint that measures no kernel, on databases of three sizes.

    python -m benchmarks.commands FOLDER [--winners N]... [--only TEXT]...

FOLDER keeps the databases (1 GB) between runs. Each winner has ten trials, and each of twenty GPU models has
a twentieth of them. Times are seconds of CPU, which other load on the machine disturbs less than the clock.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.fleet_database import MODELS, OP, fill, shapes
from tests.support.servers import serve_command
from tuner.db.entries import standing_entries
from tuner.db.misses import add_misses
from tuner.db.store import Store
from tuner.spec.choice import MAX_MISSES, MISS_BATCH, Miss
from tuner.spec.records import Key

ASK = "--op grouped_gemm_glu --gpu H100 --shape experts=64,k=512,n=768,rows=16"
COMMANDS = (
    "--help",
    "ops",
    f"lookup {ASK}",
    f"explain {ASK}",
    "show",
    "show --json",
    "show --gpu H100 --shape k=512",
    "show --stale",
    "show --trials --gpu H100",
    "show --trials --gpu H100 --shape k=512",
    "show --misses",
    "history",
    "history --json",
    "export {scratch}/all.json",
    "export {scratch}/brief.json.gz --brief",
    "export {scratch}/one.json --gpu H100 --trials",
    f"lookup {ASK} --url {{scratch}}/brief.json.gz",
    "import {scratch}/all.json --db {scratch}/new.db",
    "import {scratch}/one.json",
    "push --gpu H100 --url {url}",
    "rollback",
    "migrate",
)
TOKEN = {"TUNER_PUBLISH_TOKEN": "publish"}


def some_misses(count):
    problems = [OP.problem(shape) for shape in shapes(count)]
    return [Miss(Key(OP.name, OP.version, "sm_90a", "H20", OP.bucket(one)), one, 5, 9.0) for one in problems]


def run_command(line):
    child = subprocess.Popen([sys.executable, "-m", "tuner", *line.split()], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"tuner {line} failed")
    return usage.ru_utime + usage.ru_stime


def requests(db, count):
    """Each endpoint's name, with the method, path and options of a request."""
    with Store(db, "read") as store:
        entry = standing_entries(store, gpu=MODELS[0])[1][0]
    queries = [{"op": OP.name, "gpu": "H100", "shape": shape} for shape in shapes(min(count, 256))]
    report = [miss.to_json() for miss in some_misses(min(count, MISS_BATCH))]
    for method, path, options in (
        ("GET", "/healthz", {}),
        ("GET", "/v1/lookup", {"params": {"op": OP.name, "gpu": "H100", **queries[0]["shape"]}}),
        ("POST", "/v1/lookup", {"json": {"queries": queries}}),
        ("GET", "/v1/snapshot?gpu=H100", {}),
        ("GET", "/v1/snapshot?gpu=H100&revision=1", {}),
        ("GET", "/v1/snapshot", {}),
        ("POST", "/v1/misses", {"json": {"misses": report}}),
        ("GET", "/v1/misses", {}),
        ("POST", "/v1/results", {"json": {}}),
        ("GET", "/metrics", {}),
        ("GET", "/", {}),
        ("GET", "/search", {"params": dict(zip(entry._fields[:6], entry, strict=False))}),
    ):
        yield f"{method} {path}", (method, path, options)


def cpu_seconds(pid):
    return time.clock_gettime((~pid << 3) | 2)  # Linux's clock of another process's CPU time.


def measure(folder, winners, wanted):
    """For each command and endpoint, its seconds."""
    fill(kept := str(folder / f"{winners}.db"), winners)
    with TemporaryDirectory(dir=folder) as scratch:
        db = str(shutil.copy(kept, scratch))
        os.environ.update(TUNER_DB=db, TUNER_CACHE_DIR=scratch, **TOKEN)
        with Store(db) as store:
            add_misses(store, some_misses(min(winners // 10, MAX_MISSES)))
        with serve_command("--db", f"{scratch}/central.db") as central:
            for line in filter(wanted, COMMANDS):
                yield line, run_command(line.format(scratch=scratch, url=central.client.base_url))
        with serve_command() as server:
            yield "serve, until it answers", cpu_seconds(server.pid)
            server.client.headers["Authorization"] = f"Bearer {TOKEN['TUNER_PUBLISH_TOKEN']}"
            for name, (method, path, options) in requests(db, winners // len(MODELS)):
                if wanted(name):
                    before = cpu_seconds(server.pid)
                    server.client.request(method, path, **options).raise_for_status()
                    yield name, cpu_seconds(server.pid) - before


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--winners", type=int, action="append", help="by default 100, 10,000 and 100,000")
    parser.add_argument("--only", action="append", help="the commands and endpoints that contain this")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in [name for name in os.environ if name.startswith("TUNER_")]:
        del os.environ[name]

    def wanted(name):
        return any(text in name for text in args.only or [""])

    sizes = args.winners or [100, 10_000, 100_000]
    columns = [dict(measure(args.folder.absolute(), winners, wanted)) for winners in sizes]
    print(f"{'winners':>54}" + "".join(f"{winners:10,}" for winners in sizes))
    for name in columns[0]:
        label = name.replace(ASK, "...").replace("{scratch}/", "")
        print(f"{label:54}" + "".join(f"{column[name]:10.3f}" for column in columns))


if __name__ == "__main__":
    main()
