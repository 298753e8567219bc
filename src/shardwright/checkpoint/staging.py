"""Replace several files of a folder at one moment, and leave its other files alone.

The new files are written to a hidden folder. Each name that changes then becomes a link that leads, through one link
named `current`, to its old file. Turning `current` switches them all, and the files are moved into place. So wherever
this stops, the names lead to all the old files or to all the new ones.
"""

import contextlib
import errno
import fcntl
import filecmp
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path

from shardwright.checkpoint.folders import make_folder
from shardwright.errors import ShardwrightError
from shardwright.files import sync
from shardwright.ranks.world import job_name

STAGE = re.compile(r"\.export-[0-9a-f]{32}")
NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EXDEV, errno.EMLINK)


@contextlib.contextmanager
def staged(folder: Path, outdated: Collection[str] = ()) -> Iterator[Path]:
    """An empty folder, whose files go into `folder` if all goes well.

    They replace those that `outdated` names, and the shards and index of earlier weights of the same name.
    """
    make_folder(folder)
    stage = folder.resolve() / f".export-{job_name()[:16]}{uuid.uuid4().hex[-16:]}"
    try:
        with _locked(folder):
            _settle_others(stage)
        for name in ("old", "new"):
            (stage / name).mkdir(parents=True)
        yield stage / "new"
        if not (stage / "old").is_dir():
            raise ShardwrightError(f"Another job is saving to {folder}. Give each job a folder of its own.")
        for path in (stage / "new").rglob("*"):
            sync(path)
        with _locked(folder):
            try:
                _commit(stage, _changing(stage, outdated))
            finally:
                _settle(stage)
    except BaseException:
        with contextlib.suppress(OSError):
            _settle(stage)
        raise


def _changing(stage: Path, outdated: Collection[str]) -> list[str]:
    folder, new = stage.parent, set(_files(stage / "new"))
    weights = set(filter(None, map(_weights_of, new)))
    gone = {x.name for x in folder.iterdir() if x.is_file() and (x.name in outdated or _weights_of(x.name) in weights)}
    same = filecmp.cmpfiles(folder, stage / "new", new, shallow=False)[0]
    return sorted((new | gone) - set(same))


def _weights_of(name: str) -> str | None:
    """The one file that a shard or an index stands in for. A variant, such as fp16, is other weights."""
    if index := re.fullmatch(r"(.*)(\.safetensors|\.bin)\.index(\.[^.]+)?\.json", name):
        return index[1] + (index[3] or "") + index[2]
    return re.sub(r"-\d{5}-of-\d{5}", "", name) if name.endswith((".safetensors", ".bin")) else None


def _commit(stage: Path, names: list[str]) -> None:
    folder = stage.parent
    for name in names:
        for place in (folder, stage / "old"):
            (place / name).parent.mkdir(parents=True, exist_ok=True)
        if (folder / name).is_file() and (stage / "new" / name).exists():
            with contextlib.suppress(PermissionError):  # not every file system has modes
                shutil.copymode(folder / name, stage / "new" / name)
    try:
        (stage / "current").symlink_to("old")
    except OSError as error:
        if error.errno not in NO_LINKS:
            raise
        for name in sorted(names, key=lambda name: not (stage / "new" / name).exists()):  # the best that can be done
            _move(stage / "new" / name, folder / name)
        return
    for name in names:
        _keep(folder / name, stage / "old" / name)
    for place in (stage / "old", stage / "new", stage):
        sync(place)
    for name in names:
        _point(folder / name, _link_for(stage, name), stage)
    sync(folder)
    _point(stage / "current", "new", stage)
    sync(stage)


def _keep(file: Path, copy: Path) -> None:
    if file.is_symlink():
        copy.symlink_to(file.resolve())
    elif file.exists():
        try:
            os.link(file, copy)
        except OSError as error:
            if error.errno not in NO_LINKS:
                raise
            sync(Path(shutil.copy(file, copy)))


def _link_for(stage: Path, name: str) -> str:
    """Relative, so that it holds in a copy of the folder."""
    return os.path.relpath(stage / "current" / name, (stage.parent / name).parent.resolve())


def _point(link: Path, target: str, stage: Path) -> None:
    (stage / "link").symlink_to(target)
    (stage / "link").replace(link)


def _settle(stage: Path) -> None:
    """Put in each link's place the file that it leads to, be that the old or the new one, and remove the stage."""
    if (stage / "current").is_symlink():
        names = {*_files(stage / "old"), *_files(stage / "new")}
        for name in sorted(names, key=lambda name: (stage / "current" / name).exists()):
            if (link := stage.parent / name).is_symlink() and os.readlink(link) == _link_for(stage, name):
                _move(stage / "current" / name, link)
        sync(stage.parent)
    shutil.rmtree(stage, ignore_errors=True)


def _settle_others(stage: Path) -> None:
    """Other ranks of this job may be writing now. Another job has most likely been killed."""
    for other in stage.parent.iterdir():
        if STAGE.fullmatch(other.name) and (other.name[:-16] != stage.name[:-16] or (other / "current").is_symlink()):
            _settle(other)


def _move(file: Path, place: Path) -> None:
    """If there is no such file, there is none in its place either."""
    file.replace(place) if os.path.lexists(file) else place.unlink()


def _files(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()]


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Ranks that save to one folder take turns to switch its files, if its file system has locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
