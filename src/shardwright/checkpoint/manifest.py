"""A checkpoint's folder. Each save fills a new subfolder, and becomes the checkpoint by renaming one small file."""

import json
import os
import re
import shutil
import uuid
import zlib
from pathlib import Path

from shardwright.checkpoint.folders import make_folder
from shardwright.errors import ShardwrightError
from shardwright.runtime.world import World

FORMAT, VERSION = "shardwright checkpoint", 1
MANIFEST, SUBFOLDER = "checkpoint.json", re.compile(r"save-[0-9a-f]{32}")


def begin(folder: Path, world: World) -> Path:
    """An empty subfolder."""

    def create() -> Path:
        make_folder(folder)
        make_folder(data := folder / f"save-{uuid.uuid4().hex}")
        return data

    data = world.from_first(create)
    if not all(world.gather(data.is_dir())):
        raise ShardwrightError(f"Not every rank can see {folder}. Save to a file system that all hosts share.")
    return data


def commit(data: Path, world: World) -> None:
    names = world.from_first(lambda: sorted(file.name for file in data.iterdir()))
    mine = world.together(lambda: {name: _fingerprint(data / name) for name in names[world.rank :: world.size]})
    files = {name: mark for theirs in world.gather(mine) for name, mark in theirs.items()}

    def switch() -> None:
        manifest = {"format": FORMAT, "version": VERSION, "folder": data.name, "files": files}
        write_durably(data / MANIFEST, json.dumps(manifest, indent=2).encode())
        _sync(data)
        (data / MANIFEST).replace(data.parent / MANIFEST)
        _sync(data.parent)
        for other in data.parent.iterdir():
            if other != data and SUBFOLDER.fullmatch(other.name):
                shutil.rmtree(other, ignore_errors=True)

    world.from_first(switch)


def current(folder: Path, world: World) -> Path:
    """The subfolder of the last complete save. The ranks share the work of checking its files."""
    name, files = world.from_first(lambda: _read(folder / MANIFEST))

    def check() -> None:
        for file in sorted(files)[world.rank :: world.size]:
            if not (path := folder / name / file).is_file() or _fingerprint(path) != files[file]:
                raise ShardwrightError(f"{path} is missing, truncated or damaged. Copy the checkpoint again.")

    world.together(check)
    return folder / name


def write_durably(path: Path, contents: bytes) -> None:
    with path.open("wb") as file:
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
    return manifest["folder"], manifest["files"]


def _fingerprint(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            checksum = zlib.crc32(chunk, checksum)
        return f"{file.tell()} bytes, crc32 {checksum:08x}"


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
