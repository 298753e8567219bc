"""A node's trace is kept for the process, so it must not depend on what the script had switched on at the time."""

import pytest
import torch

import shardwright as sw
from shardwright.lowering import local
from tests.runtime.small import FSDP, batch, net


def traced_steps(monkeypatch):
    monkeypatch.setattr(local, "_traces", traces := {})
    assert sw.plan(net(), kwargs=batch(), mesh=sw.Mesh(dp=2), **FSDP).peak_bytes
    return [code and [step.op for step in (*code.forward, *code.backward)] for code in traces.values()]


@pytest.mark.parametrize("setting", [lambda: torch.autograd.set_detect_anomaly(True), torch.autograd.graph.save_on_cpu])
def test_the_scripts_settings_do_not_reach_a_trace(monkeypatch, setting):
    with setting():
        under_it = traced_steps(monkeypatch)
    assert any(under_it)
    assert under_it == traced_steps(monkeypatch)
