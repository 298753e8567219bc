"""Absurd sizes are refused at once, by their keys."""

import dataclasses
import json

import pytest

import shardwright as sw
from shardwright.cli.main import main
from shardwright.integrations import configs
from shardwright.limits import MAX_RANKS
from shardwright.lowering.staging import with_micro_batches

H100 = sw.Cluster.preset("h100")
DEEP = 100_000


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sw.Cluster.preset("h100", hosts=10**7), "hosts is 10000000, and the limit"),
        (lambda: sw.Cluster.preset("h100", hosts=10**5000), "hosts is a number of about 5,000 digits"),
        (lambda: sw.Cluster(1, 10**7, H100.device, H100.link), "devices_per_host is"),
        (lambda: dataclasses.replace(H100, hosts=MAX_RANKS // 8 + 1), "hosts × devices_per_host is"),
        (lambda: sw.Mesh(dp=10**7), "axis 'dp'"),
        (lambda: sw.Mesh(dp=2048, tp=1024), "number of ranks"),
        (lambda: sw.Mesh(**{f"a{i}": 1 for i in range(40)}), "axes is 40"),
    ],
)
def test_too_many_ranks(make, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        make()


def test_the_limit_itself_is_allowed():
    assert sw.Cluster.preset("h100", hosts=MAX_RANKS // 8).size == sw.Mesh(dp=MAX_RANKS).size
    assert with_micro_batches(sw.Mesh(dp=MAX_RANKS), 2).size == 2 * MAX_RANKS


CLUSTER_FILES = {
    "arrays": ("hosts = " + "[" * DEEP + "]" * DEEP, "hosts is nested"),
    "tables": ("# [[[\nlink = " + "{a=" * DEEP + "1" + "}" * DEEP, "link is nested"),
    "dots": ("device" + ".a" * DEEP + " = 1", "device is nested"),
    "header": ("[network" + '."a"' * DEEP + "]", "network is nested"),
    "hosts": ("hosts = 10_000_000\n{rest}", "hosts is 10000000"),
    "digits": ("hosts = '" + "1" * DEEP + "!'\n{rest}", "hosts is '111"),
    "hexadecimal": ("hosts = 0x" + "f" * DEEP + "\n{rest}", "hosts is a number of about"),
}


@pytest.mark.parametrize("name", CLUSTER_FILES)
def test_cluster_files(tmp_path, name):
    text, message = CLUSTER_FILES[name]
    H100.save(path := tmp_path / "cluster.toml")
    path.write_text(text.replace("{rest}", path.read_text().partition("\n")[2]))
    with pytest.raises(sw.ShardwrightError, match=message):
        sw.Cluster.load(path)


def refusal(capsys, *arguments):
    assert main(["plan", "--cluster", "h100", *map(str, arguments)]) == 1
    return capsys.readouterr().err


@pytest.mark.parametrize("option", ["--hosts", "--batch", "--seq", "--micro-batches", "--lora"])
def test_options(capsys, option):
    assert f"{option}: '1000000000' is not" in refusal(capsys, "config.json", option, 10**9)


CONFIGS = {
    "decoder_layers is": {"model_type": "bart", "decoder_layers": 10**6},
    "n_layer is": {"model_type": "gpt2", "n_layer": 1e9},
    "text_config.num_hidden_layers is": {"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**9}},
    "vision_config.depth is": {"model_type": "qwen2_vl", "vision_config": {"depth": 10**6}},
    "num_experts is": {"model_type": "switch_transformers", "num_experts": 10**6},
    "attention_types is": {"model_type": "gpt_neo", "attention_types": [[["global"], 10**10]]},
    "num_labels is": {"model_type": "bert", "num_labels": 10**10},
    "extra is nested": {"model_type": "bert", "extra": json.loads("[" * 40 + "]" * 40)},
}


@pytest.mark.parametrize("message", CONFIGS)
def test_configurations(tmp_path, capsys, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[message]))
    assert message in refusal(capsys, tmp_path)


def test_tokens_in_a_step(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert "--batch (1,048,576) × --seq (2,048) is" in refusal(capsys, tmp_path, "--hosts", MAX_RANKS // 8)


def test_counts_that_multiply(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(configs, "MAX_MODULES", 500)
    config = {"model_type": "switch_transformers", "num_experts": 60_000, "label2id": {"expert": 10**6}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "limit of 500: num_experts is 60000" in refusal(capsys, tmp_path)
