"""The command that judges a sampler on recorded timings."""

from pathlib import Path
from typing import Annotated

import typer

from tuner.cli.options import Json
from tuner.cli.output import print_json, print_table, say

app = typer.Typer()

_SHOWN_TRIALS = (1, 5, 10, 25, 50, 100, 200, 500, 1000, 5000)


@app.command()
def replay(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A CSV file: the knobs, then ms.")],
    sampler: Annotated[str, typer.Option(help="auto, tpe, random or grid.")] = "auto",
    trials: Annotated[int, typer.Option(min=1, max=250_000, help="Trials in each search.")] = 100,
    seeds: Annotated[int, typer.Option(min=1, max=10_000, help="How many searches to average.")] = 10,
    seed: Annotated[int, typer.Option(help="The first search's seed.")] = 0,
    warm_start: Annotated[
        Path | None, typer.Option(metavar="FILE", help="First spend 100 trials on this other recording.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a sampler over a recorded space, with no GPU, and report how near it comes to the optimum."""
    from tuner.search.recording import read_recording
    from tuner.search.replay import slowdown, trials_to_reach

    recording = read_recording(file)
    source = read_recording(warm_start) if warm_start else None
    curve = slowdown(recording, trials, range(seed, seed + seeds), sampler=sampler, warm_start=source)
    if as_json:
        print_json({"slowdown": curve})
        return
    knobs = ", ".join(recording.space[0])
    say(f"{len(recording.space)} configs, of which {recording.times.count(None)} failed. Knobs: {knobs}")
    shown = [*(trial for trial in _SHOWN_TRIALS if trial < trials), trials]
    print_table(["Trials", "Best found / optimum"], [(trial, f"{curve[trial - 1]:.3f}") for trial in shown])
    reached = trials_to_reach(curve, 1.1)
    say(f"Within 10% of the optimum at trial {reached}." if reached else "Never within 10% of the optimum.")
