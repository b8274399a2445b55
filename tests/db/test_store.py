"""One contract, on every database."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support.scale import OLD, key, promote, trial, winner
from tests.support.stress import stress
from tuner.db import history, misses
from tuner.db.entries import changes_since, mark_of, serving_entries, standing_entries
from tuner.db.serving import Mark, read_directly
from tuner.db.store import Store
from tuner.runtime.snapshot import Snapshot
from tuner.spec.choice import MAX_CALLS, Miss
from tuner.spec.errors import InputError, StorageError

pytestmark = pytest.mark.usefixtures("any_database")


def blocks(store):
    return [one.config["block"] for one in store.winners()]


def test_every_trial_is_kept_in_order_even_equal_ones(store):
    trials = [trial(2), trial(4, error="boom"), trial(4, error="boom")]
    added = store.add_trials(key(), trials)
    assert store.trials(key()) == trials
    assert store.trials(key(16)) == []
    assert [store.trial(one.id) for one in added] == [(key(), one) for one in trials]
    assert store.trial(99) is store.trial(10**30) is None


def test_any_compiler_output_can_be_stored(store):
    store.add_trials(key(), [trial(error="a\0b\udcff'; DROP TABLE tuner_keys; --" + "x" * 10**6 + "the end")])
    error = store.trials(key())[0].error
    assert error.startswith("a\\x00b\\udcff'; DROP") and error.endswith("the end") and len(error) <= 20_000


def test_neighbours_come_nearest_first(store):
    here = key(64, "H100")
    near = [key(64, "H200"), key(128, "H100"), key(8, "H100"), key(64, "A100")]
    for one in [*reversed(near), here, key(64, "H100", cols=9)]:
        store.add_trials(one, [trial()])
    assert store.neighbours(here) == near


def test_a_winner_comes_back_whole_and_each_promotion_is_a_revision(store):
    promote(store, winner(2), winner(4), winner(8, rows=100))
    assert store.winners() == [winner(4), winner(8, rows=100)]
    assert [one.revision for one in store.winners()] == [2, 3]
    assert store.winner(key(), revision=1) == winner(2)
    assert store.winners(op="other") == store.winners(arch="sm_90a") == []


def test_a_sweep_that_was_overtaken_must_have_beaten_the_new_winner(store):
    assert store.promote(winner(2), over=None)
    assert store.promote(winner(4), over=None) is None
    assert store.promote(winner(4, beat=(1, 2)), over=None).revision == 2


def test_racing_sweeps_promote_once_and_lose_no_trial(store):
    def sweep(block):
        with Store() as own:
            own.add_trials(key(), [trial(block)])
            return own.promote(winner(block), over=None)

    with ThreadPoolExecutor(8) as pool:
        promoted = list(filter(None, pool.map(sweep, range(2, 10))))
    assert promoted == store.winners() and len(promoted) == 1
    assert len(store.trials(key())) == 8


def test_the_standing_config_can_be_confirmed_on_new_code(store):
    promote(store, winner(code=OLD), winner())
    assert (store.winner(key()), store.revision()) == (winner(), 2)


def test_withdrawing_spares_a_winner_promoted_meanwhile(store):
    promote(store, winner(2))
    disproved = store.winner(key())
    promote(store, winner(4))
    store.withdraw(key(), over=disproved)
    assert blocks(store) == [4]
    store.withdraw(key(), over=store.winner(key()))
    assert (blocks(store), store.revision()) == ([], 3)


def test_rollback_is_a_new_revision_and_can_itself_be_rolled_back(store):
    promote(store, winner(2), winner(4), winner(8, rows=100))
    made = history.rollback(store, 1)
    assert (made.number, made.note, blocks(store)) == (4, "to revision 1", [2])
    assert [(one.before["block"], one.after and one.after["block"]) for one in made.changes] == [
        (4, 2),
        (8, None),
    ]
    assert history.rollback(store, 1) is None
    history.rollback(store, None)
    assert store.winners() == [winner(4), winner(8, rows=100)]
    assert [one.action for one in history.history(store, 3)] == ["rollback", "rollback", "sweep"]
    with pytest.raises(InputError, match="no revision 9: the latest is 5"):
        history.rollback(store, 9)


def test_history_and_rollback_keep_to_their_filter(store):
    promote(store, winner(2, gpu="H100"), winner(4, gpu="H200"))
    history.rollback(store, 0, gpu="H200")
    assert blocks(store) == [2]
    assert [one.number for one in history.history(store, 10, gpu="H200")] == [3, 2]


def test_following_changes_gives_what_a_fresh_read_gives(store):
    snapshot, mark = Snapshot(), None
    steps = [
        lambda: promote(store, winner(2), winner(2, rows=100)),
        lambda: promote(store, winner(4), winner(8), winner(2, gpu="H100")),
        lambda: history.rollback(store, 1),
    ]
    for step in steps:
        step()
        changes = changes_since(store, mark)
        snapshot, mark = (
            snapshot.advanced(changes.mark.revision, changes.added, changes.retired or ()),
            changes.mark,
        )
        assert sorted(snapshot) == sorted(standing_entries(store)[1])
    assert changes_since(store, mark) is None
    assert changes_since(store, Mark(1, 0.5, 0)).retired is None, "another database's revision 1 reloads all"


@pytest.mark.parametrize("revision", [None, 1, 2])
def test_one_models_snapshot_is_the_same_from_sql_and_from_memory(store, revision):
    promote(store, winner(gpu="H200"), winner(gpu="H100"), winner(rows=99, gpu="H200"), winner(gpu="A100"))
    from_sql = Snapshot(*serving_entries(store, "sm_90a", "H100 80GB HBM3", revision))
    from_memory = Snapshot(*standing_entries(store, revision)).for_device("sm_90a", "H100 80GB HBM3")
    assert list(from_sql.encode()) == list(from_memory.encode())
    assert len(from_sql) == (2 if revision is None else 1)
    direct = read_directly(os.environ["TUNER_DB"], "sm_90a", "H100 80GB HBM3", revision, None)
    assert direct == (mark_of(store, revision), list(from_sql), [])


def test_misses_add_up_stay_bounded_and_end_with_a_winner(store, monkeypatch):
    monkeypatch.setattr(misses, "MAX_MISSES", 3)
    first = Miss(key(), {"rows": 7}, MAX_CALLS, 1.0)
    misses.add_misses(store, [first, first, *(Miss(key(16 << i), {}, 5, float(i)) for i in range(4))])
    misses.add_misses(store, [Miss(key(64), {}, 4, 2.0)])
    assert misses.stored_misses(store) == [first, Miss(key(64), {}, 9, 2.0), Miss(key(128), {}, 5, 3.0)]
    promote(store, winner())
    misses.clear_misses(store, [key(64)])
    assert [one.key for one in misses.stored_misses(store)] == [key(128)]


def test_a_failed_transaction_leaves_nothing(store):
    with pytest.raises(StorageError):
        store.promote(replace(winner(), time_us=None), None)
    assert (store.revision(), store.winners()) == (0, [])


def test_a_reader_cannot_write(store):
    with Store(mode="read") as reader, pytest.raises(StorageError, match="read-only"):
        reader.add_trials(key(), [trial()])


def test_killed_writers_lose_nothing_and_readers_never_fail(any_database, tmp_path):
    tally = stress(any_database, tmp_path, seconds=2)
    assert tally.acknowledged and tally.kills
    assert (tally.lost, tally.failed_writers, set(tally.statuses)) == (0, 0, {200})
