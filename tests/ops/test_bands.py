import itertools
import random

import pytest
import torch

from shardwright.ops.masks import Mask
from shardwright.ops.tiles import cut_into_tiles
from tests.ops.reference import MASK_NAMES, masks


def mask_of(keys=None, rows=(), cols=(), relations=(), causal=False):
    return Mask.of(keys, rows, cols, relations, causal)


def shown_by(part, tokens):
    """As the kernel reads it, which lines a document's last query up with its last key."""
    place, edges = torch.arange(tokens), torch.stack(part[:2])
    assert (
        edges[:, [0, -1]].tolist() == [[0, tokens]] * 2
        and 0 <= edges.diff().min() <= edges.diff().max() <= part.longest
    )
    of_query, of_key = (torch.bucketize(place, side, right=True) for side in edges)
    ahead = place - edges[1, of_key] - (place - edges[0, of_query])[:, None]
    before, after = (tokens if reach is None else reach for reach in (part.before, 0 if part.causal else part.after))
    return (of_query[:, None] == of_key) & (-before <= ahead) & (ahead <= after)


def band_is_found(mask, span):
    """If it is, it must show what the mask shows, and nothing across the batch's two rows."""
    band = mask.band(span, 2) if mask.terms else None
    if band:
        shown = [shown_by(part, 2 * len(span)) for part in band.parts]
        expected = mask.visible(span, span, "cpu").expand(2, 1, len(span), len(span))[:, 0]
        assert torch.equal(sum(shown), torch.block_diag(*expected).long())
        assert sum(x.any(1) for x in shown).max() == 1 and len(shown) <= 2
        assert band.has_gaps == (not all(x.any(1).all() for x in shown))
    return bool(band)


@pytest.mark.parametrize("name", MASK_NAMES)
@pytest.mark.parametrize("span", [range(23), range(7, 18)])
def test_documents_windows_and_padding_are_bands(span, name):
    is_found = band_is_found(mask_of(**masks(23, 23)[name]), span)
    if not span.start:  # the inner span has no padding
        assert is_found == (name not in ("none", "causal", "other documents", "strictly before"))


def test_a_band_equals_its_mask_whatever_the_terms():
    draw, found = random.Random(0), 0
    for _ in range(400):
        cols = [torch.tensor([draw.choices([-1, 0, 1, 2], [1, 30, 30, 3], k=7) for _ in "ab"]).cumsum(1) for _ in "ab"]
        rows = [(col + draw.choice([-2, 0, 0, 1]))[:, None, :, None] for col in cols]
        relations, count = draw.choices(["le", "lt", "ge", "gt", "eq", "ne"], k=2), draw.choice([1, 2])
        terms = (side[:count] for side in (rows, [col[:, None, None] for col in cols], relations))
        keys = torch.tensor([[draw.randrange(3) <= i < 7 - draw.randrange(3) for i in range(7)] for _ in "ab"])
        keys = draw.choice([None, keys.view(2, 1, 1, 7)])
        found += band_is_found(mask_of(keys, *terms, draw.random() < 0.5), range(7))
    assert found > 30


@pytest.mark.parametrize("causal", [False, True])
def test_any_padding_at_the_ends_of_rows_is_a_band(causal):
    place, ends = torch.arange(4), list(itertools.combinations_with_replacement(range(5), 2))
    for rows in itertools.product(ends, ends):
        keys = torch.stack([(start <= place) & (place < stop) for start, stop in rows]).view(2, 1, 1, 4)
        assert band_is_found(mask_of(keys, causal=causal), range(4)) == keys.any()


def test_packed_documents_are_one_tile():
    documents = (torch.arange(8192) // 700).view(1, 1, 1, -1)
    mask = mask_of(None, [documents.mT], [documents], ["eq"], True)
    [tile] = cut_into_tiles(mask, range(8192), range(8192), 2048, fused=True, banded_rows=1)
    [part] = tile.band.parts
    assert [edges.tolist() for edges in part[:2]] == [[*range(0, 8192, 700), 8192]] * 2
    assert part[2:] == (700, True, None, 0)
