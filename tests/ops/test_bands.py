import random

import pytest
import torch

from shardwright.ops.masks import Mask
from shardwright.ops.tiles import cut_into_tiles
from tests.ops.reference import MASK_NAMES, masks


def mask_of(keys=None, rows=(), cols=(), relations=(), causal=False):
    return Mask.of(keys, rows, cols, relations, causal)


def band_is_found(mask, span):
    """If it is, it must show what the mask shows, and nothing across the batch's two rows."""
    band = mask.band(span, 2) if mask.terms else None
    if band:
        place = torch.arange(2 * len(span))
        document, ahead = torch.bucketize(place, band.edges, right=True), place - place[:, None]
        before, after = (len(place) if reach is None else reach for reach in (band.before, band.after))
        shown = (document[:, None] == document) & (-before <= ahead) & (ahead <= (0 if mask.causal else after))
        expected = mask.visible(span, span, "cpu").expand(2, 1, len(span), len(span))[:, 0]
        assert torch.equal(shown, torch.block_diag(*expected)) and band.longest == band.edges.diff().max()
    return bool(band)


@pytest.mark.parametrize("name", MASK_NAMES)
@pytest.mark.parametrize("span", [range(23), range(7, 18)])
def test_documents_and_windows_are_bands(span, name):
    is_found = band_is_found(mask_of(**masks(23, 23)[name]), span)
    if not span.start:  # the inner span has no padding
        assert is_found == (name in ("window", "band", "documents"))


def test_a_band_equals_its_mask_whatever_the_terms():
    draw, found = random.Random(0), 0
    for _ in range(400):
        cols = [torch.tensor([draw.choices([-1, 0, 1, 2], [1, 30, 30, 3], k=7) for _ in "ab"]).cumsum(1) for _ in "ab"]
        rows = [(col + draw.choice([-2, 0, 0, 1]))[:, None, :, None] for col in cols]
        relations, count = draw.choices(["le", "lt", "ge", "gt", "eq", "ne"], k=2), draw.choice([1, 2])
        terms = (side[:count] for side in (rows, [col[:, None, None] for col in cols], relations))
        found += band_is_found(mask_of(None, *terms, draw.random() < 0.5), range(7))
    assert found > 10


def test_packed_documents_are_one_tile():
    documents = (torch.arange(8192) // 700).view(1, 1, 1, -1)
    mask = mask_of(None, [documents.mT], [documents], ["eq"], True)
    [tile] = cut_into_tiles(mask, range(8192), range(8192), 2048, fused=True, banded_rows=1)
    assert tile.band.edges.tolist() == [*range(0, 8192, 700), 8192] and tile.band[1:] == (700, None, 0)
