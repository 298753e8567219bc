"""The example, on a tiny saved model."""

import contextlib
import io
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import shardwright as sw
from benchmarks.launch import two_hosts
from tests.support.compare import compute_bound
from tests.support.models import CASES

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"
ON_SLOW_DEVICES = Path(__file__).with_name("on_slow_devices.py")
WORDS = "the quick brown fox jumps over a lazy dog"
PRINTED = 1.5e-4  # losses have four decimals, and may round either way


@pytest.fixture
def folder(tmp_path):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i + 3 for i, w in enumerate(WORDS.split())}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "model")
    CASES["llama"].build(num_hidden_layers=1).save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text(f"{WORDS} " * 5)
    return tmp_path


def command(folder, *options):
    argv = [EXAMPLE, "--model", folder / "model", "--text", folder / "text", "--length", 8, "--steps", 3, *options]
    return list(map(str, argv))


def losses_in(printed):
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+)/.* loss (\S+)", printed)}


def finetune(folder, *options):
    """The loss that is printed for each step."""
    with (
        mock.patch.object(sys, "argv", command(folder, *options)),
        mock.patch.object(sw.Cluster, "measure", return_value=compute_bound(torch.distributed.get_world_size())),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(EXAMPLE))
    return losses_in(printed.getvalue())


def loss_of(folder):
    import transformers

    ids = torch.arange(3, 11)[None]
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss


def test_it_loads_into_shards_resumes_and_exports(ranks, folder):
    options = "--checkpoint", folder / "run", "--save-every", 2
    losses = ranks(2).run(finetune, folder, "--into-shards", *options)[0]
    assert ranks(1).run(finetune, folder, "--export", folder / "out", *options) == [{3: pytest.approx(losses[3], 1e-4)}]
    assert loss_of(folder / "out") < loss_of(folder / "model")


def test_it_trains_and_exports_lora(ranks, folder):
    losses = ranks(2).run(finetune, folder, "--lora", 2, "--export", folder / "out")[0]
    assert losses[3] < losses[1]
    assert loss_of(folder / "out") < loss_of(folder / "model")


def test_lora_goes_with_loading_into_shards(ranks, folder):
    options = "--lora", 2, "--into-shards"
    losses = ranks(2).run(finetune, folder, *options, "--export", folder / "out")[0]
    assert losses == pytest.approx(ranks(1).run(finetune, folder, *options)[0], abs=PRINTED)
    # New adapters change nothing, so the first loss is the saved model's.
    assert losses[1] == pytest.approx(ranks(1).run(finetune, folder, "--steps", 1)[0][1], abs=PRINTED)
    assert loss_of(folder / "out") < loss_of(folder / "model")


@contextlib.contextmanager
def torchrun(options, script, prefix=(), **environment):
    argv = [*prefix, sys.executable, "-m", "torch.distributed.run", *options, ON_SLOW_DEVICES, *script]
    env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""} | environment
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, text=True) as agent:
        try:
            yield agent
        finally:
            agent.terminate()  # it passes this on to its ranks


def losses_at_end(agent):
    printed, _ = agent.communicate(timeout=300)
    assert agent.returncode == 0 and " in 0 collectives" not in printed
    return losses_in(printed)


def test_killed_ranks_resume_as_if_nothing_had_happened(ranks, folder):
    import psutil

    options = "--into-shards", "--steps", 12
    checkpoints = "--checkpoint", folder / "run", "--save-every", 2
    with torchrun(("--standalone", "--nproc-per-node=2"), command(folder, *options, *checkpoints)) as agent:
        assert any(3 in losses_in(line) for line in agent.stdout)  # step 2 is saved by then
        for rank in psutil.Process(agent.pid).children():
            with contextlib.suppress(ProcessLookupError):  # it may have ended on losing the other
                os.kill(rank.pid, signal.SIGKILL)
        assert agent.wait(timeout=60) != 0
    resumed = ranks(2).run(finetune, folder, *options, *checkpoints)[0]
    assert resumed and min(resumed) in (3, 5, 7, 9, 11)
    expected = ranks(1).run(finetune, folder, *options)[0]
    assert resumed == pytest.approx({step: expected[step] for step in range(min(resumed), 13)}, abs=PRINTED)


@pytest.fixture
def network():
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("tc")):
        pytest.skip("network namespaces need root and iproute2")
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(two_hosts("10gbit"))
        except SystemExit as refusal:
            pytest.skip(str(refusal))
        yield hosts


def test_two_hosts_train_as_one_process_does(network, ranks, folder):
    # The namespaces are new, so torchrun's default port is free.
    job = "--nnodes=2", "--nproc-per-node=1", f"--master-addr={network.address}"
    script = command(folder, "--into-shards")
    with contextlib.ExitStack() as stack:
        agents = []
        for index, host in enumerate(network.prefixes):
            started = torchrun(
                (*job, f"--node-rank={index}"), script, prefix=host, GLOO_SOCKET_IFNAME=network.interface
            )
            agents.append(stack.enter_context(started))
        first, second = map(losses_at_end, agents)
    assert first == pytest.approx(ranks(1).run(finetune, folder)[0], abs=PRINTED)
    assert len(first) == 3 and not second  # only rank 0 prints, so they were one job
