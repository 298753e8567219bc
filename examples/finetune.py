"""Fine-tune a pretrained language model on several ranks. One line differs from training on one device.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py

Started by plain `python`, it runs on one rank and reports the same losses.
"""

import argparse
import math
import os
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import shardwright as sw

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or a folder")
parser.add_argument("--text", type=Path, help="a UTF-8 file to learn (default: Python's language reference)")
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--epochs", type=int, default=3, help="how often each batch comes up in those steps")
parser.add_argument("--rows", type=int, default=4, help="rows in a batch, over all ranks")
parser.add_argument("--length", type=int, default=128, help="tokens in a row")
parser.add_argument("--compile", action="store_true", help="run each rank's program through Inductor")
parser.add_argument("--into-shards", action="store_true", help="never hold the whole model: read only this rank's part")
parser.add_argument("--lora", type=int, metavar="RANK", help="train only low-rank adapters (needs peft)")
parser.add_argument("--checkpoint", type=Path, help="a folder to save in, and to resume from if it holds a checkpoint")
parser.add_argument("--save-every", type=int, default=8, help="steps between checkpoints")
parser.add_argument("--export", type=Path, help="a folder for the result, which from_pretrained opens")
args = parser.parse_args()
if min(args.steps, args.epochs, args.rows, args.save_every, args.length - 1, 1 if args.lora is None else args.lora) < 1:
    parser.error("--steps, --epochs, --rows, --save-every and --lora must be at least 1, and --length at least 2")
is_first = os.environ.get("RANK", "0") == "0"


def say(message: object) -> None:
    if is_first:
        print(message, flush=True)


torch.manual_seed(0)
transformers.logging.disable_progress_bar()
try:
    text = args.text.read_text(encoding="utf-8-sig") if args.text else "\n".join(topics.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    config = transformers.AutoConfig.from_pretrained(args.model, use_cache=False)
    if args.into_shards:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, config=config, dtype=torch.float32)
except (OSError, ValueError) as error:
    parser.error(f"check --text and --model: {error}")
if args.lora:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=args.lora, target_modules="all-linear", task_type="CAUSAL_LM"))

# Every rank draws the same whole batches; the plan decides who computes which part.
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
if len(tokens) < args.length:
    parser.error(f"the text has {len(tokens)} tokens, too few for a row of --length {args.length}")
windows = tokens.unfold(0, args.length, 1)
shape = math.ceil(args.steps / args.epochs), args.rows
starts = torch.randint(len(windows), shape, generator=torch.Generator().manual_seed(0))
batches = [{"input_ids": ids, "labels": ids} for ids in windows[starts]]

weights = args.model if args.into_shards else None
model = sw.parallelize(model.train(), kwargs=batches[0], compile=args.compile, weights=weights)  # the one new line
say(model.plan)  # model.plan.explain() says more

optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, fused=True)
resumes = args.checkpoint and (args.checkpoint / "checkpoint.json").exists()
first_step = sw.load(args.checkpoint, model, optimizer)["step"] if resumes else 0  # on any number of ranks
for step in range(first_step, args.steps):
    epoch, index = divmod(step, len(batches))
    start = time.perf_counter()
    loss = model(**batches[index]).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    progress = f"step {step + 1:3}/{args.steps}  epoch {epoch + 1}  loss {loss.item():.4f}"
    say(f"{progress}  {args.rows * args.length / (time.perf_counter() - start):,.0f} tokens/s")
    if args.checkpoint and (step + 1) % args.save_every == 0:
        sw.save(args.checkpoint, model, optimizer, extra={"step": step + 1})

if args.export:
    sw.save_weights(args.export, model)
    if is_first:
        tokenizer.save_pretrained(args.export)
