"""Whole steps on an emulated GPU, TRL's trainers' on their CUDA branch among them, counted beside FSDP2's."""

import copy
import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import shardwright as sw
from tests.integrations import tiny
from tests.runtime import test_travel
from tests.runtime.small import FSDP, parallel
from tests.runtime.test_foreign_kernels import HOLES, POSITIONS
from tests.support import emulated_gpu
from tests.support.emulated_gpu.counting import Counts

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not emulated_gpu.IS_POSSIBLE, reason=emulated_gpu.NEEDS)]
LAYERS, VOCABULARY = 2, 101


def steps(*jobs):
    """For each job, FSDP2's counts and ours."""
    command = [sys.executable, "-m", emulated_gpu.__name__, *jobs, f"--layers={LAYERS}", "--json"]
    output = subprocess.run(
        command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    rows = [json.loads(line) for line in output.splitlines()]
    return zip(rows[::2], rows[1::2], strict=True)


@pytest.mark.parametrize("trainer", ["sft", "dpo"])
def test_every_block_is_captured_and_the_host_does_less_than_under_fsdp2(trainer):
    for theirs, ours in steps(*(trainer + lora + padded for lora in ("", "-lora") for padded in ("", "-padded"))):
        assert theirs["plain_blocks"] == theirs["blocks"] >= LAYERS and ours["plain_blocks"] == 0
        assert ours["by_operator"]["masked_scatter"], "TRL did not take its CUDA branch"
        assert math.isfinite(ours["loss"]) and not ours["full_logits"] and ours["meetings"] <= 8
        assert all(0 < ours[count] <= theirs[count] for count in ("bytes", "collectives", "kernels")), (ours, theirs)
        assert ours["operators"] <= 0.8 * theirs["operators"], (ours, theirs)


def steady_counts(model, batch):
    for _ in range(2):
        model(**batch).loss.backward()
        model.zero_grad()
    with Counts(type(model.model.layers[0]).forward, VOCABULARY) as counts:
        model(**batch).loss.backward()
    assert not counts.traced
    return counts


@mock.patch.object(torch, "histc", test_travel.of_floats)
def beside_fsdp2(kind, settings, recipe):
    """One rank has a long document, and the other a short one."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, **sizes, **settings, vocab_size=VOCABULARY, num_hidden_layers=LAYERS
    )
    plain = transformers.AutoModelForCausalLM.from_config(config).to("cuda", torch.bfloat16)
    batch = {name: x.cuda() for name, x in test_travel.document(0).items()} | {"use_cache": False}
    cluster = sw.Cluster.preset("h100")  # with arithmetic so slow that any difference is worth evening out
    cluster = replace(cluster, devices_per_host=2, device=replace(cluster.device, flops=1e6, float32_flops=1e6))
    model = sw.parallelize(copy.deepcopy(plain), kwargs=batch, batch="local", cluster=cluster, recipe=recipe)
    ours = steady_counts(model, batch)
    for module in (*plain.model.layers, plain):
        fully_shard(module, mesh=DeviceMesh.from_group(dist.group.WORLD, "cuda"))
    theirs = steady_counts(plain, batch)
    assert theirs.made_logits and len(theirs.plain_blocks) == LAYERS and not (ours.made_logits or ours.plain_blocks)
    trips = ours.collectives["alltoall_base_"]
    assert ours.collectives.total() - trips <= theirs.collectives.total() and ours.bytes <= 1.1 * theirs.bytes
    return trips, ours.waits, ours.operators.total() / theirs.operators.total()


@pytest.mark.parametrize(
    ("kind", "settings", "recipe", "expected"),
    [
        ("llama", {}, {"fsdp": "dp"}, (13, 1, 1.4)),
        ("mixtral", {"num_local_experts": 4}, {"expert": "ep"}, (13 + 4 * LAYERS, 2 + LAYERS, 1.75)),
    ],
    ids=["dense", "experts"],
)
def test_what_tokens_that_travel_cost_the_host(gpus, kind, settings, recipe, expected):
    for found in gpus.run(beside_fsdp2, kind, settings, recipe):
        assert all(0 < count <= most for count, most in zip(found, expected, strict=True)), found


def flash_kernels(mask):
    """The library's own is never asked for, and isn't installed."""
    model = tiny.llama(hidden_size=32, num_hidden_layers=LAYERS).to("cuda", torch.bfloat16)
    model.config._attn_implementation, ids = "flash_attention_2", torch.arange(12, device="cuda").view(-1, 6)
    batch = {"attention_mask": HOLES[1:3].cuda()} if mask == "padded" else {"position_ids": POSITIONS.cuda()}
    batch |= dict.fromkeys(["input_ids", "labels"], ids if mask == "padded" else ids[:1]) | {"use_cache": False}
    counts = steady_counts(parallel(model, batch, **FSDP, batch="local"), batch)
    return {name for name in counts.operators if "attention" in name}


@pytest.mark.parametrize("mask", ["padded", "packed"])
def test_a_model_that_asks_for_flash_attention_gets_pytorchs_with_no_mask_in_memory(gpus, mask):
    assert gpus.run(flash_kernels, mask) == [{"_flash_attention_forward", "_flash_attention_backward"}] * 2
