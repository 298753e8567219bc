"""`make gpu`, rehearsed on emulated GPUs, or else on CPU ranks."""

import pytest
import torch

from benchmarks.gpu import report
from benchmarks.gpu.common import Row
from benchmarks.launch import RankFailed
from tests.support import emulated_gpu


def take_trls_cuda_branch():
    from tests.support.emulated_gpu.trainers import use_triton

    use_triton()


@pytest.mark.slow
def test_a_rehearsal_fills_every_table(request, tmp_path, monkeypatch):
    if emulated_gpu.IS_POSSIBLE:
        (pool := request.getfixturevalue("gpus")).run(take_trls_cuda_branch)
    else:
        pool = request.getfixturevalue("ranks")(2)
    monkeypatch.setattr(report, "launch", lambda function, size, *args, **_: pool.run(function, *args))
    status = report.main(["--rehearse", "--report", str(tmp_path / "report.md")])
    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert status == 0, text
    assert "local | fsdp | autocast |" in text and "| DPO | Shardwright |" in text
    assert "| replayed ms |" in text or not emulated_gpu.IS_POSSIBLE
    assert "| optimizer state, gradients, parameters, activations, in tiles |" in text
    for expected in ("| ring | bf16 |", "| pipeline | float32 |", "| DDP |", "| FSDP2 |", "forecast GiB", "| window |"):
        assert expected in text


@pytest.mark.parametrize("form", ["quick", "full"])
@pytest.mark.parametrize(("devices", "sizes"), [(1, [1, 2, 1, 1, 1, 1, 1]), (8, [1, 8, 8, 8, 8, 8, 8])])
def test_failures_and_misses_are_reported_and_stop_nothing(tmp_path, form, devices, sizes):
    started = []

    def run(function, size, *args):
        started.append(size)
        if len(started) == 1:
            raise RankFailed("Rank 0 exited with 1")
        return [[Row({"ms": "1"}, "speed" * (len(started) == 3))]]

    assert not report.write_report(tmp_path / "report.md", "a GPU", report.parts(devices, form), run)
    text = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert started == sizes and "Rank 0 exited with 1" in text
    assert "Parity on one rank (failed); A step on" in text and text.endswith("(speed).\n")


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert "no GPU" in report.main(["--quick"])
