"""Cluster files as text: the user's, and the presets that come with the package."""

import codecs
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwright.errors import ShardwrightError, did_you_mean
from shardwright.files import write_text
from shardwright.limits import check_nesting

FilePath = str | os.PathLike[str]

MAX_FILE_BYTES = 1 << 20
_PRESETS = Path(__file__).with_name("presets")


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def preset_path(name: str) -> Path:
    stem, known = str(name).strip().lower().replace("_", "-"), preset_names()
    if stem not in known:
        raise ShardwrightError(
            f"There is no cluster preset {name!r}.{did_you_mean(stem, known)} "
            f"Choose one of {', '.join(known)}, or load a cluster file."
        )
    return _PRESETS / f"{stem}.toml"


def read_table(path: FilePath) -> dict[str, Any]:
    text = _read_text(path)
    check_nesting(text, f"the cluster file {path}")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        position = re.search(r"at line (\d+)", str(error))
        line = (text.split("\n")[int(position[1]) - 1] if position else text.strip().rpartition("\n")[2]).strip()
        raise ShardwrightError(
            f"The cluster file {path} is not TOML: {error}: {line[:200]!r}. "
            'Write each key once as key = value, with a decimal point, and any unit in quotes: memory = "80GiB".'
        ) from None


def write_table(path: FilePath, table: Mapping[str, Any]) -> None:
    try:
        text = "".join(f"{key} = {_format(value)}\n" for key, value in table.items())
        write_text(Path(path).expanduser(), text)
    except OSError as error:
        raise ShardwrightError(f"Can't write the cluster file {path}: {error.strerror}. Choose another path.") from None


def _read_text(path: FilePath) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ShardwrightError(
            f"Can't read the cluster file {path}: {error.strerror}. "
            f"Check the path, or use one of the presets {', '.join(preset_names())}."
        ) from None
    if len(data) > MAX_FILE_BYTES:
        raise ShardwrightError(f"{path} is over 1 MiB, too large to be a cluster file. Check the path.")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    # A legacy encoding is harmless in a comment, and is reported with its key anywhere else.
    return re.sub(r"\r\n?", "\n", data.decode(encoding, errors="replace")).replace("\N{NO-BREAK SPACE}", " ")


def _format(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{ {', '.join(f'{key} = {_format(item)}' for key, item in value.items())} }}"
    if isinstance(value, int):
        return f"{value:_}"
    return f"{value:g}" if float(f"{value:g}") == value else repr(float(value))
