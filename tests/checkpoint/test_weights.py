"""Starting from `meta`, and exporting."""

import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import shardwright as sw
from shardwright.checkpoint import export
from shardwright.checkpoint.initialise import initial_values
from shardwright.checkpoint.weights import find_weights
from tests.runtime.small import FSDP, GRID, TENSOR, Net, assert_same, batch, gradients, net, parallel
from tests.support.models import CASES

ONE_LAYER = {"num_hidden_layers": 1}


def on_meta(construct, *args, **sizes):
    with torch.device("meta"):
        return construct(*args, **sizes)


def load_and_export(name, folder, options, file_bytes):
    case = CASES[name]
    plain = case.build(**ONE_LAYER)
    model = parallel(on_meta(case.build, **ONE_LAYER), case.batch(), weights=folder / "given", **options)
    assert_same(sw.full_state_dict(model), dict(plain.state_dict()), 0)
    assert_same(dict(model.named_buffers()), dict(plain.named_buffers()), 0)
    assert_same(model(**case.batch(1)).loss, plain(**case.batch(1)).loss, 1e-5)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    sw.save_weights(folder / "exported", model)
    with mock.patch.object(export, "FILE_BYTES", file_bytes):
        sw.save_weights(folder / "exported", model)


@pytest.mark.parametrize(
    ("name", "size", "options", "file_bytes"), [("gpt2", 2, TENSOR, 1 << 30), ("llama", 3, FSDP, 50_000)]
)
def test_weights_go_into_shards_and_back_to_from_pretrained(ranks, tmp_path, name, size, options, file_bytes):
    plain = CASES[name].build(**ONE_LAYER)
    saved = plain.base_model if name == "gpt2" else plain  # as on the hub, where GPT-2's names have no prefix
    saved.save_pretrained(tmp_path / "given", max_shard_size=file_bytes)
    ranks(size).run(load_and_export, name, tmp_path, options, file_bytes)
    assert (tmp_path / "exported" / "model.safetensors").exists() == (name == "gpt2")
    assert_same(type(plain).from_pretrained(tmp_path / "exported").state_dict(), plain.state_dict(), 0)


def state_of(model, prefix=""):
    return {prefix + name: x.clone() for name, x in model.state_dict().items()}


def refusals(folder):
    model = on_meta(Net)
    for file, message in (("cut", "missing or damaged"), ("wide", "another model: up.weight"), ("untied", "Untie")):
        with pytest.raises(sw.ShardwrightError, match=message):
            parallel(model, weights=folder / file, **FSDP)
        assert all(type(p) is nn.Parameter and p.is_meta for p in model.parameters())
    model.unused = nn.Linear(3, 3)  # a new module keeps its own values
    assert_same(sw.full_state_dict(parallel(model, weights=folder / "part"))["up.weight"], net().up.weight.float())


def test_bad_weights_leave_the_model_as_it_was(ranks, tmp_path):
    state = state_of(net())
    save_file({name: x for name, x in state.items() if "unused" not in name}, tmp_path / "part")
    (tmp_path / "cut").write_bytes((tmp_path / "part").read_bytes()[:-8])
    save_file(state_of(net(hidden=30)), tmp_path / "wide")
    state["head.weight"][-1, -1] += 1
    save_file(state, tmp_path / "untied")
    ranks(2).run(refusals, tmp_path)


def stack(layers):
    return nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (state_of(stack(1)), "lack 1.weight and 1 other"),
        (state_of(stack(3)), "this one has no 2.bias"),
        (state_of(stack(2), "student.") | state_of(stack(2), "teacher."), "several prefixes"),
        ({name: x.to(torch.int8) for name, x in state_of(stack(2)).items()}, "unquantised"),
    ],
)
def test_names_are_never_guessed(tmp_path, state, message):
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(sw.ShardwrightError, match=message):
        find_weights(tmp_path, on_meta(stack, 2))


def wrapped(**added):
    """A stack two modules down, whose second layer has a wrapper in its place."""
    layers = on_meta(stack, 2)
    layers[1] = nn.ModuleDict({**added, "inner": layers[1]})
    return nn.ModuleDict({"outer": nn.ModuleDict({"model": layers})})


@pytest.mark.parametrize("prefix", ["", "base."])
def test_names_match_through_wrappers_unless_two_could_be_meant(tmp_path, prefix):
    save_file(state_of(stack(2), prefix), tmp_path / "model.safetensors")
    found = find_weights(tmp_path, wrapped(adapter=nn.Linear(2, 2)))
    assert {name: place.name for name, (place,) in found.items()} == {
        f"outer.model.{here}.{kind}": f"{prefix}{there}.{kind}"
        for here, there in (("0", "0"), ("1.inner", "1"))
        for kind in ("weight", "bias")
    }
    with pytest.raises(sw.ShardwrightError, match=r"either \S+1.adapter.weight or \S+1.inner.weight"):
        find_weights(tmp_path, wrapped(adapter=on_meta(nn.Linear, 2, 2)))


def adapted(model):
    import peft

    is_gpt2 = model.config.model_type == "gpt2"
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", fan_in_fan_out=is_gpt2))


def lora_from_meta(name, folder, options):
    case = CASES[name]
    plain, model = adapted(case.build(**ONE_LAYER)), adapted(on_meta(case.build, **ONE_LAYER))
    torch.manual_seed(0)
    adapters = {
        key: nn.init.normal_(p, std=0.1).detach().clone() for key, p in plain.named_parameters() if "lora_" in key
    }
    model.load_state_dict(adapters, strict=False, assign=True)
    model = parallel(model, case.batch(), weights=folder, **options)
    assert_same(sw.full_state_dict(model), dict(plain.state_dict()), 0)
    for each in (plain, model):
        each(**case.batch(1)).loss.backward()
    assert_same(gradients(model), gradients(plain), 1e-5)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_lora_model_reads_its_base_into_shards(ranks, tmp_path, name):
    plain = CASES[name].build(**ONE_LAYER)
    (plain.base_model if name == "gpt2" else plain).save_pretrained(tmp_path)
    ranks(2).run(lora_from_meta, name, tmp_path, FSDP)


def test_a_hub_name_is_fetched_and_a_missing_path_is_not(tmp_path):
    save_file(state_of(stack(2), "base."), tmp_path / "model.safetensors")
    hub = mock.Mock(**{"snapshot_download.return_value": str(tmp_path)})
    with mock.patch.dict(sys.modules, huggingface_hub=hub):
        assert find_weights("someone/tiny", stack(2))["1.bias"][0].name == "base.1.bias"
        with pytest.raises(sw.ShardwrightError, match="don't exist"):
            find_weights(str(tmp_path / "absent"), stack(2))
    hub.snapshot_download.assert_called_once()


def initialised(options):
    torch.manual_seed(torch.distributed.get_rank() and 7)
    model = parallel(on_meta(Net), **options)
    assert model.head.weight is model.embed.weight and model(**batch())["loss"].isfinite()
    return {name: x for name, x in sw.full_state_dict(model).items() if "running" not in name}


def test_a_meta_model_starts_the_same_on_any_mesh(ranks):
    first, *others = ranks(2).run(initialised, FSDP) + ranks(4).run(initialised, GRID)
    for other in others:
        assert_same(other, first, 0)
    assert first["up.weight"].abs().max() <= 10**-0.5 and len(first["up.weight"].unique()) == 220
    assert first["norm.weight"].eq(1).all() and first["norm.num_batches_tracked"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_initial_values_have_the_constructors_distribution(name):
    plain, model = CASES[name].construct(), on_meta(CASES[name].construct)
    expected = dict((*plain.named_parameters(), *plain.named_buffers()))
    for key, value in initial_values(model, list(expected), seed=0):
        if value.ndim == 2 and value.is_floating_point():
            torch.testing.assert_close(value.std(), expected[key].std(), rtol=0.25, atol=0, msg=key)
        else:
            assert_same(value, expected[key].detach())


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_tensor_that_nothing_initialises_is_refused(dtype):
    model = nn.Linear(2, 2, device="meta")
    model.register_buffer("table", torch.zeros(3, dtype=dtype, device="meta"))
    with pytest.raises(sw.ShardwrightError, match="table is on the meta device"):
        dict(initial_values(model, ["weight", "table"], seed=0))
