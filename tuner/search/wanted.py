"""The buckets that a fleet wants tuned, and handing their results back to where the runtime reads."""

from collections.abc import Collection, Iterable

from tuner.db.connection import Database
from tuner.db.misses import clear_misses, stored_misses
from tuner.runtime import misses
from tuner.runtime.staleness import stale_entries
from tuner.search.remote import Service
from tuner.search.workload import load_known
from tuner.spec import registry, settings
from tuner.spec.choice import Miss
from tuner.spec.device import Device
from tuner.spec.operator import Operator
from tuner.spec.records import Key


def wanted(database: Database) -> list[Miss]:
    """The misses in the database, the cache folder and the service, the most time at stake first."""
    misses.flush()
    reported = service.misses() if (service := Service.named()) else []
    return misses.merged(
        [*stored_misses(database), *misses.noted(settings.cache_dir()), *reported], add=False
    )


def stale_at_service(op: Operator | None, device: Device) -> list[Key]:
    """The device's buckets whose winners at the service, if one is named, are all stale here."""
    if not (service := Service.named()):
        return []
    own = [entry for entry in service.snapshot(device.arch, device.name) if entry.gpu == device.name]
    if not op:
        load_known({entry.op for entry in own})
    only = op and registry.register(op).name
    return [entry.key for entry in stale_entries(entry for entry in own if only in (None, entry.op))]


def pull(database: Database, keys: Collection[Key]) -> None:
    """Bring in what the service, if one is named, knows of these buckets."""
    if keys and (service := Service.named()):
        from tuner.search.exchange import pull_buckets

        pull_buckets(database, service, keys)


def settle(database: Database, tuned: Iterable[Key], others: Iterable[Key] = ()) -> str | None:
    """Push these buckets to the service, if it takes results, and forget the misses of the `tuned` ones.

    The `others` are pushed too, as their trials may disprove a winner there. Returns a note for the user.
    """
    tuned, message = set(tuned), None
    if not (keys := {*tuned, *others}):
        return None
    if (service := Service.named()) and settings.publish_token():
        from tuner.search.exchange import push

        merged = push(database, service, keys)
        skipped = f" It kept its own winner in {len(merged.skipped)} buckets." if merged.skipped else ""
        message = f"Pushed to the service, which is at revision {merged.revision}.{skipped}"
    else:
        message = unshared(database)
    clear_misses(database, tuned)
    misses.clear(settings.cache_dir(), tuned)
    return message


def unshared(database: Database) -> str | None:
    """A reminder, where the runtime reads elsewhere than from this database."""
    if not settings.source_url():
        return None
    return (
        f"The results are in {database.name}, and the runtime reads TUNER_URL: "
        "if that does not serve this database, run `tuner push` or `export`."
    )
