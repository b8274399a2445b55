"""The commands that the dashboard prints, each complete for the service and the GPU that it is about."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse

from tuner.api.access import Access
from tuner.db.connection import Database
from tuner.spec import registry
from tuner.spec.records import Key


@dataclass(frozen=True)
class Advice:
    where: str
    command: str
    unknown_operators: Sequence[str] = ()
    """The operators that the command can tune only where they are installed, or named with --op."""


@dataclass(frozen=True)
class Adviser:
    url: str
    """The service, as the reader reached it."""
    access: Access
    database: Database

    def sweeps(self, flag: str, keys: Iterable[Key]) -> list[Advice]:
        """How to tune these buckets: one command for the GPUs, and one for the CPUs."""
        kinds: dict[bool, list[Key]] = {}
        for key in keys:
            kinds.setdefault(key.arch == "cpu", []).append(key)
        return [self._sweep(flag, on_cpu, alike) for on_cpu, alike in kinds.items()]

    def worker(self) -> Advice:
        needs = "" if self.access.publish_token else " (this service must first be started with one)"
        where = f"To start one, on a host with a GPU and with TUNER_PUBLISH_TOKEN set{needs}"
        return Advice(where, shlex.join(["tuner", "worker", "--url", self.url]))

    def rollback(self, revision: int, only: Mapping[str, str]) -> Advice:
        command = ["tuner", "rollback", str(revision), *(f"--{name}={value}" for name, value in only.items())]
        where = "To make the winners of this revision stand again"
        if self.access.publish_token:
            return Advice(f"{where}, with TUNER_PUBLISH_TOKEN set", shlex.join([*command, "--url", self.url]))
        return self._on_database(where, command)

    def _sweep(self, flag: str, on_cpu: bool, keys: list[Key]) -> Advice:
        command = ["tuner", "sweep", flag, *(["--device", "cpu"] if on_cpu else [])]
        models = sorted({key.gpu for key in keys})
        where = f"To tune them, on a host with {'each of ' * (len(models) > 1)}the {', '.join(models)}"
        unknown = sorted(filterfalse(registry.find, {key.op for key in keys}))
        if self.access.publish_token:
            line = f"TUNER_URL={shlex.quote(self.url)} {shlex.join(command)}"
            return Advice(f"{where}, with TUNER_PUBLISH_TOKEN set", line, unknown)
        return replace(self._on_database(where, command), unknown_operators=unknown)

    def _on_database(self, where: str, command: list[str]) -> Advice:
        """For a service that takes no results. Only people on its own machine may see where its file is."""
        if self.database.is_sqlite and self.access.token is None:
            return Advice(where, shlex.join([*command, "--db", self.database.name]))
        return Advice(
            f"{where}, with TUNER_DB set as the service has it", f'{shlex.join(command)} --db "$TUNER_DB"'
        )
