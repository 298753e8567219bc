import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import shardwright as sw
from shardwright.cli.models import load_example
from tests.cli.conftest import CLUSTER, LLAMA

EXAMPLES = Path(__file__).parents[2] / "examples/llama3"
slow = pytest.mark.slow


def refusal(result):
    status, out, err = result
    assert (status, out) == (1, "")
    assert err.startswith("shardwright: ") and err.count("\n") == 1
    return err


@slow
def test_a_folder_becomes_a_plan_file_a_page_and_json(shardwright):
    line = "plan llama --cluster pair.toml --batch 4 --seq 8 --precision BF16 --out p.json --html p.html --json"
    status, out, _ = shardwright(line)
    facts, saved = json.loads(out), sw.Plan.load("p.json")
    assert status == 0 and (facts["devices"], facts["batch"], facts["seq"]) == (2, 4, 8)
    assert facts["predicted"]["tokens_per_second_per_device"] == pytest.approx(4 * 8 / 2 / saved.step_seconds)
    assert facts["predicted"]["peak_bytes"] == saved.peak_bytes
    assert json.loads(Path("p.json").read_text())["options"]["precision"] == "bf16"
    assert "One block: model.layers.0" in Path("p.html").read_text()


@slow
def test_stages_and_micro_batches_are_options_and_facts(shardwright):
    _, out, _ = shardwright("plan nets:mlp --cluster pair.toml --recipe pipeline=pp --micro-batches 2 --json")
    facts = json.loads(out)
    assert (facts["stages"][0][0], facts["stages"][1][-1], facts["micro_batches"]) == ("0", "2", 2)


@slow
def test_the_options_reach_the_plan(shardwright):
    options = "--mesh dp=2,rest=2,tp=4 --recipe fsdp=dp+rest,tensor=tp --memory 70GB --recompute full"
    status, out, _ = shardwright(f"plan nets:mlp --cluster H100 --hosts 4 --devices-per-host 4 {options} --json")
    facts = json.loads(out)  # though the function prints
    assert status == 0 and facts["mesh"] == {"dp": 2, "rest": 2, "tp": 4}
    assert facts["memory_limit_bytes"] == 70e9 and facts["regather"] and facts["recomputed"] == ["0", "1", "2"]
    assert facts["predicted"]["tokens_per_second_per_device"] is None


@slow
def test_on_a_terminal_there_is_progress_and_a_summary_of_predictions(shardwright, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    Path("[red]").mkdir()
    Path("nets.py").rename("[red]/nets.py")
    status, out, err = shardwright("plan [red]/nets.py:mlp --cluster pair.toml --batch 6 --seq 5")
    assert status == 0 and "[red]/nets.py:mlp: 280 parameters, 6 rows of 5 tokens" in out
    assert "Predicted, not measured" in out and "tokens/s per device" in out
    assert "Capturing the graph" in err and "Planned" in err


@pytest.mark.parametrize(
    ("name", "args", "kwargs"), [("mlp", 1, []), ("by_keyword", 0, ["input"]), ("with_both", 1, ["input2"])]
)
def test_a_function_may_return_args_kwargs_or_both(shardwright, name, args, kwargs):
    example = load_example(f"nets:{name}", {}, (1, 1), "meta")
    assert (len(example.args), list(example.kwargs)) == (args, kwargs)


@slow
@pytest.mark.parametrize(
    ("name", "parameters"), [("8b", 8_030_261_248), ("70b", 70_553_706_496), ("405b", 405_853_388_800)]
)
def test_the_examples_are_llama_3_on_meta(name, parameters):
    model, _, kwargs, batch = load_example(str(EXAMPLES / f"{name}.json"), {"seq": 8192}, (2, 1), "meta")
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    assert all(parameter.is_meta for parameter in model.parameters()) and model.training and not model.config.use_cache
    assert batch == kwargs["labels"].shape == kwargs["input_ids"].shape == (2, 8192)


@slow
@pytest.mark.parametrize(("kind", "head"), [("bert", "BertForMaskedLM"), ("t5", "T5ForConditionalGeneration")])
def test_a_configuration_gets_the_head_it_is_trained_with(tmp_path, kind, head):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    assert type(load_example(str(tmp_path), {}, (1, 8), "meta").model).__name__ == head


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "required"),
        ("plna", "invalid choice"),
        ("plan nets:mlp", "--cluster"),
        ("plan nets:mlp --cluster h10", "Did you mean 'h100'"),
        ("plan nets:mlp --cluster gone.toml", "Can't read the cluster file gone.toml"),
        ("plan nets:mlp --cluster pair.toml --hosts 2", "has no network"),
        ("plan nets:mlp --cluster l40s --devices-per-host 0", "--devices-per-host: '0' is not a whole number"),
        ("plan nets:mlp --cluster h100 --hosts 0", "--hosts: '0' is not a whole number"),
        ("plan nets:mlp --cluster h100 --hosts 99999999999", "at most 1,048,576"),
        ("plan nets:mlp --cluster h100 --batch 1.5", "--batch"),
        ("plan nets:mlp --cluster h100 --precision fp8", "--precision"),
        ("plan nets:mlp --cluster h100 --memory 80parsecs", "memory"),
        ("plan nets:mlp --cluster h100 --mesh 2x4", "dp=8,tp=4"),
        ("plan nets:mlp --cluster h100 --mesh a=2,a=4", "twice"),
        ("plan nets:mlp --cluster h100 --mesh a=2,b=2,c=2,d=2,e=2", "axes"),
        ("plan nets:mlp --cluster h100 --recipe fsd=dp", "Did you mean 'fsdp'"),
        ("plan nets:mlp --cluster h100 --out gone/plan.json", "--out"),
        ("plan nets:mlp --cluster h100 --html llama", "--html"),
        ("plan nets:by_keyword --cluster h100 --mesh dp=3", "has 3 ranks"),
        ("plan nets:by_keyword --cluster h100 --batch 3", "passed as batch="),
        ("plan nets:mpl --cluster h100", "Did you mean 'mlp'"),
        ("plan gone:mlp --cluster h100", "No module named 'gone'"),
        ("plan gone/json.py:loads --cluster h100", "no file 'gone/json.py'"),
        ("plan nets:no_inputs --cluster h100", "Return (model, args)"),
        ("plan nets:broken --cluster h100", "ValueError: first"),
        pytest.param("plan gone/config.json --cluster h100", "no file or folder", marks=slow),
        pytest.param("plan . --cluster h100", "Can't read the configuration", marks=slow),
        pytest.param("plan nets:by_keyword --cluster pair.toml --memory 100B", "No plan fits", marks=slow),
    ],
)
def test_bad_arguments_get_one_line(shardwright, line, words):
    assert words in refusal(shardwright(line))


def test_a_bad_cluster_file_names_its_key(shardwright):
    Path("typo.toml").write_text(CLUSTER.replace("latency", "latncy"))
    assert "link.latncy" in refusal(shardwright("plan nets:mlp --cluster typo.toml"))


@slow
@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("{", "Can't read the configuration"),
        ("[]", "model_type None"),
        ('{"model_type": "lama"}', "Did you mean 'llama'"),
        ('{"model_type": "vit"}', "not a language model"),
        ('{"model_type": "gpt2", "n_layer": 1, "n_positions": 16}', "has 16 positions"),
        (json.dumps(LLAMA | {"hidden_size": "wide"}), "bad.json"),
        (json.dumps(LLAMA | {"vocab_size": -1}), "bad.json"),
        (json.dumps(LLAMA | {"num_hidden_layers": 10**6}), "the limit is 4,096"),
        (json.dumps({"model_type": "gpt2", "num_hidden_layers": "2"}), "'2' for num_hidden_layers"),
        (json.dumps({"model_type": "gpt2", "hidden_size": 64.5}), "64.5 for hidden_size"),
        (json.dumps(LLAMA | {"vocab_size": "100"}), "vocab_size"),
    ],
)
def test_a_bad_configuration_gets_one_line(shardwright, content, words):
    Path("bad.json").write_text(content)
    assert words in refusal(shardwright("plan bad.json --cluster h100 --seq 32"))


@slow
def test_hub_names_go_through_the_hubs_cache(shardwright, tmp_path, monkeypatch):
    repository, revision = tmp_path / "hub/models--acme--tiny", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(revision)
    (repository / "snapshots").mkdir()
    Path("llama").rename(repository / "snapshots" / revision)
    (repository / "snapshots" / revision / "config.json").write_text(json.dumps(LLAMA))
    script = (
        "from shardwright.cli.models import load_example; import runpy\n"
        "assert load_example('acme/tiny', {}, (2, 64), 'meta').batch == (2, 16)\n"
        "runpy.run_module('shardwright', run_name='__main__')"
    )
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    command = [sys.executable, "-c", script, "plan", "acme/tinny", "--cluster", "h100"]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "'acme/tinny' is not a file or a folder" in refusal((ended.returncode, ended.stdout, ended.stderr))


@pytest.mark.parametrize(
    ("file", "name"),
    [("json.py", "json"), ("json.py", "json.py"), ("time.py", "time"), ("os/nets.py", "os.nets")],
)
def test_the_users_file_wins_over_an_imported_module_of_its_name(shardwright, file, name):
    before = {key: sys.modules[key] for key in ("json", "time", "os")}
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text("from nets import by_keyword")
    assert list(load_example(f"{name}:by_keyword", {}, (1, 1), "meta").kwargs) == ["input"]
    assert before == {key: sys.modules[key] for key in before}


@slow
def test_lora_trains_only_adapters_and_needs_less_memory(shardwright):
    line = "plan llama --cluster pair.toml --seq 8 --recipe data=dp --json"
    whole, adapted = (json.loads(shardwright(line + more)[1]) for more in ("", " --lora 2"))
    adapters = 2 * (2 * (32 + 32) + 2 * (32 + 16) + 3 * (32 + 64))
    assert adapted["trained_parameters"] == adapters == adapted["parameters"] - whole["trained_parameters"]
    assert adapted["predicted"]["peak_bytes"] < whole["predicted"]["peak_bytes"] / 2


@slow
def test_a_vision_language_model_is_planned_for_text_and_says_so(shardwright):
    tower = {"model_type": "clip_vision_model", "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    Path("sees.json").write_text(json.dumps({"model_type": "llava", "text_config": LLAMA, "vision_config": tower}))
    status, out, err = shardwright("plan sees.json --cluster pair.toml --json")
    facts, text = json.loads(out), json.loads(shardwright("plan llama --cluster pair.toml --json")[1])
    assert status == 0 and "text alone" in err and facts["seq"] == LLAMA["max_position_embeddings"]
    assert facts["parameters"] > text["parameters"]
    assert facts["predicted"]["peak_bytes"] > text["predicted"]["peak_bytes"]
