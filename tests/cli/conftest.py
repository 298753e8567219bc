import json
import sys

import pytest

from shardwright.cli.main import main

LLAMA = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 101,
    "max_position_embeddings": 16,
}
NETS = """
import torch
from torch import nn

def mlp(batch=8, seq=3):
    print("building")
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)), (torch.randn(batch, seq, 8),)

def by_keyword():
    return nn.Linear(8, 8), {"input": torch.randn(4, 8)}

def with_both():
    return nn.Bilinear(8, 8, 8), (torch.randn(4, 8),), {"input2": torch.randn(4, 8)}

def no_inputs():
    return nn.Linear(8, 8)

def broken():
    raise ValueError("first\\nsecond\\nthird")
"""
CLUSTER = """
hosts = 1
devices_per_host = 2
device = { flops = 1e8, memory = "1 GiB", memory_bandwidth = 1e11 }
link = { bandwidth = 1e11, latency = 1e-8 }
"""


@pytest.fixture
def shardwright(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with llama/config.json, nets.py and pair.toml: its status, stdout and stderr."""
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama/config.json").write_text(json.dumps(LLAMA, indent=1), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "nets.py").write_text(NETS)
    (tmp_path / "pair.toml").write_text(CLUSTER)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        status = main(line.split())
        return status, *capsys.readouterr()

    yield run
    sys.modules.pop("nets", None)
