"""The buckets that dispatch has asked for: in the cache folder, in the database, and at the service."""

import json
from collections.abc import Iterable

from tuner.db.connection import Database
from tuner.db.misses import clear_misses, stored_misses
from tuner.runtime import misses
from tuner.spec import settings
from tuner.spec.choice import Miss
from tuner.spec.errors import StorageError
from tuner.spec.records import Key


def wanted(database: Database) -> list[Miss]:
    """The misses of every operator and device, the most time at stake first."""
    misses.flush()
    return misses.merged(
        [*stored_misses(database), *misses.noted(settings.cache_dir()), *_at_service()], add=False
    )


def settle(database: Database, keys: Iterable[Key]) -> str | None:
    """Forget the misses of keys that have a winner now, and hand the winners to where the runtime reads.

    Returns what the user should know of that, if anything.
    """
    tuned, message = set(keys), None
    if not tuned:
        return None
    if settings.is_service(settings.source_url()) and settings.publish_token():
        from tuner.search.exchange import push

        merged = push(database, keys=tuned)
        skipped = f" It kept its own winner in {len(merged.skipped)} buckets." if merged.skipped else ""
        message = f"Pushed to the service, which is at revision {merged.revision}.{skipped}"
    elif settings.source_url():
        message = (
            "The runtime reads TUNER_URL: if that does not serve this database, run `tuner push` or `export`."
        )
    clear_misses(database, tuned)
    misses.clear(settings.cache_dir(), tuned)
    return message


def _at_service() -> list[Miss]:
    if not settings.is_service(url := settings.source_url()):
        return []
    from tuner.runtime.client import Client

    client = Client(str(url), settings.token() or settings.publish_token())
    try:
        return [Miss.from_json(data) for data in json.loads(client.get("/v1/misses") or b"")["misses"]]
    except (ValueError, TypeError, LookupError, AttributeError):
        raise StorageError(f"{client.name} did not answer as a tuning service does") from None
