"""The video example and the benchmarks of sequence and grid parallelism, at sizes that take seconds."""

import contextlib
import io
import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks import grid, long_memory, overlap
from benchmarks.live import LiveTensors

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "video_dit.py")


def run_example(*arguments):
    environment = {"RANK": str(dist.get_rank()), "WORLD_SIZE": str(dist.get_world_size())}
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch.object(sys, "argv", [EXAMPLE, *arguments]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(EXAMPLE, run_name="__main__")
    return [float(figure) for figure in re.findall(r"^(?:training|denoising) step.* (\S+)$", printed.getvalue(), re.M)]


def test_the_video_example_reports_what_one_rank_does(ranks):
    arguments = "--steps", "2", "--denoising-steps", "2", "--layers", "1"
    alone, split = (ranks(size).run(run_example, *arguments)[0] for size in (1, 2))
    assert len(alone) == 4
    assert split == pytest.approx(alone, abs=2e-4)


def test_the_overlap_benchmark_runs_each_mode(ranks):
    fastest = ranks(2).run(overlap.measure, (1, 8, 128), 1e10, 1e8, 1)[0]
    assert list(fastest) == ["overlap", "no overlap", "no communication"]
    assert all(seconds < float("inf") for seconds in fastest.values())


def test_live_tensors_are_counted_once_and_until_they_are_freed():
    given = torch.ones(1000)
    with LiveTensors() as live:
        views = [given.view(10, 100), given.add_(1)]
        for _ in range(3):
            views[:] = (given + 1).split(10)
            views.clear()
    assert live.peak == 4000


def test_a_grid_sends_and_holds_what_its_plan_says(ranks):
    measured = [found for (found,) in ranks(4).run(grid.measure, [(2, 2)])]
    sent, peak, plan_sent, plan_peak = map(max, zip(*measured, strict=True))
    assert sent == plan_sent
    assert plan_peak == pytest.approx(peak, rel=grid.MEMORY_TOLERANCE)


def test_live_memory_grows_no_faster_than_the_length(ranks):
    for found in ranks(2).run(long_memory.measure, ["ring"], [1024, 4096], 1):
        assert found["ring", 4096][0] <= 4 * found["ring", 1024][0]
