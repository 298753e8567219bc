"""From the start of a script to the end of its first step, on SmolLM2-135M: `python -m benchmarks.whole_script`.

Only Shardwright's entrant imports it. Its caches are empty in the first run of each round, and full in the second.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.launch import launch

MODEL, ROWS, LENGTH, MOST = "HuggingFaceTB/SmolLM2-135M", 2, 256, 1.25


def script(entrant):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False).train()
    ids = torch.randint(model.config.vocab_size, (ROWS, LENGTH), generator=torch.Generator().manual_seed(0))
    if entrant == "DDP":
        ids = ids.chunk(2)[torch.distributed.get_rank()]
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        import shardwright as sw

        model = sw.parallelize(model, kwargs={"input_ids": ids, "labels": ids})
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    return time.time()


def seconds(entrant):
    start = time.time()
    return max(launch(script, 2, entrant)) - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = []
    os.environ.setdefault(
        "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface"))
    )
    seconds("DDP")  # downloads the model, and warms the files of both
    for _ in range(parser.parse_args().rounds):
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, XDG_CACHE_HOME=folder):
            rounds.append([seconds(entrant) for entrant in ("DDP", "Shardwright", "Shardwright")])
        print("DDP {:.1f} s; Shardwright {:.1f} s with empty caches, {:.1f} s with full ones".format(*rounds[-1]))
    empty, full = (statistics.median(times[index] / times[0] for times in rounds) for index in (1, 2))
    print(f"The median ratio to DDP is {empty:.2f} with empty caches, and {full:.2f} with full ones.")
    sys.exit(empty > MOST)
