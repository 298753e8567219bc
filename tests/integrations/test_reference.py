"""`memory` bounds a trainer's model and its reference together."""

import dataclasses
import re

import pytest
import torch

import shardwright as sw
from shardwright.integrations.accelerator import is_parallelized
from tests.integrations.test_trainer import ROWS, plain_trainer, unmasked
from tests.integrations.tiny import llama, own_accelerate_state
from tests.support.compare import compute_bound


@own_accelerate_state()
def share(folder):
    def attached(trainer=None, **options):
        trainer = trainer or built()
        sw.attach(trainer, **{"cluster": compute_bound(2), "kwargs": unmasked(ROWS[:2])} | options)
        return trainer

    def built():
        trainer = plain_trainer(folder)
        trainer.ref_model = llama(1)
        return trainer

    def peak(trainer):
        return trainer.model.plan.peak_bytes + trainer.ref_model.plan.peak_bytes

    trainer = built()
    with pytest.raises(sw.ShardwrightError, match=r"The model needs [\d,]+ and the reference [\d,]+") as caught:
        attached(trainer, memory=1000)
    assert not is_parallelized(trainer.model) and not is_parallelized(trainer.ref_model)
    assert all(x.requires_grad for x in trainer.ref_model.parameters())
    total = int(re.search(r"Allow ([\d,]+)", str(caught.value))[1].replace(",", ""))
    assert peak(attached(trainer, memory=total)) <= total
    for model in (trainer.model, trainer.ref_model):
        assert model(**unmasked(ROWS[:2])).loss.isfinite()
    assert peak(attached(memory=total, plan=trainer.model.plan)) <= total

    device = dataclasses.replace(compute_bound(2).device, memory=int(total / 0.9))
    trainer = attached(cluster=dataclasses.replace(compute_bound(2), device=device))
    assert peak(trainer) <= 0.92 * device.memory
    trainer.ref_model(input_ids=torch.ones(16, 64, dtype=torch.long))  # with no limit of the user's, it still runs


def test_the_two_share_one_limit(ranks, tmp_path):
    ranks(2).run(share, tmp_path)
