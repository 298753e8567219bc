"""A rank's own call runs on its distinct tokens that matter, and every number stays the plain model's."""

import contextlib
import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from shardwright.ops.token_map import LEAST_SHARED, token_map
from shardwright.rules.selections import ROW_WISE_FUNCTIONS
from tests.integrations.tiny import llama
from tests.lowering.test_head import Shapes
from tests.runtime.small import FSDP, assert_same, gradients, parallel
from tests.support.compare import compute_bound

WORDS, WIDTH = 23, 8


def forest(draw, rows, length):
    """Rows that continue parts of earlier ones, padded on either side or with holes. Labels may lie on padding."""
    ids, keys = torch.zeros(rows, length, dtype=torch.long), torch.zeros(rows, length, dtype=torch.bool)
    for row in range(rows):
        start = draw.choice([0, 0, draw.randrange(length // 2)])
        keys[row, start : draw.randrange(start + 1, length + 1)] = True
        keys[row, draw.randrange(length)] &= draw.random() < 0.8
        ids[row] = torch.tensor([draw.randrange(WORDS) for _ in range(length)])
        if row and draw.random() < 0.8:
            parent, shared = draw.randrange(row), draw.randrange(length // 2, length + 1)
            ids[row, :shared], keys[row, :shared] = ids[parent, :shared], keys[parent, :shared]
    counted = torch.tensor([[draw.random() < (0.5 if key else 0.01) for key in row] for row in keys])
    counted[0, 0], order = True, draw.sample(range(rows), rows)
    return {"ids": ids[order], "keys": keys[order], "labels": ids.roll(-1, 1).masked_fill(~counted, -100)[order]}


@pytest.mark.parametrize("causal", [True, False])
def test_a_map_lists_what_each_read_token_sees_and_a_shared_token_once(causal):
    draw, spared = random.Random(0), 0
    for _ in range(200):
        ids, keys, labels = (x.numpy() for x in forest(draw, draw.randrange(1, 7), 3 * LEAST_SHARED).values())
        contents, length = np.stack([ids, keys], 2), ids.shape[1]
        found = token_map(labels >= 0, keys, causal, contents if causal else None)
        listed = [
            (column, *contents.reshape(-1, 2)[at]) for at, column in zip(found.places, found.columns, strict=True)
        ]
        starts = np.array([list(found.ends).index(end) for end in found.ends])
        for row, column in zip(*np.nonzero(labels >= 0), strict=True):
            slot = found.slots[row * length + column]
            before = np.arange(len(listed)) <= slot if causal else starts <= slot
            seen = [listed[i] for i in np.flatnonzero(before & (slot < found.ends)) if listed[i][2]]
            assert listed[slot] == (column, *contents[row, column])
            assert seen == [(i, *contents[row, i]) for i in range(column + 1 if causal else length) if keys[row, i]]
        spared += len(token_map(labels >= 0, keys, causal, None).places) - len(listed)
    assert (spared > 1000) == causal


class Scores(torch.autograd.Function):
    """Each row's score for its target, as a library's fused loss gives it."""

    @staticmethod
    def forward(ctx, x, weight, targets):
        ctx.save_for_backward(x, weight, targets)
        return (x @ weight.T).gather(1, targets[:, None])[:, 0], x.norm(dim=1)

    @staticmethod
    def backward(ctx, grad, _):
        x, weight, targets = ctx.saved_tensors
        return grad[:, None] * weight[targets], torch.zeros_like(weight).index_add_(0, targets, grad[:, None] * x), None


class Undeclared(Scores):
    pass


ROW_WISE_FUNCTIONS[Scores] = (0, 2)


def by_function(model, x, labels):
    x, labels = x[:, :-1], labels[:, 1:]
    scores, norms = Scores.apply(x.reshape(-1, WIDTH), model.head.weight, labels.clamp(min=0).reshape(-1))
    return [each.view(labels.shape).masked_fill(labels < 0, 0) for each in (scores, norms.detach())]


def by_selection(model, x, labels):
    mask = labels >= 0
    scores, norms = Undeclared.apply(x[mask], model.head.weight, labels[mask])
    return [each.new_zeros(mask.shape).masked_scatter(mask, each) for each in (scores, norms.detach())]


ENDS = {
    "loss": lambda model, x, labels: [F.cross_entropy(model.head(x).flatten(0, 1), labels.flatten())],
    "weighted": lambda model, x, labels: [(model.head(x).log_softmax(-1)[..., 0] * (labels >= 0)).sum(1)],
    "function": by_function,
    "selection": by_selection,
    "a count": lambda model, x, labels: [labels.masked_fill(x[..., 0] > 0, 0).sum(1) * x[:, -1, 0]],
    "a choice": lambda model, x, labels: [torch.where(x[..., 0] > 0, (labels >= 0).double(), -1).sum(1) * x[:, -1, 0]],
    "last": lambda model, x, labels: [model.head(x[:, -1])],
    "logits": lambda model, x, labels: [model.head(x)],
    "both": lambda model, x, labels: [F.cross_entropy((y := model.head(x)).flatten(0, 1), labels.flatten()), y],
}
STEPS = {
    "nothing": lambda x: x,
    "a norm": lambda x: x / x.norm(dim=-1, keepdim=True),
    "by heads": lambda x: x.unflatten(2, (2, -1)).permute(2, 1, 0, 3).softmax(-1).permute(2, 1, 0, 3).flatten(2),
    "flattened": lambda x: x.flatten(0, 1).exp().log().view(x.shape),
    "the place": lambda x: x * torch.arange(x.shape[1])[:, None].cos(),
    "the row": lambda x: x * torch.arange(1, x.shape[0] + 1)[:, None, None],
    "the length": lambda x: x * x.shape[1] / 24,
    "a shift": lambda x: x + x.roll(-1, 1),
    "a running sum": lambda x: x.cumsum(1) / 8,
    "the rows' mean": lambda x: x - x.mean(0),
    "a padded slice": lambda x: x + F.pad(x[:, :-1], (0, 0, 1, 0)),
}


class Layer(nn.Module):
    def __init__(self, step, mask):
        super().__init__()
        self.qkv, self.up, self.step, self.mask = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), step, mask

    def forward(self, x, keys):
        q, k, v = (part.unflatten(2, (2, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        place, mask = torch.arange(x.shape[1]), keys[:, None, None]
        mask = mask if self.mask == "keys" else mask & (place[:, None] >= place)
        mask = mask & (place[:, None] - 5 < place) if self.mask == "window" else mask
        x = x + F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        return x + STEPS[self.step](self.up(x).tanh())


class Random(nn.Module):
    def __init__(self, layers, end):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.place, self.head = nn.Embedding(WORDS, WIDTH), nn.Embedding(64, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers, self.end = nn.ModuleList(Layer(*layer) for layer in layers), end
        self.double()

    def forward(self, ids, keys, labels):
        x = self.embed(ids) + self.place(torch.arange(ids.shape[1]))
        for layer in self.layers:
            x = layer(x, keys)
        return ENDS[self.end](self, x, labels)


def step_flops(model, plain, inputs, tolerance=1e-9, idle=0):
    """Of each, once their outputs and gradients have been compared. So many rows are `idle` in the loss."""
    flops, outputs = [], []
    for each in (model, plain):
        each(**inputs)  # so that capture isn't counted
        each.zero_grad()
        with Shapes() as shapes:
            outputs.append(each(**inputs))
            sum((x[idle:] if x.ndim else x).sin().sum() for x in outputs[-1] if x.requires_grad).backward()
        flops.append(shapes.flops)
    for grad in (p.grad for p in plain.parameters() if p.grad is not None):
        dist.all_reduce(grad.div_(dist.get_world_size()))
    assert_same([x + 0 for x in outputs[0]], list(outputs[1]), tolerance)
    assert_same(gradients(model), gradients(plain), tolerance)
    return flops


def compare_random(seed):
    draw = random.Random(seed)
    steps = [draw.choice([*STEPS][: draw.choice([5, None])]) for _ in range(2)]
    layers = [(step, draw.choice(["causal", "causal", "causal", "window", "keys"])) for step in steps]
    plain = Random(layers, [*ENDS][seed % len(ENDS)])
    model = parallel(copy.deepcopy(plain), forest(draw, 5, 24), batch="local")
    for idle in (0, 0, 2, 3):
        step_flops(model, plain, forest(draw, 5, 24), idle=idle)


@pytest.mark.parametrize("seed", range(27))
def test_random_graphs_masks_and_trees(ranks, seed):
    ranks(1).run(compare_random, seed)


def pairs(length=32, real=24, shared=16, seed=None):
    generator = torch.Generator().manual_seed(dist.get_rank() if seed is None else seed)
    ids = torch.randint(WORDS, (4, length), generator=generator)
    ids[2:, :shared], keys = ids[:2, :shared], (torch.arange(length) < real).expand(4, -1)
    return {"ids": ids, "keys": keys, "labels": ids.masked_fill(~keys, -100)}


def share_of_arithmetic(end, first_step, options):
    plain = Random([(first_step, "causal"), *[("nothing", "causal")] * 5], end)
    model = parallel(copy.deepcopy(plain), pairs(), batch="local", **options)
    step_flops(model, plain, pairs(33, 33 - 9 * dist.get_rank(), 0))  # one rank has nothing to leave out
    assert "plain Python" not in model.plan.explain() and "calls leave padding" in model.plan.explain()
    own, whole = step_flops(model, plain, pairs())
    return own / whole


@pytest.mark.parametrize(
    ("end", "first_step", "options", "most"),
    [
        ("function", "nothing", FSDP | {"recompute": "full"}, 0.5 * 4 / 3 + 0.02),
        ("selection", "nothing", FSDP, 0.52),
        ("loss", "a shift", {}, 0.81),  # the other layers leave padding out, and share nothing
    ],
)
def test_the_work_is_gone(ranks, end, first_step, options, most):
    assert max(ranks(2).run(share_of_arithmetic, end, first_step, options)) < most


def share_with_idle_rows(real):
    """As a group of completions with equal rewards has no advantage. Rows 0 and 2 begin alike, as do 1 and 3."""
    plain, shares = Random([("nothing", "causal")] * 3, "function"), []
    inputs = pairs(length=64, real=real[dist.get_rank()])
    inputs["labels"][:, : real[dist.get_rank()] - 4] = -100
    model = parallel(copy.deepcopy(plain), inputs, batch="local")
    for advantages in ([1, 2, 3, 4], [1, 0, 2, 0], [1, 2, 3, 4], [1, 0, 2, 0], [0, 1, 0, 2], [0, 0, 0, 1], [0] * 4):
        for each in (plain, model):
            each.zero_grad()
            loss = (each(**inputs)[0] * torch.tensor(advantages)[:, None]).sum()
            with Shapes() as shapes:
                loss.backward()
        for grad in (p.grad for p in plain.parameters() if p.grad is not None):
            dist.all_reduce(grad.div_(dist.get_world_size()))
        assert_same(gradients(model), gradients(plain), 1e-9)
        shares.append(shapes.flops)
    return [flops / shares[2] for flops in shares[3:]], "before after" in " ".join(model.plan.explain().split())


def test_tokens_without_a_gradient_leave_backward(ranks):
    (half, _, one_row, none), _ = ranks(1).run(share_with_idle_rows, [48])[0]
    assert none < 0.25 < one_row < half < 0.65


def test_a_token_whose_descendants_have_travelled_keeps_its_gradient(ranks):
    for (*_, none), has_travelled in ranks(2).run(share_with_idle_rows, [62, 20]):
        assert has_travelled and none < 0.7


def share_when_divided(batch, recipe):
    plain = Random([("nothing", "causal")] * 3, "function")
    draw = random.Random(dist.get_rank() * (batch == "local"))
    model = parallel(copy.deepcopy(plain), forest(draw, 4, 32), batch=batch, recipe=recipe)
    for rows in (4, 5):
        step_flops(model, plain, forest(draw, rows, 32))
    inputs = pairs(seed=dist.get_rank() * (batch == "local"))
    own, whole = step_flops(model, plain, inputs)
    assert "repeated prefixes out" in " ".join(model.plan.explain().split())
    return own / whole * (2 if batch == "global" else 1)


@pytest.mark.parametrize("batch", ["global", "local"])
@pytest.mark.parametrize("style", ["tensor", "ulysses"])
def test_ranks_that_divide_a_call_share_its_prefixes(ranks, batch, style):
    assert max(ranks(2).run(share_when_divided, batch, {style: "x"})) < 0.62


def share_in_evaluation():
    plain = Random([("nothing", "causal")] * 2, "function")
    model, inputs = parallel(copy.deepcopy(plain), pairs(), batch="local", recipe={"data": "dp"}), pairs()
    with torch.no_grad():
        for _ in range(1 + dist.get_rank()):  # which needs no other rank
            assert_same(model.eval()(**inputs), plain(**inputs))
        with Shapes() as own:
            model(**inputs)
        with Shapes() as whole:
            plain(**inputs)
    return own.flops / whole.flops


def test_an_evaluation_on_whole_weights_gains_too(ranks):
    assert max(ranks(2).run(share_in_evaluation)) < 0.6


def compare_beside_nan():
    plain, inputs = Random([("nothing", "causal")], "weighted"), pairs(shared=0)
    inputs["ids"].clamp_(min=1)[0, 0], inputs["labels"][2], plain.embed.weight.data[0] = 0, -100, torch.nan
    (found,) = parallel(copy.deepcopy(plain), inputs, batch="local")(**inputs)
    assert found[0].isnan()
    assert_same(found[1:], plain(**inputs)[0][1:])


def test_a_nan_stays_out_of_a_row_that_nothing_reads(ranks):
    ranks(1).run(compare_beside_nan)


def compare_generation(options):
    plain, ids = (
        llama(num_hidden_layers=4).double().eval(),
        torch.arange(3, 35).view(2, 16).repeat_interleave(3, 0) % 29 + dist.get_rank(),
    )
    mask = torch.ones_like(ids).index_fill(1, torch.arange(3), 0).index_fill(0, torch.arange(3), 1)
    model, found = parallel(copy.deepcopy(plain), {"input_ids": ids, "labels": ids}, batch="local", **options), []
    for each in (model, model, plain):
        torch.manual_seed(0)
        with Shapes() if found else contextlib.nullcontext() as shapes:
            settings = {"max_new_tokens": 2 + dist.get_rank(), "do_sample": True, "pad_token_id": 0}
            made = each.generate(ids, attention_mask=mask, return_dict_in_generate=True, output_logits=True, **settings)
        found.append((made.sequences, made.logits, made.cache.layers[0].keys, shapes and shapes.flops))
    assert_same(found[1][:3], found[2][:3], 1e-5)
    return found[1][3] / found[2][3]


@pytest.mark.parametrize("options", [FSDP, {"recipe": {"data": "dp"}}])
def test_generation_reads_a_prompt_once_and_samples_the_same(ranks, options):
    assert max(ranks(2).run(compare_generation, options)) < 0.5


def explained(end, step):
    return " ".join(parallel(Random([(step, "causal")] * 2, end), pairs(), batch="local").plan.explain().split())


def test_the_plan_says_what_keeps_padding_in(ranks):
    assert "as cumsum in layers.0 reads every token" in ranks(1).run(explained, "loss", "a running sum")[0]
    assert "repeated prefixes out of" in (text := ranks(1).run(explained, "logits", "nothing")[0])
    assert "the model returns a value for every token" in text


def test_the_search_prices_real_tokens_and_keeps_memory_for_full_rows():
    model, ids = Random([("nothing", "causal")] * 2, "loss"), torch.arange(4 * 32).view(4, 32) % WORDS
    masks = (torch.arange(32).expand(4, -1) < real for real in (32, 8))
    batches = [{"ids": ids, "keys": keys, "labels": ids.masked_fill(~keys, -100)} for keys in masks]
    full, padded = (sw.plan(model, kwargs=x, batch="local", cluster=compute_bound(1)) for x in batches)
    assert "assumes full rows" in str(full) and "which spares 65% of its work" in str(padded)  # not the head's
    assert 0.3 < padded.step_seconds / full.step_seconds < 0.4 and padded.peak_bytes == full.peak_bytes


class LogProbabilities(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.net = llama().double()
        self.net.model.layers[0].mlp.act_fn = nn.Sequential(nn.SiLU(), nn.Dropout(dropout))

    def forward(self, ids, keys, labels):
        logits = self.net(ids, attention_mask=keys.long(), use_cache=False).logits
        return [logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0] * keys[:, 1:]]


def compare_llama():
    plain = LogProbabilities(0.0)
    own, whole = step_flops(parallel(copy.deepcopy(plain), pairs(), batch="local"), plain, pairs(), 1e-6)
    (drawn,) = parallel(LogProbabilities(0.5), pairs(), batch="local")(**pairs())
    return own / whole, torch.allclose(drawn[0, :15], drawn[2, :15])


def test_a_library_model_shares_prefixes_unless_each_copy_draws_its_own_numbers(ranks):
    share, copies_agree = ranks(1).run(compare_llama)[0]
    assert share < 0.6 and not copies_agree
