"""A loop written for DistributedDataParallel, with one line changed. With --ddp it runs as it was, to the same losses.

torchrun --standalone --nproc-per-node 2 examples/ddp_loop.py
"""

import argparse
import contextlib
import itertools
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import shardwright as sw

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or a folder")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--length", type=int, default=128, help="the most tokens in a row")
parser.add_argument("--out", type=Path, help="a folder for the result, which from_pretrained opens")
parser.add_argument("--ddp", action="store_true", help="train with DistributedDataParallel")
args = parser.parse_args()
ACCUMULATED = 2  # batches in a step

if not dist.is_initialized():
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
device = torch.device("cpu")
if dist.get_backend() == "nccl":
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))

tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device).train()


def collate(texts: list[str]) -> dict[str, torch.Tensor]:
    batch = tokenizer(texts, padding=True, truncation=True, max_length=args.length, return_tensors="pt").to(device)
    ids, mask = batch["input_ids"], batch["attention_mask"]
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


# Each rank has its own rows, of its own lengths.
paragraphs = [part for topic in topics.values() for part in topic.split("\n\n") if len(part.split()) > 8]
loader = DataLoader(paragraphs, batch_size=2, sampler=DistributedSampler(paragraphs), collate_fn=collate)

if args.ddp:  # noqa: SIM108
    model = DistributedDataParallel(model)
else:
    model = sw.parallelize(model, kwargs=next(iter(loader)), batch="local")  # the one changed line

optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
for count, batch in enumerate(itertools.islice(loader, args.steps * ACCUMULATED), 1):
    with model.no_sync() if count % ACCUMULATED else contextlib.nullcontext():
        loss = model(**batch).loss
        (loss / ACCUMULATED).backward()
    if count % ACCUMULATED == 0:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {count // ACCUMULATED:3}/{args.steps}  loss {loss.item():.4f}", flush=True)

if args.out:
    model.module.save_pretrained(args.out)
