"""Whole steps of TRL's trainers on their CUDA branch, on an emulated GPU, counted beside FSDP2's."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import emulated_gpu

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not emulated_gpu.IS_POSSIBLE, reason=emulated_gpu.NEEDS)]
LAYERS = 2


def steps(*jobs):
    """For each job, FSDP2's counts and ours."""
    command = [sys.executable, "-m", emulated_gpu.__name__, *jobs, f"--layers={LAYERS}", "--json"]
    output = subprocess.run(
        command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    rows = [json.loads(line) for line in output.splitlines()]
    return zip(rows[::2], rows[1::2], strict=True)


def test_sft_runs_every_block_captured():
    for theirs, ours in steps("sft", "sft-lora-padded"):
        check(theirs, ours)
        assert ours["plain_blocks"] == 0


def test_dpo_trains():
    for theirs, ours in steps("dpo-padded", "dpo-lora"):
        check(theirs, ours)
        assert ours["plain_blocks"] <= LAYERS  # the reference's


def check(theirs, ours):
    assert theirs["plain_blocks"] == theirs["blocks"] >= LAYERS
    assert theirs["by_operator"]["masked_scatter"], "TRL did not take its CUDA branch"
    assert math.isfinite(ours["loss"]) and not ours["full_logits"]
    assert 0 < ours["bytes"] <= 2.5 * theirs["bytes"]
    assert ours["collectives"] <= 2.5 * theirs["collectives"]
    assert ours["operators"] <= 1.6 * theirs["operators"]
