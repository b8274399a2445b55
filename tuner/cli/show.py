"""The command that lists winners, trials and misses."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tuner.cli.options import Db, Json, OnlyArch, OnlyGpu, OnlyOp, ServiceUrl, is_wanted, only
from tuner.cli.output import print_json, print_table, say
from tuner.spec.errors import InputError

if TYPE_CHECKING:
    from tuner.spec.choice import Miss
    from tuner.spec.entry import Entry
    from tuner.spec.records import Key, Trial

app = typer.Typer()


@app.command()
def show(
    op: OnlyOp = None,
    arch: OnlyArch = None,
    gpu: OnlyGpu = None,
    shape: Annotated[
        str | None, typer.Option(help="Only buckets that fit these fields, like rows=4096.")
    ] = None,
    stale: Annotated[bool, typer.Option("--stale", help="Only stale winners.")] = False,
    trials: Annotated[
        bool, typer.Option("--trials", help="List the trials instead, with their ids.")
    ] = False,
    misses: Annotated[bool, typer.Option("--misses", help="List the noted misses instead.")] = False,
    shipped: Annotated[bool, typer.Option("--shipped", help="List the package's winners instead.")] = False,
    revision: Annotated[int | None, typer.Option(min=0, help="The winners as they stood then.")] = None,
    url: ServiceUrl = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List the standing winners, or the trials, or the misses."""
    from tuner.spec.problem import parse_shape

    if trials + misses + shipped + (revision is not None) > 1 or (stale and (trials or misses)):
        raise InputError(
            "winners (--stale, --revision), --shipped, --trials and --misses are lists: choose one"
        )
    wanted, fields = only(op, arch, gpu), parse_shape(shape or "")
    if shipped:
        return _show_winners(None, _shipped_entries(wanted), "in the package", fields, stale, as_json)
    from tuner.cli.listings import open_listing

    with open_listing(url, db) as listing:
        if trials:
            _show_trials(listing.trials(wanted, fields), listing.name, as_json)
        elif misses:
            missed = [miss for miss in listing.misses() if is_wanted(miss.key, wanted)]
            _show_misses([miss for miss in missed if miss.key.bucket.fits(fields)], as_json)
        else:
            revision, entries = listing.winners(revision, wanted)
            place = f"at revision {revision} of {listing.name}"
            _show_winners(revision, entries, place, fields, stale, as_json)


def _shipped_entries(wanted: dict[str, Any]) -> list[Entry]:
    from tuner.runtime import shipped

    return [
        one for arch in shipped.architectures() for one in shipped.winners(arch) if is_wanted(one, wanted)
    ]


def _show_winners(
    revision: int | None, entries: list[Entry], place: str, fields: dict[str, str], stale: bool, as_json: bool
) -> None:
    from tuner.runtime import shipped
    from tuner.runtime.staleness import is_stale, stale_entries
    from tuner.search.workload import load_known
    from tuner.spec.keys import read_ranges
    from tuner.spec.labels import bucket_label, counted, ratio_label, time_label

    load_known({entry.op for entry in entries})
    entries = stale_entries(entries) if stale else entries
    entries.sort(key=lambda one: (one.op, one.version, one.arch, one.gpu, one.exact, read_ranges(one.ranges)))
    shown = [
        (one, is_stale(one.op, one.source_hash, one.toolchain))
        for one in entries
        if one.key.bucket.fits(fields)
    ]
    if as_json:
        print_json({"revision": revision, "winners": [{**one.to_json(), "stale": old} for one, old in shown]})
        return
    if shown:
        print_table(
            ("Operator", "GPU", "Bucket", "Config", "Time", "Gain", "Over floor", "Stale"),
            (
                (
                    one.op,
                    one.gpu,
                    bucket_label(one.key),
                    _config_label(one.to_json()),
                    time_label(one.time_us),
                    ratio_label(one.gain),
                    ratio_label(one.over_floor),
                    {True: "yes", False: "no", None: None}[outdated],
                )
                for one, outdated in shown
            ),
        )
    say(f"{counted(len(shown), 'winner')} {place}.")
    if revision is not None and shipped.architectures():
        say("The package has winners of its own, which --shipped lists.")


def _show_trials(found: dict[Key, list[Trial]], place: str, as_json: bool) -> None:
    from tuner.spec.keys import key_to_json
    from tuner.spec.labels import bucket_label, fields_text, time_label

    if as_json:
        print_json(
            [{**key_to_json(key), **asdict(trial)} for key, trials in found.items() for trial in trials]
        )
        return
    for key, trials in found.items():
        say(f"{key.op} on {key.gpu}: {bucket_label(key)}")
        print_table(
            ("Id", "Outcome", "Time", "Config", "Error"),
            (
                (
                    one.id,
                    one.outcome,
                    time_label(one.time_us),
                    fields_text(one.config),
                    _first_line(one.error),
                )
                for one in trials
            ),
        )
    say(f"These are of {place}." if found else f"No trials in {place}.")


def _show_misses(misses: list[Miss], as_json: bool) -> None:
    from tuner.spec.labels import bucket_label, time_label

    if as_json:
        print_json([miss.to_json() for miss in misses])
    elif misses:
        rows = (
            (miss.key.op, miss.key.gpu, bucket_label(miss.key), miss.calls, time_label(miss.at_stake_us))
            for miss in misses
        )
        print_table(("Operator", "GPU", "Bucket", "Calls", "At stake"), rows)
    else:
        say("No misses are noted.")


def _first_line(error: str | None) -> str:
    return (error or "").strip().partition("\n")[0][:200]


def _config_label(winner: dict[str, Any]) -> str:
    from tuner.spec.labels import fields_text

    unverified = "live" in winner and not winner["live"].get("verified")
    return f"{fields_text(winner['config'])}{' (unverified)' * unverified}"
