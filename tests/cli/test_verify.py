import multiprocessing
from pathlib import Path

import pytest

from tests.cli.test_plan import refusal

FAULTY = """
import os
import torch
import shardwright as sw

def wrong_rule():
    @torch.library.custom_op("faulty::running_sum", mutates_args=())
    def running_sum(x: torch.Tensor) -> torch.Tensor:
        return x.cumsum(0)

    running_sum.register_fake(torch.empty_like)
    running_sum.register_autograd(lambda context, grad: grad.flip(0).cumsum(0).flip(0))
    sw.register_rule(torch.ops.faulty.running_sum, "b n -> b n")  # but rows depend on each other

    class Model(torch.nn.Linear):
        def forward(self, x):
            return running_sum(super().forward(x))

    return Model(8, 8), (torch.randn(4, 8),)

def dies():
    if os.environ["RANK"] == "1":
        os._exit(7)
    return wrong_rule()
"""


@pytest.mark.slow
def test_a_configuration_matches(shardwright):
    status, out, _ = shardwright("verify llama --mesh tp=2 --recipe tensor=tp --cluster pair.toml")
    assert status == 0 and out.count("match on Mesh(tp=2)") == 1 and "largest relative error" in out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("faulty:wrong_rule", "the output differs"),
        ("faulty:dies", "Rank 1 died with the exit code 7"),
        ("faulty:gone", "no function 'gone'"),
    ],
)
def test_a_fault_is_one_line_and_leaves_no_rank_behind(shardwright, model, words):
    Path("faulty.py").write_text(FAULTY)
    before = set(multiprocessing.active_children())
    assert words in refusal(shardwright(f"verify {model} --ranks 2 --recipe data=dp --cluster pair.toml"))
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize(("options", "words"), [("--ranks 1000", "at most 64"), ("--ranks 3 --mesh dp=2", "Drop one")])
def test_bad_arguments_start_no_ranks(shardwright, options, words):
    assert words in refusal(shardwright(f"verify nets:mlp {options}"))


def test_torchrun_is_refused(shardwright, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    assert "without torchrun" in refusal(shardwright("verify nets:mlp"))
