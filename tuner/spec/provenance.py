"""Fingerprints of an operator's source and of the toolchain, taken without importing either."""

import hashlib
import inspect
import os
import threading
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from tuner.spec.operator import Operator
from tuner.spec.records import Provenance

# A child that is forked in the middle of an import waits for it for ever, and taking a fingerprint imports.
_importing = threading.RLock()
os.register_at_fork(
    before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release
)


def provenance(op: Operator) -> Provenance:
    toolchain = f"torch {version('torch')}, cutlass-dsl {version('nvidia-cutlass-dsl')}"
    further = "".join(f", {name} {version(name)}" for name in op.compilers)
    return Provenance(source_hash(op), toolchain + further)


def source_hash(op: Operator) -> str:
    """Covers the operator's sources but for its methods that list and rank, which change no config's time."""
    with _importing:
        return _hash_modules(op.sources or (type(op).__module__,), type(op))


@cache
def version(distribution: str) -> str:
    try:
        with _importing:
            return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "none"


@cache
def _hash_modules(modules: tuple[str, ...], kind: type[Operator]) -> str:
    digest = hashlib.sha256()
    for module in modules:
        for path in _files(module):
            text = path.read_bytes().replace(b"\r\n", b"\n")
            for method in (kind.configs, kind.cost, kind.workload):
                if inspect.isfunction(method) and method.__code__.co_filename == str(path):
                    text = text.replace(inspect.getsource(method).encode(), b"")
            digest.update(text)
    return digest.hexdigest()[:16]


def _files(module: str) -> list[Path]:
    spec = find_spec(module)
    if spec is None:
        raise ModuleNotFoundError(f"an operator lists {module!r} in its sources, but there is no such module")
    folders = spec.submodule_search_locations
    if folders is None:
        return [Path(str(spec.origin))]
    return sorted(path for folder in folders for path in Path(folder).rglob("*.py"))
