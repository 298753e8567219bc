"""Any submodule can be called on the sharded weights, and what can't be captured runs as it is."""

import copy
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from shardwright.runtime import programs
from tests.runtime.small import FSDP, TENSOR, assert_same, gradients, parallel
from tests.support.compare import tensors_in, whole
from tests.support.models import CASES


def assert_alike(plain, model, action, tolerance=1e-9, seed=0):
    """What the action returns, and the gradients of that."""
    results = []
    for each in (plain, model):
        for seeding in (torch.manual_seed, random.seed, np.random.seed):
            seeding(seed + dist.get_rank() * (each is model))  # the first rank's draws win
        each.zero_grad()
        results.append([whole(x) for x in tensors_in(action(each))])
        sum(x.sin().sum() for x in results[-1]).backward()
    assert_same(results[1], results[0], tolerance)
    found = {k: g if g is None else g.reshape(plain.get_parameter(k).shape) for k, g in gradients(model).items()}
    assert_same(found, gradients(plain), tolerance)
    assert_same(sw.full_state_dict(model), plain.state_dict(), tolerance)


def parts_of_a_language_model(options):
    plain, batch = CASES["llama"].build().double(), CASES["llama"].batch(1, 4, 8)
    model, ids = parallel(copy.deepcopy(plain), batch, **options), batch["input_ids"]
    for action in (
        lambda m: m.lm_head(m.model(ids).last_hidden_state[:, -3:]),
        lambda m: m(inputs_embeds=2 * m.get_input_embeddings()(ids), labels=ids).loss,
        lambda m: m(**batch).loss + m(**batch).loss,
        lambda m: [layer.keys for layer in m(ids, use_cache=True).past_key_values.layers],
    ):
        assert_alike(plain, model, action, 1e-4)
    assert "plain Python" not in model.plan.explain()
    settings = {"max_new_tokens": 3, "do_sample": False, "use_cache": True}
    assert torch.equal(model.generate(ids[:2, :2], **settings), plain.generate(ids[:2, :2], **settings))


@pytest.mark.parametrize("options", [FSDP, TENSOR])
def test_the_parts_of_a_language_model_can_be_called(ranks, options):
    ranks(2).run(parts_of_a_language_model, options)


class Odd(nn.Linear):
    def __init__(self, body):
        super().__init__(4, 4, dtype=torch.float64)
        self.body = body

    def forward(self, x):
        return self.body(self, x)


class Stack(nn.Module):
    def __init__(self, body, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        usual = [nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(dropout)).double() for _ in range(3)]
        self.layers = nn.Sequential(*usual[:2], Odd(body), usual[2])
        self.table = nn.Parameter(torch.randn(9, 4).double())

    def forward(self, x):
        return self.layers(x + self.table[: len(x)])

    def encode(self, x):
        return self.layers[0](x * self.table[2:][: len(x)]) @ self.table.T


class Kernel(torch.autograd.Function):
    """As a library's own would, it works on the tensors' memory."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return torch.from_numpy(x.detach().numpy() @ weight.detach().numpy())

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad


def until_small(m, x):
    while x.abs().max() > 0.3:
        x = 0.5 * F.linear(x, m.weight)
    return x + m.bias


def clipping(m, x):
    m.weight.data.mul_(0.9)
    return F.linear(x, m.weight)


ODD = {
    "depends on a tensor's values": until_small,
    "reads a tensor's memory": lambda m, x: Kernel.apply(x, m.weight),
    "changes the parameter": clipping,
    "at random": lambda m, x: x if torch.rand([]) < 0.5 else x @ m.weight,
    "generator": lambda m, x: x @ m.weight * random.random() + np.random.randint(9),
    "hooks into backward": lambda m, x: [y := x @ m.weight, y.register_hook(lambda grad: 2 * grad)][0],
}


def rows(count=6):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(count)).double()


def odd_layer(reason):
    plain = Stack(ODD[reason])
    model = parallel(copy.deepcopy(plain), {"x": rows()}, **FSDP)
    text = " ".join(model.plan.explain().split())
    assert reason in text and "layers.2" in text
    with mock.patch.object(programs, "Program", wraps=programs.Program) as lowering:
        for seed in range(3):
            assert_alike(plain, model, lambda m: m(rows()), seed=seed)
    assert 1 <= lowering.call_count <= 2, "the three usual layers share a program"
    assert all(p.to_local().numel() < p.numel() for p in model.parameters())


@pytest.mark.parametrize("reason", ODD)
def test_an_odd_layer_runs_as_it_is_and_the_plan_says_why(ranks, reason):
    ranks(2).run(odd_layer, reason)


def methods_and_checkpoints():
    plain = Stack(lambda m, x: x, dropout=0.5).eval()
    model = parallel(copy.deepcopy(plain), {"x": rows()}, **FSDP)
    assert_alike(plain, model, lambda m: m.encode(rows(5)))
    assert_alike(plain, model, lambda m: checkpoint(m.layers[1], rows(7), use_reentrant=False))
    layer, found = model.train().layers[0], []
    for run in (layer, lambda x: checkpoint(layer, x, use_reentrant=True)):
        torch.manual_seed(0)
        run(x := rows().requires_grad_()).sum().backward()
        found.append(x.grad)
    assert_same(*found)


def test_a_method_may_use_weights_itself_and_a_checkpointed_part_draws_the_same_again(ranks):
    ranks(2).run(methods_and_checkpoints)


def speech():
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    convolutions = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (6, 3), "num_conv_pos_embeddings": 4}
    dropouts = dict.fromkeys((f"{x}_dropout" for x in ("hidden", "activation", "attention", "final")), 0.0)
    config = transformers.Wav2Vec2Config(
        **sizes,
        **convolutions,
        **dropouts,
        vocab_size=9,
        num_conv_pos_embedding_groups=2,
        mask_time_length=2,
        layerdrop=0.3,
    )

    def batch(samples):
        generator = torch.Generator().manual_seed(samples)
        labels = torch.randint(1, 9, (2, 5), generator=generator)
        labels[0, 3:] = -100
        mask = torch.arange(samples) < torch.tensor([[samples - 30], [samples]])
        sound = torch.randn(2, samples, generator=generator)
        return {"input_values": sound, "attention_mask": mask.long(), "labels": labels}

    return transformers.Wav2Vec2ForCTC(config), [batch(200), batch(260)]


def pictures():
    import transformers

    text = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "pad_token_id": 0}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": 2}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text,
        vision_config=vision | {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [0]},
        image_token_id=49,
        vision_start_token_id=48,
    )

    def batch(height, width):
        generator, count = torch.Generator().manual_seed(width), height * width // 4
        ids = torch.randint(3, 48, (2, 12), generator=generator)
        ids[:, 0], ids[:, 1 : 1 + count] = 48, 49
        images = {"pixel_values": torch.randn(8 * count, 24, generator=generator)}
        images |= {"image_grid_thw": torch.tensor([[1, height, width]] * 2), "mm_token_type_ids": (ids == 49).int()}
        return {"input_ids": ids, "labels": ids.masked_fill(ids >= 48, -100), **images}

    return transformers.Qwen2_5_VLForConditionalGeneration(config), [batch(4, 4), batch(2, 6)]


def real_model(build):
    torch.manual_seed(0)
    plain, batches = build()
    model = parallel(copy.deepcopy(plain.train()), batches[0], **FSDP)
    for seed, batch in enumerate(batches):
        assert_alike(plain, model, lambda m, batch=batch: m(**batch).loss, 1e-3, seed)


@pytest.mark.parametrize("build", [speech, pictures])
def test_models_that_read_their_inputs_values_train_as_the_plain_ones_do(ranks, build):
    ranks(2).run(real_model, build)
