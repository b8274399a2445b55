"""Sweeps the winners that ship with the package on this machine's GPU, and writes their file again.

    python -m scripts.ship_winners [PART...] [--budget 5m] [--trials 10] [--db FILE] [--out FOLDER]

It starts from the shipped winners, and sweeps only the buckets of the parts that have none for this GPU and
this kernel source. When the budget ends it writes what it has, so the same command goes on from there. With
no part it needs no GPU: it drops the winners that no longer serve, takes in those of --db, and reports.

The parts are four models' `forward` and backward pass (`train`), the forward pass of `more` models,
that of all in `fp8` and of gpt-oss in `mxfp4`, the `glu` with no options, and the `norms`.
"""

import argparse
import json
import math
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import astuple, replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tuner
from tuner.db.entries import standing_entries
from tuner.db.store import Store
from tuner.integrations.models import DEFAULT_MAX_TOKENS
from tuner.kernels.moe.shapes import Layer
from tuner.runtime import shipped
from tuner.runtime.devices import find_device
from tuner.runtime.resolution import consider
from tuner.runtime.snapshot import Snapshot
from tuner.search.exchange import export_file, import_file
from tuner.search.jobs import Result, read_seconds
from tuner.spec import registry
from tuner.spec.entry import Entry
from tuner.spec.errors import InputError, TunerError
from tuner.spec.gpus import named
from tuner.spec.labels import bucket_label
from tuner.spec.operator import Operator
from tuner.spec.problem import Bucket, Problem
from tuner.spec.provenance import source_hashes

Target = tuple[Operator, Problem]
Plan = dict[tuple[str, int, Bucket], tuple[str, Operator, Problem]]
"""For each operator, version and bucket: its part, and the problem to tune."""

MAX_BYTES = 300_000
MODELS = {
    "Qwen3-30B-A3B": Layer(128, 8, 2048, 768),
    "gpt-oss-20b": Layer(
        32, 4, 2880, 2880, "bf16", "swiglu_clamped", "interleaved", transposed=True, bias=True
    ),
    "Qwen3-Next-80B": Layer(512, 10, 2048, 512),
    "Mixtral-8x7B": Layer(8, 2, 4096, 14336),
}
MORE_MODELS = {
    "GLM-4.5-Air": Layer(128, 8, 4096, 1408),
    "granite 3B": Layer(40, 8, 1536, 512),
    "DeepSeek-V3, 1 of 8 ranks": Layer(256, 8, 7168, 256),
    "DeepSeek-V3": Layer(256, 8, 7168, 2048),
}
NORM_WIDTHS = (4096, 2048, 2880, 5120, 7168, 8192)
_TOKENS = [1 << power for power in range(DEFAULT_MAX_TOKENS.bit_length())]
# A winner also serves the buckets on either side, where it is legal. So these cover 1 to 16,384 tokens.
_ALTERNATE_TOKENS = _TOKENS[1:-1:2]
_TRAINING_TOKENS = [count for count in _ALTERNATE_TOKENS if count >= 1024]
# For fewer tokens a shallow ring wins the sweep, but a whole layer then takes up to 6% longer.
_FP8_TOKENS = [count for count in _ALTERNATE_TOKENS if count >= 8]


def _layers(
    *layers: Layer, tokens: list[int] = _ALTERNATE_TOKENS, train: bool = False, **changes: Any
) -> Iterator[Target]:
    for layer, count in product(layers, tokens):
        for name, shape in replace(layer, **changes).calls(count, train):
            yield (op := registry.get(name)), op.problem(shape)


def _plain_calls() -> Iterator[Target]:
    """`grouped_gemm_glu(x, w, offsets)` with no options."""
    op = registry.get("grouped_gemm_glu")
    for experts, top_k, k, n, *_ in map(astuple, MODELS.values()):
        for tokens in _TOKENS:
            yield op, op.problem({"experts": experts, "k": k, "n": n, "rows": tokens * top_k})


def _norms() -> Iterator[Target]:
    for cols in NORM_WIDTHS:
        for op in map(registry.get, ("rmsnorm", "fused_add_rmsnorm")):
            yield from ((op, op.problem({"rows": rows, "cols": cols})) for rows in _TOKENS)


PARTS: dict[str, Callable[[], Iterable[Target]]] = {
    "forward": lambda: _layers(*MODELS.values(), tokens=_TOKENS),
    "glu": _plain_calls,
    "norms": _norms,
    "more": lambda: _layers(*MORE_MODELS.values()),
    "fp8": lambda: _layers(*(MODELS | MORE_MODELS).values(), tokens=_FP8_TOKENS, fp8=True, transposed=False),
    "mxfp4": lambda: _layers(MODELS["gpt-oss-20b"], format="mxfp4", repacked=True, transposed=False),
    "train": lambda: _layers(*MODELS.values(), tokens=_TRAINING_TOKENS, train=True),
}
"""A bucket belongs to the first part that has it."""


class _OutOfTime(Exception):
    pass


def plan() -> Plan:
    planned: Plan = {}
    for part, targets in PARTS.items():
        for op, problem in targets():
            planned.setdefault((op.name, op.version, op.bucket(problem)), (part, op, problem))
    return planned


def serves(entry: Entry) -> bool:
    """Whether resolution would use this winner of a known operator for its own bucket and GPU."""
    op, device = registry.get(entry.op), named(entry.arch, entry.gpu)
    first = next(consider(Snapshot(0, [entry]), op, entry.key.bucket, device), None)
    return first is not None and first.entry is entry and first.skipped is None


def is_of_first_implementation(entry: Entry) -> bool:
    """A later one, such as Triton's on Hopper, would compile while a new user's call waits."""
    op = registry.get(entry.op)
    first = next(iter(op.configs(entry.key.bucket, named(entry.arch, entry.gpu))))
    return op.implementation(json.loads(entry.config)) is op.implementation(first)


def is_of_this_code(entry: Entry) -> bool:
    return entry.source_hash in source_hashes(registry.get(entry.op))


def fit_to_ship(db: str, planned: Plan) -> dict[Entry, str]:
    """One of the database's winners for each GPU and planned bucket, with its part, in the plan's order.

    It is this code's winner, or else the newest that serves.
    """
    found: dict[object, list[Entry]] = defaultdict(list)
    with Store(db) as store:
        for entry in standing_entries(store)[1]:
            place = entry.op, entry.version, entry.key.bucket
            if place in planned and serves(entry) and is_of_first_implementation(entry):
                found[entry.gpu, place].append(entry)
    return {
        max(found[gpu, place], key=lambda one: (is_of_this_code(one), one.measured_at)): planned[place][0]
        for gpu, place in product(sorted({entries[0].gpu for entries in found.values()}), planned)
        if (gpu, place) in found
    }


def sweep(db: str, planned: Plan, parts: list[str], trials: int, deadline: float, scratch: Path) -> None:
    """One sweep for all parts, so that its workers start once and compile ahead of the GPU."""
    device = find_device()
    mine = [entry for entry in fit_to_ship(db, planned) if entry.gpu == device.name]
    done = {(entry.op, entry.key.bucket) for entry in mine if is_of_this_code(entry)}
    left = [
        {"op": op.name, **problem}
        for wanted in dict.fromkeys(parts)
        for (name, _, bucket), (part, op, problem) in planned.items()
        if part == wanted and (name, bucket) not in done
    ]
    print(f"{len(left)} buckets to sweep on {device.name}", flush=True)

    def watch(event: object) -> None:
        if isinstance(event, Result) and not event.winner:
            print(f"no winner for {event.key.op} {bucket_label(event.key)}: {event.error}", flush=True)
        if time.monotonic() > deadline:
            raise _OutOfTime

    if left:
        (workload := scratch / "workload.json").write_text(json.dumps(left))
        with suppress(_OutOfTime):
            tuner.sweep(workload=workload, trials=trials, db=db, progress=watch)


def copy_winners(db: str, entries: Collection[Entry], scratch: Path) -> str:
    """A new database with only these winners, and the failed trials of their buckets."""
    path, copy = scratch / "buckets.json", str(scratch / "chosen.db")
    export_file(path, db, brief=True, keys=[entry.key for entry in entries])
    import_file(path, copy, force=False)
    with Store(copy) as store:
        for other in set(standing_entries(store)[1]).difference(entries):
            store.withdraw(other.key, store.winner(other.key, prefer=[other.source_hash]))
    return copy


def write(db: str, planned: Plan, out: Path, scratch: Path) -> None:
    entries = fit_to_ship(db, planned)
    chosen = copy_winners(db, entries, scratch)
    counts = Counter(entry.arch for entry in entries)
    for arch in {*counts, *shipped.architectures()}:
        path = out / f"{arch}{shipped.SUFFIX}"
        if counts[arch] and (arch != "cpu" or out != shipped.FOLDER):
            out.mkdir(parents=True, exist_ok=True)
            export_file(path, chosen, brief=True, arch=arch)
            print(f"{path}: {counts[arch]} winners in {path.stat().st_size:,} bytes")
            if path.stat().st_size > MAX_BYTES:
                raise InputError(f"{path} is larger than {MAX_BYTES:,} bytes: plan fewer buckets")
        else:
            path.unlink(missing_ok=True)
    totals = Counter(part for part, _, _ in planned.values())
    fresh = Counter((entry.gpu, part) for entry, part in entries.items() if is_of_this_code(entry))
    for (gpu, part), count in Counter((entry.gpu, part) for entry, part in entries.items()).items():
        print(f"  {gpu}, {part}: {count} of {totals[part]}, {fresh[gpu, part]} from this code")


def main(argv: list[str] | None = None) -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"in the order to sweep: {', '.join(PARTS)}")
    parser.add_argument("--budget", help="stop sweeping after this long")
    parser.add_argument("--trials", type=int, default=10, help="for each bucket")
    parser.add_argument(
        "--db", help="keep the trials and finals here; they also speed up another GPU's sweep"
    )
    parser.add_argument("--out", type=Path, default=shipped.FOLDER, help="instead of the package's folder")
    args = parser.parse_args(argv)
    if unknown := set(args.parts) - set(PARTS):
        raise InputError(f"there is no part {unknown.pop()!r}: choose from {', '.join(PARTS)}")
    out = shipped.FOLDER if args.out.resolve() == shipped.FOLDER.resolve() else args.out
    if args.parts and out == shipped.FOLDER and find_device().is_cpu:
        raise InputError("a CPU's winners are not shipped: run this on a GPU, or give --out to rehearse")
    deadline = start + (read_seconds("the budget", args.budget) if args.budget else math.inf)
    planned = plan()
    with TemporaryDirectory() as scratch:
        db = args.db or f"{scratch}/shipped.db"
        for folder in dict.fromkeys([out, shipped.FOLDER]):
            for path in folder.glob(f"*{shipped.SUFFIX}"):
                import_file(path, db, force=False)
        try:
            if args.parts:
                sweep(db, planned, args.parts, args.trials, deadline, Path(scratch))
        finally:
            write(db, planned, out, Path(scratch))


if __name__ == "__main__":
    try:
        main()
    except TunerError as error:
        sys.exit(str(error))
