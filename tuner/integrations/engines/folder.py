"""The folder that a sweep writes for an engine, and what the engine would run without it."""

import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuner.integrations.engines.engine import Engine
from tuner.integrations.engines.operator import MAX_TOKENS
from tuner.integrations.engines.tables import Table, nearest, table_bytes, write_keeping
from tuner.spec.config import Config
from tuner.spec.errors import InputError, StorageError
from tuner.spec.problem import Field, Problem
from tuner.spec.records import Winner

COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
"""The token counts that the scripts of both engines tune."""


@dataclass(frozen=True)
class LayerFile:
    """One layer's file as it is before the sweep: the engine's bundled one, and the user's."""

    engine: Engine
    layer: Problem
    counts: list[int]
    """The token counts of the file to write. It replaces the other two, so it has their counts too."""
    bundled: Table
    users: Table
    defaults: dict[int, Config] = field(default_factory=dict)
    """The engine's default config for each token count that it has been asked about."""

    def at(self, tokens: int) -> Problem:
        return {**self.layer, "tokens": tokens}

    def defenders(self, tokens: int) -> list[Config]:
        """The configs that a winner must beat: the bundled file's, the engine's default, and the user's."""
        found = [self._entry(table, tokens) for table in (self.bundled, Table(), self.users)]
        return [one for at, one in enumerate(found) if one and one not in found[:at]]

    def present(self, tokens: int) -> dict[str, Any] | None:
        """What a count with no winner keeps. None if that is the default, which has not been asked for."""
        return self._entry(self.users or self.bundled, tokens)

    def _entry(self, table: Table, tokens: int) -> dict[str, Any] | None:
        config = nearest(table, tokens) or {}
        if "BLOCK_SIZE_M" not in config:  # There is no file, or only one for the second product.
            if tokens not in self.defaults:
                return None
            config = {**self.defaults[tokens], **config}
        return self.engine.completed(config, self.layer)


class Folder:
    def __init__(self, engine: Engine, path: str | os.PathLike[str], max_tokens: int = COUNTS[-1]) -> None:
        Field("max_tokens", maximum=MAX_TOKENS).read(max_tokens)
        self.engine, self.path, self.max_tokens = engine, Path(path).expanduser().absolute(), max_tokens
        self.written: list[Path] = []
        self.backups: dict[Path, Path] = {}
        """Where the earlier content is of each file that was replaced."""

    def file(self, layer: Problem) -> LayerFile:
        """The user's file is the one in this folder, or else in the one that the engine is set to now."""
        engine, name = self.engine, layer["device_name"]
        if re.search(r"[/\\\x00]", name):
            raise InputError(f"no file can be named for the device {name!r:.60}")
        folders = [self.path, *map(Path, filter(None, [os.environ.get(engine.variable)]))]
        users = next(filter(None, (engine.read(folder, layer) for folder in folders)), {})
        bundled = engine.read(engine.bundled_folder(), layer) if engine.installed else {}
        larger = [min(1 << power, self.max_tokens) for power in range(self.max_tokens.bit_length() + 1)]
        counts = {*COUNTS, *bundled, *users, *(one for one in larger if one > COUNTS[-1])}
        return LayerFile(engine, layer, sorted(counts), bundled, users)

    def tuned(self, file: LayerFile) -> list[Problem]:
        """The problems to tune, by repeated halving, so that the later ones lie between finished ones."""
        spans, order = [[count for count in file.counts if count <= self.max_tokens]], []
        for span in spans:  # The list grows as it is read.
            if span:
                middle = len(span) // 2
                order.append(span[middle])
                spans += [span[middle + 1 :], span[:middle]]
        problems = map(file.at, order)
        return [one for one in problems if not self.engine.installed or self.engine.is_measurable(one)]

    def check_writable(self) -> None:
        """Raise now, and not after minutes of tuning, if the folder cannot be written."""
        nearest_existing = next(one for one in (self.path, *self.path.parents) if os.path.lexists(one))
        try:
            tempfile.TemporaryFile(dir=nearest_existing).close()
        except OSError as error:
            raise StorageError(
                f"cannot write into {nearest_existing}: {error.strerror}. Give --out a folder"
            ) from None

    def write(self, file: LayerFile, winners: Mapping[int, Winner]) -> None:
        """`winners` are by token count."""
        table = {count: present for count in file.counts if (present := file.present(count))}
        table |= {count: winner.config for count, winner in winners.items()}
        toolchain = max(winners.values(), key=lambda winner: winner.revision or 0).provenance.toolchain
        for path, part in self.engine.files(file.layer, table, toolchain).items():
            self._write(path, table_bytes(part))
            self.written.append(self.path / path)

    def restore_hidden_files(self) -> None:
        for path, bundled in self.engine.hidden_files().items():
            self._write(path, bundled.read_bytes())

    def _write(self, path: Path, content: bytes) -> None:
        if backup := write_keeping(self.path / path, content):
            self.backups[self.path / path] = backup
