import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

from tests.support.emulated_gpu.ranks import Pool
from tests.support.pool import Ranks, collect_rarely


def pytest_configure(config: pytest.Config) -> None:
    """Keep the tests out of the user's cache, but let them use the models already downloaded."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(user_cache / "huggingface"))
    folder = tempfile.TemporaryDirectory(prefix="shardwright-cache-")
    config.add_cleanup(folder.cleanup)
    os.environ["XDG_CACHE_HOME"] = folder.name
    # Workers and ranks already fill the cores, and a thread that waits for a busy core spins.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    # So does gloo's thread, for a lock whose holder has lost its core to a rank that woke up. Batch threads take none.
    with contextlib.suppress(AttributeError, OSError):  # Linux alone has them
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if "ranks" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish() -> None:
    collect_rarely()


@pytest.fixture(scope="session")
def ranks() -> Iterator[Ranks]:
    pools = Ranks()
    yield pools
    pools.close()


@pytest.fixture(scope="session")
def gpus() -> Iterator[Pool]:
    """Two ranks with an emulated GPU each."""
    pool = Pool(2)
    yield pool
    pool.close()
