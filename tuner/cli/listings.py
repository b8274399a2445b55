"""What `tuner show` lists, read from a database or from a service."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tuner.cli.options import is_wanted, note_local
from tuner.search.remote import Service
from tuner.spec.choice import Miss
from tuner.spec.entry import Entry
from tuner.spec.records import Key, Trial

if TYPE_CHECKING:
    from tuner.db.store import Store

Filters = dict[str, Any]


class DatabaseListing:
    def __init__(self, store: Store) -> None:
        self._store, self.name = store, store.name

    def winners(self, revision: int | None, wanted: Filters) -> tuple[int, list[Entry]]:
        from tuner.db.entries import standing_entries

        return standing_entries(self._store, revision, **wanted)

    def trials(self, wanted: Filters, fields: Mapping[str, str]) -> dict[Key, list[Trial]]:
        keys = self._store.searched(**wanted)
        return {key: self._store.trials(key) for key in keys if key.bucket.fits(fields)}

    def misses(self) -> list[Miss]:
        """With this machine's own, and those at the service of TUNER_URL: all that a sweep would take."""
        from tuner.search.wanted import wanted

        return wanted(self._store)


class ServiceListing:
    """Unless it is `alone`, its misses also have this machine's, as a sweep would take those too."""

    def __init__(self, service: Service, alone: bool) -> None:
        self._service, self._alone, self.name = service, alone, service.name

    def winners(self, revision: int | None, wanted: Filters) -> tuple[int, list[Entry]]:
        snapshot = self._service.snapshot(wanted["arch"], None, revision)
        return snapshot.revision, [entry for entry in snapshot if is_wanted(entry, wanted)]

    def trials(self, wanted: Filters, fields: Mapping[str, str]) -> dict[Key, list[Trial]]:
        """They have no ids, as `tuner retry` takes those of the database."""
        from tuner.db.rows import trial_of
        from tuner.search.exchange import fetch

        found = defaultdict(list)
        for key, row in fetch(self._service, **wanted).trials:
            found[key].append(trial_of({**row, "id": None}))
        return {key: trials for key, trials in found.items() if key.bucket.fits(fields)}

    def misses(self) -> list[Miss]:
        if self._alone:
            return self._service.misses()
        from tuner.db.store import Store

        with Store(mode="read") as store:
            return DatabaseListing(store).misses()


@contextmanager
def open_listing(url: str | None, db: str | None) -> Iterator[DatabaseListing | ServiceListing]:
    if service := Service.named(url, db):
        yield ServiceListing(service, alone=url is not None)
        return
    from tuner.db.store import Store

    note_local(db)
    with Store(db, "read") as store:
        yield DatabaseListing(store)
