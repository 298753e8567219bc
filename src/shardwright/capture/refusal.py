"""Why a call can't be captured."""

import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

import torch

NOT_THE_MODELS = (Path(torch.__file__).parent, Path(__file__).parent.parent)
DEPENDS_ON_DATA = "its control flow or a shape depends on a tensor's values"
RUN_TWICE = "under a checkpoint, whose second run does so again"


class Unsupported(Exception):
    """Something that a graph can't say. The module that does it runs as plain Python."""

    def __init__(self, cause: str, module: str | None = None) -> None:
        super().__init__(cause)
        self.module = module  # by default, the one that is running


def reason(error: Exception) -> str:
    """For the plan, with the model's line if one is to blame."""
    if isinstance(error, Unsupported):
        cause = str(error)
    elif "DataDependent" in type(error).__name__ or "data-dependent" in str(error):
        cause = DEPENDS_ON_DATA
    else:
        cause = f"it fails without data, with {first_line(error)}"
    return cause + where(traceback.extract_tb(error.__traceback__))


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}".rstrip(".")


def where(frames: Iterable[traceback.FrameSummary]) -> str:
    own = [frame for frame in frames if frame.line and not _is_a_librarys(Path(frame.filename))]
    return f", at {Path(own[-1].filename).name}:{own[-1].lineno}: {own[-1].line}" if own else ""


def _is_a_librarys(file: Path) -> bool:
    return any(map(file.is_relative_to, NOT_THE_MODELS)) or file.stem in sys.stdlib_module_names
