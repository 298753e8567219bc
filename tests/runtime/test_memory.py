"""Plans leave room on the device, and running out of it is explained."""

import re

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.cost.specs import Device, Link
from shardwright.runtime.memory import explaining_memory


def plan_for(device_bytes, **options):
    with torch.device("meta"):
        model, x = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024)), torch.empty(8, 1024)
    return sw.plan(model, (x,), cluster=sw.Cluster(1, 2, Device(1e12, device_bytes, 1e12), Link(1e6, 1e-3)), **options)


def test_a_plan_leaves_eight_percent_unless_it_is_given_a_limit():
    device = int(plan_for(1 << 40).peak_bytes * 1.05)
    careful, told = plan_for(device), plan_for(device, memory=device)
    assert careful.peak_bytes <= 0.92 * device < told.peak_bytes
    assert "  reserve " in str(careful) and "reserve" not in str(told)


def test_running_out_names_the_forecast_the_use_and_a_limit_that_gives_a_smaller_plan(monkeypatch):
    plan = plan_for(1 << 30)
    figures = {"memory_allocated": 500 << 20, "max_memory_allocated": 600 << 20, "memory_reserved": 700 << 20}
    for name, figure in (figures | {"mem_get_info": (24 << 20, 1 << 30)}).items():
        monkeypatch.setattr(torch.cuda, name, lambda device, figure=figure: figure)
    explaining = [explaining_memory(plan._summary, torch.device("cuda", 0)) for _ in range(2)]
    with pytest.raises(torch.OutOfMemoryError) as caught, explaining[0], explaining[1]:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    message, size = str(caught.value), sw.formatting.size
    assert isinstance(caught.value, sw.ShardwrightError) and message.count("forecast") == 1
    assert all(text in message for text in (size(plan.peak_bytes), size(600 << 20), size(300 << 20), "CUDA out of"))
    assert plan_for(1 << 30, memory=re.findall("memory='(.*?)'", message)[0]).peak_bytes < plan.peak_bytes
