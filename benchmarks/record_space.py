"""Writes the trials of each tuned bucket as a CSV file that `tuner replay` reads.

tuner sweep --op grouped_gemm_glu --shape ... --sampler grid
python -m benchmarks.record_space FOLDER --op grouped_gemm_glu
"""

import argparse
import csv
import lzma
import re
from pathlib import Path

from tuner.db.store import Store
from tuner.spec.config import config_key


def rows_of(trials, winner):
    """Each config's latest trial on the winner's code, at the winner's problem unless it failed."""
    problem = winner.final.points[0]["problem"]
    latest = {
        config_key(trial.config): trial
        for trial in trials
        if trial.provenance == winner.provenance and (trial.error or trial.problem == problem)
    }
    for trial in latest.values():
        knobs = {k: "x".join(map(str, v)) if isinstance(v, list) else v for k, v in trial.config.items()}
        yield knobs | {"ms": trial.time_us and round(trial.time_us / 1000, 6)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--op", help="by default, every operator")
    parser.add_argument("--db", help="by default, TUNER_DB")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    with Store(args.db, "read") as store:
        for winner in store.winners(args.op):
            rows = list(rows_of(store.trials(winner.key), winner))
            knobs = dict.fromkeys(name for row in rows for name in row if name != "ms")
            sizes = [f"{k}{v}" for k, v in winner.final.points[0]["problem"].items() if type(v) is int]
            name = re.sub(r"\W", "_", "_".join([winner.key.op, *sizes, f"r{winner.revision}"]))
            with lzma.open(args.folder / f"{name}.csv.xz", "wt", newline="") as file:
                writer = csv.DictWriter(file, [*knobs, "ms"])
                writer.writeheader()
                writer.writerows(rows)
            print(f"{name}.csv.xz: {len(rows)} configs on {winner.key.gpu}")


if __name__ == "__main__":
    main()
