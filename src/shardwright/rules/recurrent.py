"""Recurrent layers, which split only by batch, and their cells, which are ordinary products."""

import math
from typing import Any

import torch
from torch import Tensor

from shardwright.graph.ir import Node, Value
from shardwright.rules.registry import rewrite, rule
from shardwright.rules.rule import Dims, Rule, labelled
from shardwright.rules.strategy import Share

aten = torch.ops.aten
linear = torch.nn.functional.linear


@rule(aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
def recurrent(node: Node) -> Rule:
    def batched(value: Value, dim: int | None) -> Dims:
        return labelled(value, ["batch" if index == dim else None for index in range(value.ndim)])

    def local(share: Share, *args: Any) -> list[Tensor]:
        """Torch 2.11's stand-ins for an LSTM's final states have another dimension, of one, before the batch."""
        return list(map(torch.reshape, node.op(*args), share.result_shapes))

    x, weights, (y, *final), batch = node["input"], node["params"], node.results, 0 if node["batch_first"] else 1
    initial = node.operands[1 : -len(weights)]
    return Rule(
        [batched(x, batch), *(batched(state, 1) for state in initial), *(batched(w, None) for w in weights)],
        [batched(y, batch), *(batched(state, state.ndim - 2) for state in final)],
        flops=2 * math.prod(x.shape[:2]) * sum(math.prod(weight.shape) for weight in weights),
    ).implemented(local, "opaque")


@rewrite(aten.lstm_cell)
def lstm_cell(x: Tensor, state: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    h, c = state
    admit, keep, new, emit = (linear(x, w_ih, b_ih) + linear(h, w_hh, b_hh)).chunk(4, -1)
    c = keep.sigmoid() * c + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * c.tanh(), c


@rewrite(aten.gru_cell)
def gru_cell(x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Tensor:
    x_reset, x_keep, x_new = linear(x, w_ih, b_ih).chunk(3, -1)
    h_reset, h_keep, h_new = linear(h, w_hh, b_hh).chunk(3, -1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_keep + h_keep).sigmoid() * (h - new)
