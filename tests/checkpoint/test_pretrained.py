"""Weights that a library stores under other names, or in other shapes, than the model's."""

import itertools
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwright as sw
from shardwright.checkpoint import export
from shardwright.checkpoint.files import contents
from shardwright.checkpoint.stored import converted
from shardwright.checkpoint.weights import find_weights
from tests.capture.architectures import LLAMA, SIZES, text
from tests.checkpoint.test_weights import on_meta, stack
from tests.runtime.small import FSDP, assert_same, parallel


def experts(**changes):
    import transformers

    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES | LLAMA | changes, num_local_experts=11))


def vision_language():
    import transformers

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision, image_size=8, patch_size=4),
        text_config=transformers.LlamaConfig(**SIZES | LLAMA),
        tie_word_embeddings=True,
    )
    return transformers.LlavaForConditionalGeneration(config)


def read(folder, model):
    return {name: places[0].whole({}) for name, places in find_weights(folder, model).items()}


def parameters(model):
    return {name: p.detach() for name, p in model.named_parameters()}


def there_and_back(build, folder):
    model = on_meta(build)
    model.config.dtype = torch.bfloat16  # as in the files, while the master weights are float32
    model = parallel(model, (torch.manual_seed(0), text())[1], weights=folder / "given", **FSDP)
    with torch.no_grad():
        for p in model.parameters():
            p.mul_(1.001)
    with mock.patch.object(export, "FILE_BYTES", 3000):
        sw.save_weights(folder / "exported", model)


@pytest.mark.parametrize("build", [experts, vision_language])
def test_what_from_pretrained_opens_is_read_and_exported(ranks, tmp_path, build):
    plain = build().bfloat16()
    plain.save_pretrained(tmp_path / "given")
    assert not contents(tmp_path / "given").keys() <= plain.state_dict().keys()
    ranks(2).run(there_and_back, build, tmp_path)
    expected = {name: x.float() * 1.001 for name, x in parameters(plain).items()}
    assert contents(tmp_path / "exported").keys() == contents(tmp_path / "given").keys()
    assert_same(parameters(type(plain).from_pretrained(tmp_path / "exported")), expected, 0)
    assert_same(read(tmp_path / "exported", on_meta(build)), expected, 0)


@pytest.mark.slow
def test_converted_weights_are_matched_through_adapters_and_checked(tmp_path):
    import peft

    plain = experts(num_hidden_layers=2)
    plain.save_pretrained(tmp_path)
    model = peft.get_peft_model(experts(num_hidden_layers=2).to("meta"), peft.LoraConfig(target_modules=["q_proj"]))
    found = {
        k.removeprefix("base_model.model.").replace(".base_layer", ""): x for k, x in read(tmp_path, model).items()
    }
    assert_same(found, parameters(plain), 0)

    with pytest.raises(sw.ShardwrightError, match=r"this one has no model\.layers\.1"):
        find_weights(tmp_path, on_meta(experts))
    state = load_file(tmp_path / "model.safetensors")
    del state["model.layers.0.block_sparse_moe.experts.3.w1.weight"]
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(sw.ShardwrightError, match=r"can't make model\.layers\.0\.mlp\.experts\.gate_up_proj"):
        find_weights(tmp_path, on_meta(experts, num_hidden_layers=2))


def test_only_the_box_is_read_through_merges_splits_and_transposes(tmp_path):
    def convert(x):
        merged = torch.cat([torch.stack([x["a"], x["b"]]), torch.stack([x["c"], x["d"]])], -2)
        left, right = merged.transpose(1, 2).contiguous().chunk(2, 1)
        return {"left": left, "right": right, "mixed": x["a"].view(5, 3).flip(0)}

    def counted(place):
        return place._replace(read=lambda cache, box: (parts.append(place.read(cache, box)), parts[-1])[1])

    state, parts = dict(zip("abcd", torch.arange(60.0).view(4, 3, 5).clone(), strict=True)), []
    save_file({name: x.clone() for name, x in state.items()}, tmp_path / "model.safetensors")
    found = converted(convert, {name: counted(place) for name, place in contents(tmp_path).items()})
    for name, expected in convert(state).items():
        for box in itertools.product([slice(0, 1), slice(1, 4), slice(None)], repeat=expected.ndim):
            parts.clear()
            with found[name].opened() as whole:
                assert_same(whole[box], expected[box], 0)
            assert sum(x.numel() for x in parts) == (15 if name == "mixed" else expected[box].numel())


NO_OLD_FORMAT = pytest.mark.skipif(torch.__version__ >= "2.16", reason="torch.load takes only zip files of weights")


@pytest.mark.parametrize("is_zip", [True, pytest.param(False, marks=NO_OLD_FORMAT)])
def test_pickled_weights_are_read_unless_there_are_safetensors(tmp_path, is_zip):
    old, new = stack(2), stack(2)
    torch.save(old.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    torch.save(print, tmp_path / "training_args.bin")
    assert_same(read(tmp_path, on_meta(stack, 2)), parameters(old), 0)
    with pytest.raises(sw.ShardwrightError, match="damaged"):
        find_weights(tmp_path / "training_args.bin", old)
    save_file(new.state_dict(), tmp_path / "unet.safetensors")
    save_file(old.state_dict(), tmp_path / "unet.fp16.safetensors")
    assert_same(read(tmp_path, on_meta(stack, 2)), parameters(new), 0)


def denoiser():
    import diffusers

    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 1, "sample_size": 4}
    return diffusers.DiTTransformer2DModel(**sizes, num_embeds_ada_norm=5).eval()


def export_denoiser(folder):
    steps = torch.tensor([1, 2])
    batch = {"hidden_states": torch.ones(2, 4, 4, 4), "timestep": steps, "class_labels": steps}
    sw.save_weights(folder, parallel(denoiser(), batch, **FSDP))


def test_diffusers_opens_an_export(ranks, tmp_path):
    ranks(2).run(export_denoiser, tmp_path)
    plain = denoiser()
    assert_same(parameters(type(plain).from_pretrained(tmp_path)), parameters(plain), 0)
    assert_same(read(tmp_path, plain), parameters(plain), 0)
