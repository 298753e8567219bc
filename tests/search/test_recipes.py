import dataclasses
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import shardwright as sw
from tests.search.networks import MLP, SMALL, Attention, Decoder, Stack, built, issued, planned, predicted, traffic
from tests.support.compare import assert_parallel_matches, assert_simulated_matches, compute_bound, tensors_in
from tests.support.models import CASES, VOCAB

H100 = sw.Cluster.preset("h100")
CLUSTERS = {"compute-bound": compute_bound(4), "h100": sw.Cluster(1, 4, H100.device, H100.link)}
TENSOR = {"mesh": sw.Mesh(tp=4), "recipe": {"tensor": "tp"}}
OUT, IN = ("tp", None), (None, "tp")  # of nn.Linear's [out, in]; GPT-2 stores the transpose
LLAMA = {
    **dict.fromkeys(["embed_tokens", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head"], OUT),
    **dict.fromkeys(["qkv_proj", "gate_up_proj"], OUT),
    **dict.fromkeys(["o_proj", "down_proj"], IN),
}
GPT2 = {"wte": OUT, "lm_head": OUT, "c_attn": IN, "c_fc": IN, "c_proj": OUT}
T5 = dict.fromkeys(["shared", "embed_tokens", "lm_head", "q", "k", "v", "wi"], OUT) | dict.fromkeys(
    ["o", "wo", "relative_attention_bias"], IN
)
LARGE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_hidden_layers": 1}
ONE_LAYER = {"gpt2": {"n_layer": 1}, "t5": {"num_layers": 1}}


def shapes_in(plan):
    values = (node.meta.get("val") for node in plan.program(0).graph.nodes)
    return [tuple(value.shape) for value in values if value is not None and value.is_floating_point()]


def assert_megatron(model, plan, layouts, vocabulary):
    matrices = [name for name, p in model.named_parameters(remove_duplicate=False) if p.ndim == 2 and "wpe" not in name]
    assert {name: plan.sharding(name) for name in matrices} == {name: layouts[name.split(".")[-2]] for name in matrices}
    assert not [shape for shape in shapes_in(plan) if vocabulary in shape], "whole logits exist"
    assert all(c.bytes < 1 << 20 for c in plan.collectives if c.module == ""), "the loss moves logits"


@pytest.mark.slow
@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.parametrize(("name", "layouts"), [("llama", LLAMA), ("qwen3", LLAMA), ("gpt2", GPT2), ("t5", T5)])
def test_tensor_gives_megatrons_layout(name, layouts, cluster):
    model = CASES[name].build(**ONE_LAYER.get(name, {"num_hidden_layers": 1}))
    plan = sw.plan(model, kwargs=CASES[name].batch(), cluster=CLUSTERS[cluster], **TENSOR)
    assert_megatron(model, plan, layouts, VOCAB)
    heads = [node.args[0].meta["val"].shape[1] for node in plan.program(3).graph.nodes if node.name == "attention"]
    assert heads == [model.config.num_attention_heads // 4]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kv_heads"), [("llama", 8), ("llama", 2), ("phi3", 32), ("phi3", 8)])
def test_tensor_at_a_real_size(name, kv_heads):
    with torch.device("meta"):
        model = CASES[name].build(**LARGE, num_key_value_heads=kv_heads, vocab_size=32000).bfloat16()
        batch = CASES[name].batch(rows=2, length=4096)
    plan = sw.plan(model, kwargs=batch, cluster=CLUSTERS["h100"], **TENSOR)
    assert_megatron(model, plan, LLAMA, 32000)
    if kv_heads == 32 or (name, kv_heads) == ("llama", 8):  # and so the sequence is split in the norms between
        sent = [c.bytes for c in plan.collectives if c.phase == "forward" and c.bytes > 1 << 20]  # no statistics
        assert sum(sent) == 6 * (2 * 4096 * 4096 * 2) * 3 // 4  # three scatters and three gathers, whole or in panels
        assert (2, 1024, 4096) in shapes_in(plan)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "phi3", "gpt2", "t5"])
def test_tensor_computes_what_one_device_does(name):
    model = CASES[name].build(**ONE_LAYER.get(name, {"num_hidden_layers": 1}))
    assert_simulated_matches(model, kwargs=CASES[name].batch(step=1), tolerance=1e-3, **TENSOR)


class Classifier(nn.Module):
    def __init__(self, classes, loss):
        super().__init__()
        self.embedding, self.head, self.loss = nn.Embedding(classes, 16), nn.Linear(16, classes, bias=False), loss

    def forward(self, ids):
        return self.loss(self.head(self.embedding(ids)).flatten(0, 1), ids.flatten())


LOSSES = {
    "smoothed": lambda x, ids: F.cross_entropy(x, ids, label_smoothing=0.1),
    "soft": lambda x, ids: F.cross_entropy(x, x.detach().sigmoid()),
    "in two steps": lambda x, ids: F.nll_loss(x.log_softmax(-1), ids),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_tensor_keeps_the_classes_split_in_every_form_of_cross_entropy(loss):
    ids = torch.randint(50, (16, 64))
    plan = sw.plan(Classifier(4096, LOSSES[loss]), (ids,), cluster=CLUSTERS["h100"], **TENSOR)
    assert not [shape for shape in shapes_in(plan) if 4096 in shape], "whole logits exist"
    assert_simulated_matches(Classifier(50, LOSSES[loss]).double(), (ids,), **TENSOR)


def test_tensor_takes_a_log_softmax_over_one_class():
    model = Classifier(50, lambda x, ids: (x + x[:, :1].log_softmax(-1)).square().mean())
    assert_simulated_matches(model.double(), (torch.randint(50, (4, 8)),), **TENSOR)


def test_tensor_pairs_columns_with_rows_where_costs_would_not():
    model = nn.Sequential(*(nn.Linear(a, b) for a, b in [(512, 8), (8, 8), (8, 16), (16, 4)]))
    plan = planned(model, {"input": torch.randn(2, 512)}, cluster=CLUSTERS["h100"], **TENSOR)
    assert [plan.sharding(f"{index}.weight") for index in range(4)] == [OUT, IN, OUT, IN]


def test_data_splits_the_batch_and_no_parameter():
    model, batch = built(Stack, depth=2)
    plan = planned(model, batch, sw.Mesh(dp=4), recipe={"data": "dp"})
    assert plan.sharding("x") == ("dp", None, None)
    assert set(plan.startup.values()) == {("dp",)}
    assert {c.kind for c in plan.collectives} == {"all_reduce"}


def test_data_beside_fsdp_is_hybrid_sharding():
    model, batch = built(Stack, depth=2)
    plan = planned(model, batch, sw.Mesh(replica=2, shard=2), recipe={"data": "replica", "fsdp": "shard"})
    assert set(plan.startup.values()) == {("replica",)}
    backward = [("all_gather", ("shard",)), ("reduce_scatter", ("shard",)), ("all_reduce", ("replica",))]
    assert set(traffic(plan, "backward")) == set(backward)
    shards = sum(p.numel() * p.element_size() for p in model.parameters()) // 2
    assert sum(c.bytes for c in plan.collectives if c.phase == "backward" and c.axes == ("replica",)) == shards


def train_with(mesh, recipe):
    model, batch = built(Decoder)
    model = assert_parallel_matches(model, kwargs=batch, mesh=mesh, recipe=recipe)
    return issued(model, batch), predicted(model.plan)


@pytest.mark.parametrize(
    "recipe",
    [
        {"data": ("a", "b")},
        {"fsdp": ("a", "b")},
        {"tensor": ("a", "b")},
        {"data": "a", "fsdp": "b"},
        {"fsdp": "a", "tensor": "b"},
    ],
    ids=str,
)
def test_a_real_step_is_right_and_issues_the_plans_collectives(ranks, recipe):
    (real, plan), *others = ranks(4).run(train_with, sw.Mesh(a=2, b=2), recipe)
    assert real == plan != []
    for real, _ in others:  # their bytes differ where a size doesn't divide, as the six positions don't
        assert [sent[:3] for sent in real] == [sent[:3] for sent in plan]


class LiveBytes(TorchDispatchMode):
    """The most bytes that were alive at once, of the tensors made while it is on."""

    def __init__(self, existing):
        super().__init__()
        self.seen, self.now, self.peak = weakref.WeakSet(x.untyped_storage() for x in existing), 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for storage in (x.untyped_storage() for x in tensors_in(result) if type(x) is torch.Tensor):
            if storage not in self.seen:
                self.seen.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, count):
        self.now += count
        self.peak = max(self.peak, self.now)


def layers_alive_beside_the_shards(depth):
    model, batch = built(Stack, SMALL._replace(hidden=256, width=1024, length=1), depth=depth)
    layer = sum(p.numel() * p.element_size() for p in model.layers[0].parameters())
    cluster = sw.Cluster(1, 4, dataclasses.replace(H100.device, memory=400 * layer), H100.link)  # as Llama 3 8B's has
    model = sw.parallelize(model, kwargs=batch, cluster=cluster, recipe={"fsdp": "dp"})
    with LiveBytes(p.to_local() for p in model.parameters()) as live:
        loss = model(**batch)
        in_forward = live.peak
        loss.backward()
    gradients = sum(p.grad.to_local().nbytes for p in model.parameters())
    assert gradients == depth * layer // 4
    return in_forward / layer, (live.peak - gradients) / layer


def test_fsdp_holds_its_shard_and_about_two_layers(ranks):
    for forward, step in ranks(4).run(layers_alive_beside_the_shards, 12):
        assert 0.5 <= forward <= 2.5
        assert 0 < step <= 2.5


@pytest.mark.parametrize(
    ("kind", "sizes", "recipe", "message"),
    [
        (MLP, SMALL._replace(rows=1), {"data": "a"}, "'data' finds nothing to split on 'a'"),
        (Attention, SMALL._replace(rows=1), {"tensor": "b", "fsdp": "a"}, "more than one row"),
        (MLP, SMALL, {"ulysses": "a"}, "needs attention"),
        (MLP, SMALL, {"ring": "a", "fsdp": "a"}, "needs attention"),
        (MLP, SMALL, {"tensr": "a"}, "Did you mean 'tensor'"),
        (MLP, SMALL, {"tensor": "c"}, "names the axis 'c'"),
        (MLP, SMALL, {"tensor": "a", "data": "a"}, "names the axis 'a' twice"),
        (MLP, SMALL, {"tensor": None}, "Give it an axis"),
        (MLP, SMALL, {"2.5d": "a"}, "a row axis, a column axis"),
        (MLP, SMALL, "fsdp", "Map styles to axes"),
    ],
)
def test_a_recipe_that_the_model_cannot_use_is_refused(kind, sizes, recipe, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        planned(*built(kind, sizes), sw.Mesh(a=2, b=2), recipe=recipe)


@pytest.mark.parametrize("recipe", [{"tensor": "a"}, {"ulysses": "a"}, {"ring": "a"}, {"2.5d": ("a", "b")}], ids=str)
def test_a_model_without_products_can_only_split_its_batch(recipe):
    model, batch, mesh = nn.LayerNorm(8), {"input": torch.randn(4, 6, 8)}, sw.Mesh(a=2, b=2)
    assert planned(model, batch, mesh, recipe={"data": ("a", "b")}).sharding("input") == (("a", "b"), None, None)
    with pytest.raises(sw.ShardwrightError, match="finds nothing to split"):
        planned(model, batch, mesh, recipe=recipe)
