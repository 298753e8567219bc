"""Each pass changes the graph of some model, and with it or without it the numbers are the plain model's."""

import random

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright import passes
from shardwright.graph.ir import op_name
from tests.capture.architectures import LLAMA, build, language_model
from tests.runtime.test_tokens import Random, forest
from tests.support.compare import assert_simulated_matches
from tests.support.routed import Mixture


def convolution():
    return nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last), {"input": torch.randn(2, 4, 5, 5)}


class Masks(nn.Linear):
    def forward(self, x):
        second, first = x.cos(), x.sin()
        return super().forward(first) * second


class Head(nn.Linear):
    def forward(self, x, labels):
        return nn.functional.cross_entropy(super().forward(x), labels)


class Widened(nn.Linear):
    def forward(self, x, labels):
        return nn.functional.cross_entropy(super().forward(x).bfloat16().float(), labels)


class Narrowed(nn.Linear):
    def double(self):
        return self

    def forward(self, x):
        return nn.functional.linear(x.bfloat16(), self.weight.bfloat16())


MODELS = {
    "follow_channels_last": convolution,
    "recover_attention": language_model("LlamaForCausalLM", **LLAMA),
    "recover_experts": lambda: (Mixture(), {"x": torch.randn(6, 3, 8), "lean": torch.zeros(5)}),
    "recover_norms": language_model("LlamaForCausalLM", **LLAMA),
    "recover_rotations": language_model("LlamaForCausalLM", **LLAMA),
    "share_tables": language_model("LlamaForCausalLM", **LLAMA),
    "narrow_weights": lambda: (Narrowed(4, 4, bias=False), {"x": torch.randn(6, 4)}),
    "skip_unread_rows": lambda: (Random([("nothing", "causal")], "function"), forest(random.Random(0), 4, 12)),
    "separate_projections": language_model("Phi3ForCausalLM", **LLAMA),
    "drop_widened_logits": lambda: (Widened(4, 4), {"x": torch.randn(6, 4), "labels": torch.arange(6) % 4}),
    "order_by_use": lambda: (Masks(4, 4), {"x": torch.randn(2, 4)}),
    "fuse_heads": lambda: (Head(4, 16), {"x": torch.randn(6, 4), "labels": torch.arange(6)}),
}


def operators(name):
    model, batch = build(MODELS[name])
    tolerance = 2e-2 if isinstance(model, Widened | Narrowed) else 2e-5  # the libraries compute their norms in float32
    graph = assert_simulated_matches(model, kwargs=batch, tolerance=tolerance, mesh=sw.Mesh(x=2)).graph
    return [(op_name(node.op), len(node.operands)) for node in graph.nodes]


@pytest.mark.slow
@pytest.mark.parametrize("left_out", [*passes.AFTER_CAPTURE, *passes.BEFORE_SEARCH], ids=lambda each: each.__name__)
def test_a_pass_can_be_left_out(left_out):
    with_it = operators(left_out.__name__)
    some = passes.AFTER_CAPTURE if left_out in passes.AFTER_CAPTURE else passes.BEFORE_SEARCH
    place = some.index(left_out)
    del some[place]
    try:
        assert operators(left_out.__name__) != with_it
    finally:
        some.insert(place, left_out)
