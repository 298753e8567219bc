"""save_pretrained and accelerate, on a parallelized model."""

import copy
from unittest import mock

import torch
import torch.distributed as dist

import shardwright as sw
from shardwright.integrations import methods
from tests.integrations.tiny import assert_close, llama, options, own_accelerate_state, weights

IDS = torch.arange(3, 15).view(2, 6)


def save_with_each_library(folder):
    import diffusers
    import peft

    model = llama()
    expected = weights(model)
    sw.parallelize(model, (IDS,), **options("tensor")).save_pretrained(folder / "all")
    if dist.get_rank() == 0:
        with mock.patch.object(methods, "FIRST_RANKS_SECONDS", 0.01):
            model.save_pretrained(folder / "first")
    dist.barrier()
    model.save_pretrained(folder / "given", state_dict={k: 2 * x for k, x in model.state_dict().items()})
    for name, factor in (("all", 1), ("first", 1), ("given", 2)):
        assert_close(weights(type(model).from_pretrained(folder / name)), {k: factor * x for k, x in expected.items()})

    adapters = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
    model = peft.get_peft_model(llama(), adapters)
    expected = weights(model)
    sw.parallelize(model, (IDS,), **options("fsdp")).save_pretrained(folder / "adapters")
    assert_close(weights(peft.PeftModel.from_pretrained(llama(), folder / "adapters")), expected)

    torch.manual_seed(0)
    model = diffusers.Transformer2DModel(2, 4, in_channels=4, norm_num_groups=2)
    expected = weights(model)
    sw.parallelize(model, (torch.ones(2, 4, 2, 2),), **options("fsdp")).save_pretrained(folder / "diffusers")
    assert_close(weights(type(model).from_pretrained(folder / "diffusers")), expected)


def test_save_pretrained_writes_what_from_pretrained_opens(ranks, tmp_path):
    ranks(2).run(save_with_each_library, tmp_path)


@own_accelerate_state()
def loop_with_accelerate(folder):
    import accelerate
    from safetensors.torch import load_file

    ids, results = IDS + dist.get_rank(), []
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
    for name in ("ddp", "sharded"):
        model = llama(tie_word_embeddings=False)
        before = copy.deepcopy(model.state_dict())
        if name == "sharded":
            sw.parallelize(model, kwargs={"input_ids": ids, "labels": ids}, batch="local", **options("fsdp"))
        prepared, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1.0))
        assert (prepared is model) == (name == "sharded")
        for step in range(2):
            with accelerator.accumulate(prepared):
                output = prepared(input_ids=ids + step, labels=ids)
                accelerator.backward(output.loss)
                optimizer.step()
                optimizer.zero_grad()
        assert output.logits.dtype == torch.float32 and output.logits.equal(output.logits.bfloat16().float())
        accelerator.save_model(prepared, folder / name)
        dist.barrier()
        changes = {key: x - before[key] for key, x in load_file(folder / name / "model.safetensors").items()}
        results.append(torch.cat([x.flatten() for x in changes.values()]))
    assert (results[1] - results[0]).norm() < 0.03 * results[0].norm()


def test_accelerate_casts_the_model_but_does_not_wrap_it(ranks, tmp_path):
    ranks(2).run(loop_with_accelerate, tmp_path)
