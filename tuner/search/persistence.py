"""What the tuning of a bucket reads from the store, and what it writes there."""

from collections.abc import Collection
from dataclasses import replace

from tuner.db.store import Store
from tuner.search.jobs import MOST_RELATED, History, Measured, Result, Status
from tuner.spec.records import Key, Winner


def load_history(store: Store, key: Key, source_hashes: Collection[str] = ()) -> History:
    """Its standing winner is of one of these source hashes if there is one. Any other is stale."""
    related = [store.trials(other) for other in store.neighbours(key)[:MOST_RELATED]]
    return History(store.trials(key), store.winner(key, prefer=source_hashes), related)


def standing_winners(db: str | None, op: str) -> list[Winner]:
    """All of an operator's standing winners, of every device and identity."""
    with Store(db, "read") as store:
        return store.winners(op)


def save(store: Store, event: Measured | Result, standing: Winner | None) -> Measured | Result:
    """Store a trial or a result, and return it with the id or revision that it got.

    `standing` is the winner that stood when the bucket's history was loaded.
    """
    if isinstance(event, Measured):
        return Measured(event.key, store.add_trials(event.key, [event.trial])[0])
    if event.winner and event.status != Status.UNCHANGED:
        if promoted := store.promote(event.winner, standing):
            return replace(event, winner=promoted)
        # Another sweep has promoted a config since, and this one's winner did not beat it.
        rival = store.winner(event.key, prefer=[event.winner.provenance.source_hash])
        return replace(event, winner=rival, status=Status.UNCHANGED)
    if event.disproved and standing:
        store.withdraw(event.key, standing)
    return event
