"""The identity of a class's code: its modules and the first-party ones that they import, as loaded.

Whole modules count, but for the list of configs, the cost model, and the definitions that only those use.
"""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

from tuner.spec import loaded, settings
from tuner.spec.errors import InputError
from tuner.spec.loaded import Module
from tuner.spec.outline import ANY, BUILDER, digest, outline

if TYPE_CHECKING:
    from tuner.spec.outline import Path, Statement

    Placed = tuple[Module, Statement | None]
    """A statement in its module. With None, it is the loading of that module."""

# Finding a module takes Python's import locks. A child that is forked meanwhile would wait for them for ever.
importing = threading.RLock()
os.register_at_fork(
    before=importing.acquire, after_in_parent=importing.release, after_in_child=importing.release
)


class Code(NamedTuple):
    digest: str
    modules: tuple[Module, ...]
    libraries: frozenset[str]
    """Those of `loaded.LIBRARIES` that the modules import."""

    def edited(self) -> list[Module]:
        """The modules whose files now hold other code, so that a new process would run something else."""
        changed = (
            (one, text) for one in self.modules if one.path and (text := loaded.on_disk(one)) != one.text
        )
        return [one for one, text in changed if _digests(text) != _digests(one.text)]


def code_of_class(kind: type, sources: Sequence[str] = (), given: frozenset[str] = frozenset()) -> Code:
    """`sources` are further modules or packages, and `given` is the `code_in` its constructor's arguments."""
    return _of_class(kind, (sources,) if isinstance(sources, str) else tuple(sources), given, loaded.edits)


def code_in(value: object) -> Iterator[str]:
    """The functions, classes, modules and builders in a value, each as `module:name`."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from code_in(item)
    elif isinstance(value, partial):
        yield from code_in((value.func, value.args, value.keywords))
    elif isinstance(value, ModuleType):
        yield f"{value.__name__}:"
    elif isinstance(value, str):
        yield from [value] if BUILDER.fullmatch(value) else []
    elif inner := getattr(value, "__dict__", {}).get("fn"):  # Triton's decorators nest so.
        yield from code_in(inner)
    elif hasattr(value, "__qualname__"):
        yield f"{value.__module__}:{value.__qualname__}"
    elif callable(value) or loaded.is_local(type(value).__module__):
        yield from code_in(type(value))  # Any other object of an installed package is data.


def code_of_module(name: str) -> Code:
    """Empty for a module that has no file."""
    with importing:
        return _of_module(loaded.find(name), loaded.edits)


def source_modules(name: str) -> list[Module]:
    """A module, or every file of a package in the order of their paths."""
    if (module := loaded.find(name)) is None:
        raise InputError(f"an operator lists {name!r} in its sources, but there is no such module")
    if not module.folders:
        return [module if module.text else module._replace(text=loaded.on_disk(module))]
    found = filter(None, map(loaded.find, loaded.submodules(module)))
    return sorted(found, key=lambda one: one.path.split(os.sep))


@lru_cache(maxsize=1024)
def _of_class(kind: type, sources: tuple[str, ...], given: frozenset[str], _edits: int) -> Code:
    """`_edits` is only there to make the cache miss after a reload."""
    with importing:
        bases = [base for base in kind.__mro__[1:] if not _is_foundation(base.__module__)]
        declaring, names = [loaded.declaring(one) for one in (kind, *bases)], []
        for home, _, name in sorted(one.partition(":") for one in given):
            if not (_is_foundation(home) or home.startswith("tuner.")) and (module := loaded.find(home)):
                declaring.append(module)
                names.append(name)
        code = _code(declaring, [module for name in sources for module in source_modules(name)])
    return code._replace(digest=digest(" ".join([code.digest, *sorted(names)]).encode())) if names else code


@lru_cache(maxsize=1024)
def _of_module(module: Module | None, _edits: int) -> Code:
    return _code([module] if module else [], [])


def _is_foundation(name: str) -> bool:
    """Whether a module is of the tuner, Python or a library, and so is no part of any identity."""
    top = name.partition(".")[0]
    return loaded.is_framework(name) or top in sys.stdlib_module_names or top in loaded.LIBRARIES


def _digests(text: bytes) -> list[str]:
    return [statement.digest for statement in outline(text).statements]


def _code(declaring: list[Module], further: list[Module]) -> Code:
    """Parsing takes many times as long as reading, so the cache folder keeps what it found."""
    declaring, further = [*map(loaded.as_run, declaring)], [*map(loaded.as_run, further)]
    finder, roots = _Finder(declaring, further), [*declaring, *further]
    name = digest(ascii([_own_digest(), len(declaring), [(m.name, digest(m.text)) for m in roots]]).encode())
    path = settings.cache_dir() / "identities" / f"{name}.json"
    with suppress(OSError, ValueError, TypeError, LookupError, AttributeError):
        kept = json.loads(path.read_bytes())
        if all(finder.state(name) == state for name, state in kept["found"].items()):
            return Code(kept["digest"], tuple(map(finder.get, kept["modules"])), frozenset(kept["libraries"]))
    finder = _Finder(declaring, further)
    code = _Walk(finder).code(roots)
    kept = {
        "digest": code.digest,
        "modules": [module.name for module in code.modules],
        "libraries": sorted(code.libraries),
        "found": {name: finder.state(name) for name in list(finder.found)},
    }
    if all(module.path for module in roots):
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            (scratch := path.with_suffix(f".{os.urandom(8).hex()}")).write_text(json.dumps(kept))
            scratch.replace(path)
    return code


@cache
def _own_digest() -> str:
    """Of the code that works out identities, so that a release with other rules reads no cached one."""
    modules = filter(None, map(loaded.find, (__name__, digest.__module__, loaded.__name__)))
    return digest(b"".join(module.text for module in modules))


class _Finder:
    """Finds first-party modules by name, and remembers every answer. `package.*` lists a package."""

    def __init__(self, declaring: list[Module], further: list[Module]) -> None:
        self.found: dict[str, Module | None] = {module.name: module for module in (*further, *declaring)}
        self._packages = {"tuner", *(module.name.partition(".")[0] for module in declaring)}
        self._by_path = {module.path: module for module in self.found.values() if module and module.path}

    def __call__(self, name: str) -> Module | None:
        if name not in self.found:
            self.found[name] = self._find(name)
        return self.found[name]

    def get(self, name: str) -> Module:
        if (module := self(name)) is None:
            raise LookupError(name)
        return module

    def state(self, name: str) -> str | None:
        """A cached identity holds while this is the same for every name that was asked about."""
        return digest(module.text) if (module := self(name)) else None

    def _find(self, name: str) -> Module | None:
        if name.endswith(".*"):
            package = self(name.removesuffix(".*"))
            return package and Module(name, "", " ".join(sorted(loaded.submodules(package))).encode())
        if loaded.is_framework(name) or not (
            name.partition(".")[0] in self._packages or loaded.is_local(name)
        ):
            return None
        module = loaded.find(name)
        # A script may be imported by name too.
        return module and (self._by_path.get(module.path) or loaded.as_run(module))


class _Walk:
    """Follows names from statement to statement, across first-party modules."""

    def __init__(self, find: _Finder) -> None:
        self._find = find

    def code(self, roots: list[Module]) -> Code:
        space: set[Placed] = set()
        modules: Iterable[Module] = roots
        while True:  # The modules that count may declare further spaces, which then leave more out.
            space |= self._space(modules)
            kept = self._kept(roots, space)
            modules = {module for module, _ in kept}
            if all((one, statement) in space for one in modules for statement in _space_roots(one)):
                break
        digests = []
        for module in modules:
            parsed = outline(module.text)
            counted = [one.digest for one in parsed.statements if (module, one) in kept]
            counted += sorted({one.digest for one in parsed.hooks if one.digest})
            # The file's name stands for the module's, which differs when the file runs as a script.
            digests += [f"{os.path.basename(module.path)} {' '.join(counted)}"] * bool(counted)
        imported = {path[0] for _, statement in kept if statement for path in statement.imports}
        return Code(
            digest("\n".join(sorted(digests)).encode()),
            tuple(sorted(module for module in modules if module.text)),
            frozenset(imported & loaded.LIBRARIES),
        )

    def _space(self, modules: Iterable[Module]) -> set[Placed]:
        """All that the lists of configs and the cost models use."""
        reached: set[Placed] = set()
        waiting: list[Placed] = [(module, one) for module in modules for one in _space_roots(module)]
        while waiting:
            module, statement = placed = waiting.pop()
            if statement and placed not in reached:
                reached.add(placed)
                waiting += self._used(module, statement)
                members = outline(module.text).statements
                waiting += [(module, one) for one in members if one.member in statement.attributes]
        return reached

    def _kept(self, roots: list[Module], space: set[Placed]) -> set[Placed]:
        """The statements that count: all of each module that is reached, but for what only `space` uses."""
        kept: set[Placed] = set()
        attributes: set[str] = set()
        waiting: list[Placed] = [(module, None) for module in roots]
        waiting += [(module, one) for module, one in space if one and one.escapes]
        waiting += [(module, hook) for module in {m for m, _ in space} for hook in outline(module.text).hooks]
        while waiting:
            module, statement = placed = waiting.pop()
            if placed not in kept:
                kept.add(placed)
                if statement:
                    attributes |= statement.attributes
                    waiting += self._used(module, statement)
                else:
                    statements = outline(module.text).statements
                    waiting += [
                        (module, one) for one in statements if one.has_effects or (module, one) not in space
                    ]
            if not waiting:  # A member of a class counts once any statement that counts may look it up.
                members = [(m, one) for m, one in space - kept if one and one.member]
                waiting = [
                    (m, one)
                    for m, one in members
                    if one.member in attributes or (ANY in attributes and not one.is_space)
                ]
        return kept

    def _used(self, module: Module, statement: Statement) -> Iterator[Placed]:
        """The statements that this one names, and the modules that it loads."""
        for path in statement.imports:
            yield from self._imported(module, path, set(), whole=False)
        for package in filter(None, statement.packages):
            listing = self._find(".".join([*_absolute(module, package), "*"]))
            names = listing.text.decode().split() if listing else []
            yield from ((found, None) for found in map(self._find, names) if found)
        for path in statement.uses:
            for target in statement.aliases.get(path[0], ()):
                yield from self._imported(module, target + path[1:], set())
            yield from self._named(module, path, set())

    def _named(self, module: Module, path: Path, seen: set[tuple[Module, Path]]) -> Iterator[Placed]:
        """The statements that a dotted name stands for in a module."""
        if (module, path[:1]) in seen:
            return
        seen.add((module, path[:1]))
        parsed = outline(module.text)
        if path in ((), ("globals",), ("eval",), ("sys", "modules")):  # Any of its names may be meant.
            yield from ((module, one) for one in parsed.statements if one.names)
            return
        for statement in parsed.binders.get(path[0], ()):
            yield module, statement
            for target in statement.aliases.get(path[0], ()):
                yield from self._imported(module, target + path[1:], seen)
        for statement in parsed.binders.get("*", ()):
            for target in statement.aliases["*"]:
                yield from self._imported(module, target + path, seen)

    def _imported(
        self, importer: Module, path: Path, seen: set[tuple[Module, Path]], whole: bool = True
    ) -> Iterator[Placed]:
        """The same for a name that begins with a module's. Unless `whole`, a bare module is only loaded."""
        path = _absolute(importer, path)
        if not path or path[0] in loaded.LIBRARIES:
            return
        module, depth = None, 0
        for length in range(1, len(path) + 1):
            if found := self._find(".".join(path[:length])):
                module, depth = found, length
                if not found.folders:
                    break
        if module:
            yield module, None
            if whole or path[depth:]:
                yield from self._named(module, path[depth:], seen)


def _space_roots(module: Module) -> list[Statement]:
    return [statement for statement in outline(module.text).statements if statement.is_space]


def _absolute(importer: Module, path: Path) -> Path:
    if not (dots := path.count("")):
        return path
    package = importer.name.split(".")[: None if importer.folders else -1]
    return (*package[: max(0, len(package) - dots + 1)], *path[dots:])
