import pytest

from shardwright.ops import tiles


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "CPU_SIDE", 4)
