import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tuner
from tests.support.scale import DISPATCHER, block_run, key, promote, winner
from tests.support.servers import eventually, python
from tuner.db.misses import stored_misses
from tuner.runtime import dispatch, misses, session
from tuner.search.wanted import settle, wanted
from tuner.spec.errors import InputError

X = torch.ones(8, 8)


def noted():
    return {miss.key: miss.calls for miss in misses.noted(Path(os.environ["TUNER_CACHE_DIR"]))}


def test_calls_that_differ_in_layout_or_dtype_do_not_share_a_winner(store):
    promote(store, winner(4), winner(2, dtype="float16"))
    assert [block_run(x) for x in (X, X.half(), X.T, X.double(), X)] == [4, 2, 1, 1, 4]


def test_a_planned_call_consults_nothing(store, monkeypatch):
    promote(store, winner(4))
    block_run(X)
    monkeypatch.setattr(session, "current", None)
    assert block_run(X) == 4


def test_a_winner_that_does_not_build_gives_way_to_the_heuristic(store, caplog):
    promote(store, winner(13))
    assert [block_run(X), block_run(X[:7])] == [1, 1]
    assert len(caplog.records) == 1 and "unlucky" in caplog.text


def test_a_corrupt_database_warns_once_and_runs(tmp_path, caplog):
    (tmp_path / "tuner.db").write_text("rubbish" * 999)
    assert [block_run(X), block_run(X[:2])] == [1, 1]
    assert len(caplog.records) == 1


def test_a_corrupt_winner_warns_once_and_runs(store, caplog):
    promote(store, winner(4))
    with store.writing() as connection:
        connection.exec_driver_sql("UPDATE tuner_winners SET config = substr(config, 2)")
    assert [block_run(X), block_run(X[:4])] == [1, 1]
    assert len(caplog.records) == 1


def test_tensors_on_another_kind_of_device_are_refused():
    with pytest.raises(InputError, match="meta"):
        block_run(X.to("meta"))


def test_signatures_are_bounded(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_SIGNATURES", 3)
    assert {block_run(X[:rows]) for rows in range(8)} == {1}
    assert len(DISPATCHER.launches) == len(DISPATCHER._chosen) == 3


def test_threads_end_on_the_newest_winner_whenever_it_is_refreshed(store):
    def call(number):
        if number % 50 == 0:
            promote(store, winner((2, 4, 8)[number // 50 % 3], beat=(2, 4, 8)))
            tuner.refresh()
        return block_run(X[: 5 + number % 4])

    with ThreadPoolExecutor(2) as refresher, ThreadPoolExecutor(6) as callers:
        background = callers.map(call, [number for number in range(3000) if number % 50])
        refresher.submit(lambda: [call(number) for number in range(0, 500, 50)]).result()
        assert set(background) <= {1, 2, 4, 8}
    assert {block_run(X[:rows]) for rows in range(5, 9)} == {store.winner(key()).config["block"]}


def test_a_refresh_has_the_new_launch_ready_before_any_call(store):
    block_run(X)
    promote(store, winner(4))
    tuner.refresh()
    assert [launch(X)[1]["block"] for launch in DISPATCHER.launches.values()] == [4]


def test_misses_are_counted_by_bucket_and_ranked_by_time_at_stake(store):
    promote(store, winner(rows=2))
    for x in [X[:2], X[:3], *[X, X[:7]] * 5, torch.ones(1000, 8)]:
        block_run(x)
    assert [(miss.key, miss.calls) for miss in wanted(store)] == [(key(1000), 1), (key(8), 10), (key(3), 1)]
    block_run(X)
    settle(store, [key(1000)])
    assert [(miss.key, miss.calls) for miss in wanted(store)] == [(key(8), 11), (key(3), 1)]


@pytest.mark.parametrize("token", ["client", ""])
def test_misses_go_to_the_service_only_with_a_token(store, service, monkeypatch, token):
    monkeypatch.setenv("TUNER_URL", str(service(token="client", open_reads=True).base_url))
    monkeypatch.setenv("TUNER_TOKEN", token)
    for _ in range(3):
        block_run(X)
        misses.flush()
    assert [miss.calls for miss in stored_misses(store)] == ([3] if token else [])
    assert [miss.calls for miss in wanted(store)] == [3], "one call is not counted in three places"


def test_misses_are_noted_while_the_process_runs():
    block_run(X)
    eventually(noted)


def test_corrupt_notes_are_started_afresh(caplog):
    Path(os.environ["TUNER_CACHE_DIR"], "misses.json").write_text('{"misses": [{"op": 1}]}')
    block_run(X)
    misses.flush()
    assert noted() == {key(): 1} and len(caplog.records) == 1


def test_a_cache_folder_that_cannot_be_written_warns_once_and_runs(store, tmp_path, monkeypatch, caplog):
    promote(store, winner(4))
    monkeypatch.setenv("TUNER_CACHE_DIR", str(tmp_path / "tuner.db" / "cache"))
    for _ in range(2):
        assert [block_run(X), block_run(X[:1])] == [4, 1]
        misses.flush()
    assert len(caplog.records) == 1


def test_forked_workers_keep_the_snapshot_count_their_own_calls_and_refresh(store):
    promote(store, winner(2))
    code = """if True:
        import multiprocessing, torch, tuner
        from tests.support.scale import block_run, promote, winner
        from tests.support.servers import eventually
        from tuner.db.store import Store

        def work():
            assert [block_run(x) for x in (torch.ones(8, 8), torch.ones(1, 8))] == [2, 1]
            started.wait()
            eventually(lambda: block_run(torch.ones(8, 8)) == 4)

        tuner.refresh(every=0.05)
        block_run(torch.ones(1, 8))
        fork = multiprocessing.get_context("fork")
        started, workers = fork.Barrier(4), [fork.Process(target=work) for _ in range(3)]
        [worker.start() for worker in workers]
        started.wait(60)
        promote(Store(), winner(4))
        print([worker.join() or worker.exitcode for worker in workers])
    """
    ran = python(code, CUDA_VISIBLE_DEVICES="-1")
    assert ran.stdout.strip() == "[0, 0, 0]", ran.stderr
    assert noted() == {key(1): 4}
