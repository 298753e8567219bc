import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwright as sw
from tests.support.compare import assert_simulated_matches

CLASSES, WIDTH = 14, 8  # too few for the head to be fused with its loss


class Head(nn.Linear):
    def __init__(self, loss):
        super().__init__(WIDTH, CLASSES, bias=False, dtype=torch.bfloat16)
        self.loss = loss

    def forward(self, x, target):
        return self.loss(super().forward(x).float(), target)


def shifted(logits, target):
    return F.cross_entropy(logits[:, :-1].reshape(-1, CLASSES), target[:, 1:].reshape(-1))


@pytest.mark.parametrize(
    ("loss", "is_dropped"),
    [
        (shifted, True),
        (lambda logits, target: F.cross_entropy(logits.transpose(1, 2), target, reduction="none"), True),
        (lambda logits, target: shifted(logits, target) + logits.logsumexp(-1).mean(), False),
        (lambda logits, target: (shifted(logits, target), logits), False),
        (lambda logits, target: F.cross_entropy(logits.transpose(1, 2), target, label_smoothing=0.1), False),
    ],
)
def test_the_loss_reads_narrow_logits_unless_something_else_reads_the_wide_ones(loss, is_dropped):
    torch.manual_seed(0)
    inputs = torch.randn(3, 5, WIDTH, dtype=torch.bfloat16), torch.randint(CLASSES, (3, 5))
    # The tolerance is far below bf16's rounding, so the loss must still be computed in float32.
    solution = assert_simulated_matches(Head(loss), inputs, mesh=sw.Mesh(x=1), tolerance=1e-5)
    types = {value.dtype for node in solution.graph.nodes for value in node.results if CLASSES in value.shape}
    assert (types == {torch.bfloat16}) == is_dropped
