"""bitsandbytes' layers and optimizers."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw
from shardwright.checkpoint.wholes import gathered, split_like_parameters
from shardwright.runtime.entry import sharded_of
from tests.integrations.tiny import assert_close, llama, options, weights
from tests.support.compare import whole

IDS = torch.arange(3, 15).view(2, 6)
FOUR = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def with_adapters(folder, bits, **more):
    import peft
    import transformers

    settings = {"quantization_config": transformers.BitsAndBytesConfig(**bits), "device_map": "cpu"}
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, **settings)
    torch.manual_seed(0)
    adapters = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **more)
    return peft.get_peft_model(base, adapters).train()


def train_adapters(folder, bits):
    llama(hidden_size=64, intermediate_size=64, attention_bias=True).save_pretrained(folder)
    dist.barrier()
    batch, results = dict.fromkeys(("input_ids", "labels"), IDS + dist.get_rank()), []
    for name in ("ddp", "sharded"):
        inner = with_adapters(folder, bits)
        if name == "ddp":
            model = nn.parallel.DistributedDataParallel(inner)
        else:
            model = sw.parallelize(inner, kwargs=batch, batch="local", **options("fsdp"))
            packed = model.base_model.model.model.layers[0].mlp.down_proj.weight
            assert packed.to_local().nbytes == 64 * 64 // (4 if bits == FOUR else 2)
        (loss := model(**batch).loss).backward()
        torch.optim.SGD(model.parameters(), 1.0).step()
        with torch.no_grad():
            logits = model(**batch).logits
        assert name == "ddp" or not sharded_of(model).summary.plain
        counts, trained = (inner.get_nb_trainable_parameters(), inner.num_parameters()), weights(inner)
        results.append((loss.item(), whole(logits), counts, trained))
        scales = {
            key: x for key, x in weights(inner.merge_and_unload()).items() if key.endswith(("SCB", "nested_absmax"))
        }
        results[-1] += (scales,)
    assert_close(*results)
    with pytest.raises(sw.ShardwrightError, match="DoRA"):
        sw.parallelize(with_adapters(folder, bits, use_dora=True), kwargs=batch, batch="local", **options("fsdp"))


@pytest.mark.parametrize("bits", [FOUR, {"load_in_8bit": True}], ids=["4", "8"])
def test_adapters_train_and_merge_on_a_base_that_is_sharded_packed(ranks, tmp_path, bits):
    ranks(2).run(train_adapters, tmp_path, bits)


def step_in_8_bits(folder):
    """On equal gradients, since a difference in rounding can change a code. The shards end within a block."""
    import bitsandbytes as bnb

    torch.manual_seed(0)
    plain, model = nn.Linear(70, 90, bias=False), nn.Linear(70, 90, bias=False)
    model.load_state_dict(plain.state_dict())
    sw.parallelize(model, (torch.ones(2, 70),), **options("fsdp"))
    optimizers = [bnb.optim.AdamW8bit(each.parameters()) for each in (plain, model)]
    for gradient in torch.randn(3, 90, 70):
        for each, optimizer in zip((plain, model), optimizers, strict=True):
            each.weight.grad = torch.empty_like(each.weight).copy_(gradient)
            optimizer.step()
        state = gathered(optimizers[1].state_dict(), folder, sharded_of(model).world, True)
        optimizers[1] = bnb.optim.AdamW8bit(model.parameters())
        optimizers[1].load_state_dict(split_like_parameters(state, optimizers[1]))
    assert_close(weights(model), weights(plain), 0)
    assert optimizers[1].state[model.weight]["state1"].to_local().nbytes == 70 * 90 // 2


def test_an_8_bit_optimizer_has_sharded_state_and_takes_the_same_steps(ranks, tmp_path):
    ranks(2).run(step_in_8_bits, tmp_path)
