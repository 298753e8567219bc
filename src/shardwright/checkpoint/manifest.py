"""A checkpoint's folder. Each save fills a new subfolder, and becomes the checkpoint by renaming one small file.

That file, the save's claim, is made before the subfolder. A save whose claim is gone can't become the checkpoint later,
so saves may share a folder without a lock, which not every file system has.
"""

import contextlib
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from shardwright.checkpoint.folders import is_inside, make_folder
from shardwright.errors import ShardwrightError
from shardwright.files import sync
from shardwright.ranks.world import World, job_name

FORMAT, VERSION = "shardwright checkpoint", 1
MANIFEST, SUBFOLDER = "checkpoint.json", re.compile(r"save-[0-9a-f]{32}")
Result = TypeVar("Result")


@contextlib.contextmanager
def replacing(folder: Path, world: World) -> Iterator[Path]:
    """An empty subfolder, which becomes the checkpoint if all goes well and is removed if not."""
    data = folder / world.from_first(lambda: f"save-{job_name()[:16]}{uuid.uuid4().hex[-16:]}")
    try:
        world.from_first(lambda: _begin(data))
        if not all(world.gather(data.is_dir())):
            raise ShardwrightError(f"Not every rank can see {folder}. Save to a file system that all hosts share.")
        yield data
        names = world.from_first(lambda: sorted(file.name for file in data.iterdir()))
        mine = world.together(lambda: {name: _sealed(data / name) for name in names[world.rank :: world.size]})
        files = {name: mark for theirs in world.gather(mine) for name, mark in theirs.items()}
        world.from_first(lambda: _commit(data, files))
    except BaseException:
        _abandon(data)  # on every rank, as any of the others may be dead
        raise


def read_current(folder: Path, world: World, read: Callable[[Path], Result]) -> Result:
    """Read the subfolder of the last complete save. The ranks share the work of checking its files."""

    def check() -> None:
        for file in sorted(files)[world.rank :: world.size]:
            if not (path := folder / name / file).is_file() or _fingerprint(path) != files[file]:
                raise ShardwrightError(f"{path} is missing, truncated or damaged. Copy the checkpoint again.")

    name, files = world.from_first(lambda: _read(folder / MANIFEST))
    try:
        world.together(check)
        return world.together(lambda: read(folder / name))
    except ShardwrightError:
        if world.control.ending or world.from_first(lambda: _current(folder)) == name:
            raise
    return read_current(folder, world, read)  # a save by other ranks has replaced it


def _claim(data: Path) -> Path:
    return data.with_suffix(".json")


def _begin(data: Path) -> None:
    make_folder(data.parent)
    for claim in data.parent.glob("save-*.json"):
        # Other ranks of this job may be saving now. Another job has most likely been killed.
        if SUBFOLDER.fullmatch(claim.stem) and not claim.stem.startswith(data.name[:-16]):
            _abandon(claim.with_suffix(""))
    _claim(data).touch()
    make_folder(data)


def _commit(data: Path, files: dict[str, str]) -> None:
    manifest = {"format": FORMAT, "version": VERSION, "folder": data.name, "files": files}
    try:
        write_durably(_claim(data), json.dumps(manifest, indent=2).encode(), "r+b")
        sync(data)
        _claim(data).replace(data.parent / MANIFEST)
    except FileNotFoundError as error:
        raise ShardwrightError(f"Another job is saving to {data.parent}. Give each job a folder of its own.") from error
    sync(data.parent)
    for other in data.parent.iterdir():
        if SUBFOLDER.fullmatch(other.name) and not _claim(other).exists():
            _abandon(other)


def _abandon(data: Path) -> None:
    """Remove a save, unless it is the checkpoint or may be."""
    with contextlib.suppress(OSError, ShardwrightError):
        try:
            _claim(data).unlink()
        except FileNotFoundError:
            if _current(data.parent) == data.name:
                return
        shutil.rmtree(data, ignore_errors=True)


def _current(folder: Path) -> str | None:
    return _read(folder / MANIFEST)[0] if (folder / MANIFEST).exists() else None


def write_durably(path: Path, contents: bytes, mode: str = "wb") -> None:
    with path.open(mode) as file:
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())


def _read(path: Path) -> tuple[str, dict[str, str]]:
    try:
        manifest = json.loads(path.read_bytes())
    except OSError as error:
        raise ShardwrightError(
            f"{path.parent} holds no checkpoint ({path.name}: {error.strerror}). Pass a folder written by sw.save."
        ) from error
    except ValueError as error:
        raise ShardwrightError(f"{path} is damaged: {error}. Copy the checkpoint again.") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ShardwrightError(f"{path} is not a Shardwright checkpoint. Pass a folder written by sw.save.")
    if manifest.get("version") != VERSION:
        raise ShardwrightError(
            f"{path} has version {manifest.get('version')}, and this Shardwright reads {VERSION}. Upgrade Shardwright."
        )
    if not SUBFOLDER.fullmatch(str(manifest.get("folder"))) or not isinstance(manifest.get("files"), dict):
        raise ShardwrightError(f"{path} is damaged: it doesn't list its files. Copy the checkpoint again.")
    for name in (name for name in manifest["files"] if not is_inside(name)):
        raise ShardwrightError(f"{path} is damaged: it names {name}, outside its folder. Copy the checkpoint again.")
    return manifest["folder"], manifest["files"]


def _sealed(path: Path) -> str:
    sync(path)  # before 2.14, PyTorch syncs a file while its end is still in Python's buffer
    return _fingerprint(path)


def _fingerprint(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            checksum = zlib.crc32(chunk, checksum)
        return f"{file.tell()} bytes, crc32 {checksum:08x}"
