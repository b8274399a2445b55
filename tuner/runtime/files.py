"""Reads files up to a limit, and writes files that others may be reading."""

import gzip
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from tuner.spec.errors import InputError
from tuner.spec.json_stream import PIECE_BYTES

MAX_EXPORT_BYTES = 1 << 30


def read_bounded(path: Path, most: int, advice: str) -> bytes:
    """A file of at most so many whole MiB. A larger one, even an endless one, is refused with `advice`."""
    with path.open("rb") as file:
        content = file.read(most + 1)
    if len(content) > most:
        raise InputError(f"it is larger than {most >> 20} MiB: {advice}")
    return content


def is_compressed(path: Path) -> bool:
    """By its content, as a download may be packed or unpacked and keep its name."""
    if path.is_file():  # A pipe can be read only once.
        with suppress(OSError), path.open("rb") as file:
            return file.read(2) == b"\x1f\x8b"
    return False


def export_pieces(path: Path) -> Iterator[bytes]:
    """The JSON of an export, piece by piece. Every failure is an `InputError` that does not name the file."""
    too_large = InputError("it is larger than 1 GiB: export it in parts, with --op or --gpu")
    try:
        if path.stat().st_size > MAX_EXPORT_BYTES:
            raise too_large
        with (gzip.open if is_compressed(path) else open)(path, "rb") as file:
            size = 0
            while piece := file.read(PIECE_BYTES):
                if (size := size + len(piece)) > MAX_EXPORT_BYTES:
                    raise too_large
                yield piece
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            getattr(error, "strerror", None) or f"it is not a whole gzip file ({error})"
        ) from None


@contextmanager
def writing_export(path: Path) -> Iterator[Callable[[str], object]]:
    """A function that adds text to the export, which appears once it is whole."""
    with replacing(path.resolve()) as scratch, scratch.open("wb") as file:
        # With no name or time in its header, the same winners give the same bytes.
        compressing = partial(gzip.GzipFile, filename="", mode="wb", compresslevel=6, mtime=0)
        with compressing(fileobj=file) if path.suffix.lower() == ".gz" else nullcontext(file) as out:
            yield lambda text: out.write(text.encode())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path that takes the place of `path` once it is whole, and is removed on any failure.

    A file that is replaced hands on its permissions, and its owner and group where this user may set them.
    """
    scratch = path.with_name(f".{os.urandom(8).hex()}.part")
    try:
        if replaces := path.is_file():
            scratch.touch(0o600)
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        if replaces:
            _copy_access(path, scratch)
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def _copy_access(old: Path, new: Path) -> None:
    with suppress(OSError):
        shutil.copystat(old, new)  # The extended attributes that it copies hold any access control list.
        os.utime(new)
        found = old.stat()
        os.chown(new, -1, found.st_gid)
        os.chown(new, found.st_uid, -1)
