"""The text of modules as this process loaded it, whatever has happened to their files since.

Python keeps no source. So the files of the user's own code are read as they are imported, and those that were
imported earlier when a class is declared. Where the text is found not to be what runs, it equals no other.
"""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from pkgutil import get_importer
from typing import NamedTuple
from zipimport import zipimporter

from tuner.spec.bytecode import has_stale_cache, was_edited_since_import

LIBRARIES = frozenset({"cuda", "cutlass", "numpy", "torch", "triton", "tvm_ffi"})
"""They are never first-party, even where they were built from a checkout."""

_UNLIKE_ANY_OTHER = f"\nunknown = 0x{os.urandom(16).hex()}\n".encode()
"""A statement that is added to a text, which leaves its imports and line numbers as they are."""


class Module(NamedTuple):
    name: str
    path: str
    """Empty for a namespace package, and for code that has no file, such as a notebook's."""
    text: bytes
    folders: tuple[str, ...] = ()
    """Where its submodules are, if it is a package."""


edits = 0
"""How often a file was found with other text than before, as at a reload."""
_texts: dict[str, bytes] = {}
_specs: dict[str, object] = {}
"""For each file, the spec of the import that its text belongs to."""
_seen: set[str] = set()
"""The modules that were there at the last declaration, which the next need not look at."""
_own_packages: set[str] = set()
"""The top-level packages that declare an operator. They are watched even if they are installed."""
_declaring: dict[type, Module] = {}


def note_declaration(kind: type) -> None:
    """Keep the text of the module that is declaring this class now, and of all that it may have imported."""
    top = kind.__module__.partition(".")[0]
    if top not in _own_packages:
        _own_packages.add(top)
        _seen.clear()
    _declaring[kind] = _loaded(kind.__module__) or _without_file(kind.__module__)
    names = set(sys.modules)
    new = names - _seen
    watched = {
        top for top in {name.partition(".")[0] for name in new} if top == "__main__" or _is_watched(top)
    }
    for name in new:
        if name.partition(".")[0] in watched or name.startswith("tuner.kernels."):
            _loaded(name)
    _seen.update(names)


def declaring(kind: type) -> Module:
    """The class's module, with the text that it had when the class was declared."""
    return _declaring.get(kind) or find(kind.__module__) or _without_file(kind.__module__)


def as_run(module: Module) -> Module:
    """The module, with another text if Python runs a stale `.pyc` file in its place."""
    is_installed = module.name.startswith("tuner.") or _is_installed(
        module.name, os.path.dirname(module.path)
    )
    if module.path.endswith(".py") and not is_installed and has_stale_cache(module.path, module.text):
        return module._replace(text=module.text + _UNLIKE_ANY_OTHER)
    return module


def find(name: str) -> Module | None:
    """The module as it was loaded, or else as it would be loaded now. Nothing is imported."""
    if module := _loaded(name):
        return module
    parent = name.rpartition(".")[0]
    if parent:
        package = find(parent)
        spec = _spec_in(package.folders, name) if package else None
    else:
        spec = None if name in sys.modules else find_spec(name)
    if spec is None:
        return None
    path = spec.origin if spec.has_location and spec.origin else ""
    return Module(name, path, _read(path, spec.loader), tuple(spec.submodule_search_locations or ()))


def submodules(package: Module) -> Iterator[str]:
    """The names of all the source files under a package."""
    for folder in package.folders:
        for file in (file for file in _files_under(folder) if file.endswith(".py")):
            parts = os.path.relpath(file, folder).removesuffix(".py").split(os.sep)
            yield ".".join([package.name, *parts]).removesuffix(".__init__")


def is_framework(name: str) -> bool:
    """Whether this is the tuner itself, as opposed to its kernels."""
    return name.partition(".")[0] == "tuner" and not f"{name}.".startswith("tuner.kernels.")


def is_local(name: str) -> bool:
    """Whether a module belongs to neither Python nor an installed distribution. An editable one is local."""
    top = name.partition(".")[0]
    if top in LIBRARIES:
        return False
    spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else find_spec(top)
    return isinstance(spec, ModuleSpec) and _lies_outside_installations(spec)


def on_disk(module: Module) -> bytes:
    """What its file holds now."""
    try:
        with open(module.path, "rb") as file:
            return file.read()
    except NotADirectoryError:  # It lies in an archive.
        return module.text
    except OSError:
        return b""


def _files_under(folder: str) -> list[str]:
    if not isinstance(importer := get_importer(folder), zipimporter):
        return [os.path.join(parent, file) for parent, _, files in os.walk(folder) for file in files]
    from zipfile import ZipFile

    with ZipFile(importer.archive) as archive:
        inside = [name for name in archive.namelist() if name.startswith(importer.prefix)]
    return [os.path.join(importer.archive, name) for name in inside]


def _is_watched(name: str) -> bool:
    return not is_framework(name) and (name.partition(".")[0] in _own_packages or is_local(name))


def _lies_outside_installations(spec: ModuleSpec) -> bool:
    places = spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])
    return any(not _is_installed(spec.name, os.path.dirname(place)) for place in places)


def _is_installed(name: str, folder: str) -> bool:
    in_python = f"{folder}{os.sep}".startswith(os.path.dirname(os.__file__) + os.sep)
    in_environment = not {"site-packages", "dist-packages"}.isdisjoint(folder.split(os.sep))
    return in_python or in_environment or name in _recorded_in(folder)


@cache
def _recorded_in(folder: str) -> set[str]:
    """The names that `pip install --target` has put in a folder. The user's own may lie beside them."""
    names: set[str] = set()
    with suppress(OSError):
        for record in Path(folder).glob("*.dist-info/RECORD"):
            names.update(re.findall(r"^\w+", record.read_text(errors="replace"), re.MULTILINE))
    return names


def _spec_in(folders: Sequence[str], name: str) -> ModuleSpec | None:
    """Unlike `importlib`'s own search, this needs no parent package to be imported."""
    finders = filter(None, map(get_importer, folders))
    specs = [spec for finder in finders if (spec := finder.find_spec(name))]
    return next((spec for spec in specs if spec.loader), specs[0] if specs else None)


def _loaded(name: str) -> Module | None:
    """The module, if it is imported. Its file is read now, unless that was done for this very import."""
    attributes = getattr(sys.modules.get(name), "__dict__", {})
    spec, path = attributes.get("__spec__"), attributes.get("__file__") or ""
    folders = tuple(attributes.get("__path__") or ())
    if not (folders or path) or path.startswith("<"):
        return None
    if path and (path not in _texts or _specs.get(path, spec) is not spec):
        text = _read(path, loader := attributes.get("__loader__"))
        if type(loader) is SourceFileLoader and was_edited_since_import(path, text, attributes):
            _texts[path] += _UNLIKE_ANY_OTHER
    _specs[path] = spec
    return Module(spec.name if spec else name, path, _texts.get(path, b""), folders)


def _without_file(name: str) -> Module:
    """Nothing can tell whether such code is the same as any other, so it equals none."""
    return Module(name, "", os.urandom(16).hex().encode())


def _read(path: str, loader: object) -> bytes:
    global edits
    if not path.endswith((".py", ".pyc")):
        return b""
    text = os.urandom(16).hex().encode()  # An unreadable file equals no other.
    with suppress(OSError):
        text = (loader if isinstance(loader, zipimporter) else SourceFileLoader("", path)).get_data(path)
    edits += _texts.get(path, text) != text
    _texts[path] = text
    return text


class _ImportWatcher:
    """Reads a file just before Python does. It finds nothing, so imports go on as they would."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        top = name.partition(".")[0]
        if top in sys.stdlib_module_names or top in LIBRARIES or is_framework(name):
            return
        with suppress(Exception):  # No import may fail on this account.
            if path is None or (top in sys.modules and _is_watched(name)):
                spec = _spec_in([folder or os.getcwd() for folder in path or sys.path], name)
                if (
                    spec
                    and spec.origin
                    and (path or top in _own_packages or _lies_outside_installations(spec))
                ):
                    _read(spec.origin, spec.loader)
                    _specs.pop(spec.origin, None)


sys.meta_path.insert(0, _ImportWatcher)
