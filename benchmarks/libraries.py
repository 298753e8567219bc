"""Other libraries' own parallelism, as entrants of the race."""

import importlib.util
import tempfile

import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

HAS_DEEPSPEED = importlib.util.find_spec("deepspeed") is not None  # it is no dependency of ours


def by_transformers(model, **sizes):
    """It shards only while it loads, so the model goes through a folder."""
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folders := [own])
        model.save_pretrained(folders[0])
        dist.barrier()
        config = DistributedConfig(**sizes)
        model = transformers.AutoModelForCausalLM.from_pretrained(folders[0], distributed_config=config).train()
        dist.barrier()
    return model


def by_deepspeed(model, optimizer, rows, stage):
    """The later stages send more, and only save memory."""
    import deepspeed

    zero = {"stage": stage, "reduce_bucket_size": 1 << 23, "allgather_bucket_size": 1 << 23}
    config = {"train_micro_batch_size_per_gpu": rows, "zero_optimization": zero, "gradient_clipping": 0.0}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=False)[0]
