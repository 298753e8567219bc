"""Write a file so that a failure or a kill leaves the whole earlier one."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """As `open(path, "wb")`: a link still leads to the file, which keeps its mode, and a stream is written to."""
    path = Path(path)
    if path.exists() and (not path.is_file() or _is_descriptor(path)):
        with path.open("wb") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    unfinished = target.with_name(f".unfinished-{uuid.uuid4().hex}")
    try:
        with unfinished.open("xb") as file:
            if target.exists():
                shutil.copymode(target, unfinished)
            yield file
        sync(unfinished)
        unfinished.replace(target)
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()


def write_text(path: str | os.PathLike[str], text: str, errors: str = "strict") -> None:
    with writing(path) as file:
        file.write(text.encode("utf-8", errors))


def sync(path: Path) -> None:
    """Bring a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_descriptor(path: Path) -> bool:
    """/dev/stdout may lead to a regular file, but whoever has that open wouldn't see a new one."""
    folder = path.parent.resolve()
    if folder.name == "fd" and folder.parts[1] in ("dev", "proc"):
        return True
    return path.is_symlink() and _is_descriptor(folder / path.readlink())
