"""A transformer block written by hand, which captures in a fraction of a library model's time, and views of a plan."""

import torch
import torch.nn.functional as F
from torch import nn

from shardwright.lowering.program import Program
from shardwright.prediction.profile import PHASES, whole_step
from shardwright.rules.attention import attention
from tests.support.compare import assert_simulated_matches

aten = torch.ops.aten


class HandNorm(nn.Module):
    """RMSNorm as the model libraries write it."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Block(nn.Module):
    """Self-attention; with `context`, cross-attention; with `text`, attention over it and `x` together."""

    def __init__(self, heads=4, kv_heads=None, width=4, norm=nn.RMSNorm, qk_norm="head", causal=False, window=None):
        super().__init__()
        hidden, narrow = heads * width, (kv_heads or heads) * width
        self.width, self.qk_norm, self.causal, self.window = width, qk_norm, causal, window
        self.norm = norm(hidden)
        self.q, self.k, self.v, self.out = (nn.Linear(hidden, n) for n in (hidden, narrow, narrow, hidden))
        self.q_norm, self.k_norm = (norm(width if qk_norm == "head" else n) for n in (hidden, narrow))

    def forward(self, x, context=None, text=None, padding=None, documents=None, bias=None):
        h = self.norm(x if text is None else torch.cat([text, x], 1))
        source = h if context is None else context
        q, k = self._heads(self.q(h), self.q_norm), self._heads(self.k(source), self.k_norm)
        v = self._heads(self.v(source), nn.Identity())
        mask = self._mask(h.shape[1], padding, documents) if bias is None else bias
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal and mask is None, enable_gqa=True)
        return x + self.out(y.transpose(1, 2).flatten(2))[:, -x.shape[1] :]

    def _heads(self, x, norm):
        x = norm(x) if self.qk_norm == "across" else x
        x = x.unflatten(-1, (-1, self.width))
        return (norm(x) if self.qk_norm == "head" else x).transpose(1, 2)

    def _mask(self, length, padding, documents):
        positions = torch.arange(length)
        rows, cols = positions.view(1, 1, -1, 1), positions.view(1, 1, 1, -1)
        terms = [cols > rows - self.window] if self.window else []
        terms += [] if padding is None else [padding[:, None, None, :]]
        terms += [] if documents is None else [documents[:, None, :, None] == documents[:, None, None, :]]
        mask = None
        for term in terms + [cols <= rows] * (self.causal and bool(terms)):
            mask = term if mask is None else mask & term
        return mask


def randomised(model):
    """In float64, with no weight of one and no bias of zero."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.double().parameters():
        parameter.data = 0.4 * torch.randn(parameter.shape, generator=generator, dtype=torch.float64)
    return model


def activations(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float64).requires_grad_()


def matches(model, x, kwargs=None, **options):
    return assert_simulated_matches(randomised(model), (x,), kwargs, **options)


def attentions(solution):
    """For each attention: its implementation, and the factor that each axis splits."""
    chosen = [strategy for node, strategy in solution.strategies.items() if node.op is attention]
    return [(s.rule.name, *(getattr(choice, "name", None) for choice in s.choices)) for s in chosen]


def products(solution):
    """The implementation of each module's product with a weight."""
    kinds = aten.linear.default, aten.matmul.default
    return {node.module: strategy.rule.name for node, strategy in solution.strategies.items() if node.op in kinds}


def collectives(solution, rank=0):
    profile, _ = whole_step(Program(solution, rank))
    return [collective for phase in PHASES for collective in profile.cost(phase).collectives]


def local_shapes(solution, rank=0):
    program = Program(solution, rank)
    nodes = [*program.forward(program.usual).nodes, *program.backward(program.usual).routine.nodes]
    return {result.shape for node in nodes for result in node.results}
