"""What a bucket's page says of a winner: why it won its final, and what its trials show."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from tuner.api.overview import one_for_each_bucket
from tuner.api.plots import Plot, lay_out
from tuner.db.history import config_before
from tuner.db.store import Store
from tuner.runtime.snapshot import Snapshot
from tuner.spec import registry
from tuner.spec.config import to_json
from tuner.spec.entry import Entry
from tuner.spec.errors import InputError
from tuner.spec.gpus import named
from tuner.spec.keys import canonical, exact_text
from tuner.spec.labels import counted, fields_text, value_text
from tuner.spec.records import Finalist, Key, Trial, Winner, first_problem

_MOST_PLOTTED = 500


@dataclass(frozen=True)
class Placing:
    finalist: Finalist
    roles: list[str]
    behind: float | None
    """The share by which its score is above the winner's."""


@dataclass(frozen=True)
class Series:
    """The trials that compare with each other: those at one problem, and of one release of the code."""

    problem: dict[str, Any]
    other_code: bool
    trials: list[Trial]


@dataclass(frozen=True)
class Knob:
    name: str
    values: list[tuple[str, float]]
    """Each value with the share by which its best trial was behind the knob's best, the best first."""

    @property
    def spread(self) -> float:
        return self.values[-1][1]


@dataclass(frozen=True)
class Evidence:
    entry: Entry | None
    others: list[Entry]
    """The bucket's winners of other sources."""
    winner: Winner | None
    measured: dict[str, Any] | None
    final: list[Placing]
    verdict: str | None
    plot: Plot | None
    knobs: list[Knob]
    trials: list[tuple[Series, Trial]]


def of_bucket(store: Store, snapshot: Snapshot, key: Key, source_hash: str) -> Evidence:
    """For the winner of this source hash if one stands, and else for the one that the overview shows."""
    family = snapshot.families.get((key.op, key.version, key.arch, exact_text(key.bucket)), [])
    entries = [entry for entry in family if entry.key == key]
    asked = [entry for entry in entries if entry.source_hash == source_hash]
    entry = next(iter(asked or one_for_each_bucket(entries)), None)
    winner = store.winner(key, snapshot.revision, [entry.source_hash]) if entry else None
    final = _placings(winner, config_before(store, winner)) if winner else []
    found = _series(store.trials(key), winner)
    return Evidence(
        entry=entry,
        others=[other for other in entries if other != entry],
        winner=winner,
        measured=first_problem(winner.final.points) if winner else None,
        final=final,
        verdict=_verdict(winner, final) if winner else None,
        plot=_progress_plot(found[0], key) if found else None,
        knobs=_knobs(found[0]) if found else [],
        trials=[(series, trial) for series in found for trial in sorted(series.trials, key=_time_or_last)],
    )


def _time_or_last(trial: Trial) -> float:
    return trial.time_us or math.inf


def _placings(winner: Winner, previous: dict[str, Any] | None) -> list[Placing]:
    """The final in its own order: the winner, then the others by score. `previous` stood before it."""
    ranked = sorted(winner.final.finalists, key=lambda one: (one.config != winner.config, one.score_us))
    holders = {"winner": winner.config, "heuristic": _heuristic(winner, ranked), "stood before": previous}
    best = ranked[0].score_us if ranked and ranked[0].config == winner.config else None
    return [
        Placing(
            one,
            [role for role, config in holders.items() if config == one.config],
            one.score_us / best - 1 if best else None,
        )
        for one in ranked
    ]


def _verdict(winner: Winner, final: Sequence[Placing]) -> str:
    """Why the winner won, in a sentence or two."""
    if not final or final[0].behind is None:
        return "It came without its final, as the winners of a brief export do."
    if len(final) == 1:
        return "It was the only finalist: no other config was both right and near its time."
    own, rival = final[0], final[1]
    margin, points = rival.behind or 0.0, counted(len(winner.final.points), "point")
    if margin <= 0:
        holder = "the heuristic's choice" if "heuristic" in own.roles else "the config that was being served"
        gap = f"{-margin:.1%} ahead" if margin <= -0.0005 else "level"
        return f"The runner-up was {gap} over the final's {points}: a tie, which goes to {holder}."
    text = f"It was the fastest over the final's {points}, by a margin of {margin:.1%} over the runner-up."
    if any(one.finalist.time_us < own.finalist.time_us for one in final):
        text += " Another finalist was faster at the measured size, but lost more at the other points."
    return text


def _series(trials: Sequence[Trial], winner: Winner | None) -> list[Series]:
    """The winner's own comes first. Within each, the trials stay in the order that they ran."""
    hashes = _same_release(trials, winner)
    grouped = defaultdict(list)
    for trial in trials:
        grouped[trial.provenance.source_hash not in hashes, canonical(trial.problem)].append(trial)
    found = [Series(alike[0].problem, other_code, alike) for (other_code, _), alike in grouped.items()]
    measured = winner and first_problem(winner.final.points)
    return sorted(found, key=lambda one: (one.other_code, one.problem != measured, -len(one.trials)))


def _progress_plot(one: Series, key: Key) -> Plot | None:
    timed = [(number, trial.time_us) for number, trial in enumerate(one.trials, 1) if trial.time_us]
    best_times = accumulate((time_us for _, time_us in timed), min)
    best = [(number, time_us) for (number, _), time_us in zip(timed, best_times, strict=True)]
    step = 1 + len(timed) // _MOST_PLOTTED
    title = f"trial, at {size_label(key, one.problem)}"
    return lay_out({"trials": timed[::step], "best": best[::step]}, title, log_x=False)


def _knobs(one: Series) -> list[Knob]:
    """The knobs that took several values, those whose choice cost the most first."""
    best: dict[str, dict[str, float]] = defaultdict(dict)
    for trial in one.trials:
        for name, value in trial.config.items() if trial.time_us else ():
            text = value_text(value)
            best[name][text] = min(best[name].get(text, math.inf), trial.time_us or math.inf)
    found = []
    for name, times in best.items():
        ranked = sorted(times.items(), key=lambda pair: pair[1])
        if len(ranked) > 1:
            found.append(Knob(name, [(text, time_us / ranked[0][1] - 1) for text, time_us in ranked]))
    return sorted(found, key=lambda knob: -knob.spread)


def size_label(key: Key, problem: object) -> str:
    """The problem's values of the fields that range within the bucket."""
    known = problem if isinstance(problem, dict) else {}
    sizes = {name: known[name] for name, _, _ in key.bucket.ranges if name in known}
    return fields_text(sizes) or ("an unrecorded size" if key.bucket.ranges else "its only size")


def _same_release(trials: Sequence[Trial], winner: Winner | None) -> set[str]:
    """The source hashes of the winner, and of the latest release of each other implementation.

    A trial does not name its implementation. But two hashes that have tried a config in common must be
    releases of the same one.
    """
    tried = defaultdict(set)
    for trial in trials:
        tried[trial.provenance.source_hash].add(canonical(trial.config))
    hashes = [trial.provenance.source_hash for trial in reversed(trials)]
    if winner and winner.provenance.source_hash in tried:
        hashes.insert(0, winner.provenance.source_hash)
    kept: set[str] = set()
    for source_hash in dict.fromkeys(hashes):
        if not any(tried[source_hash] & tried[other] for other in kept):
            kept.add(source_hash)
    return kept


def _heuristic(winner: Winner, ranked: Sequence[Finalist]) -> dict[str, Any] | None:
    """Only the heuristic's time is stored. Where finalists share that time, the cost model is asked."""
    fitting = [one.config for one in ranked if one.time_us == winner.heuristic_us]
    if len(fitting) > 1 and (op := registry.find(winner.key.op)) and op.version == winner.key.version:
        with suppress(InputError, LookupError, TypeError):
            first = to_json(op.ranked(winner.key.bucket, named(winner.key.arch, winner.key.gpu))[0])
            return first if first in fitting else None
    return fitting[0] if len(fitting) == 1 else None
