"""Fine-tune a chat model with TRL's SFTTrainer, with one line added. With --ddp it runs without it, to the same losses.

torchrun --standalone --nproc-per-node 2 examples/sft.py --lora 8
"""

import argparse
from pydoc_data.topics import topics

import datasets
import torch
import transformers
import trl

import shardwright as sw

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--length", type=int, default=128, help="the most tokens in a row")
parser.add_argument("--lora", type=int, metavar="RANK", help="train only low-rank adapters (needs peft)")
parser.add_argument("--out", default="sft-run", help="the folder for checkpoints and the result")
parser.add_argument("--resume", action="store_true", help="from the folder's last checkpoint, on any number of ranks")
parser.add_argument("--ddp", action="store_true", help="train with DistributedDataParallel")
args = parser.parse_args()

# Python's language reference, as questions and answers.
chats = [
    [{"role": "user", "content": f"Tell me about {name} in Python."}, {"role": "assistant", "content": part}]
    for name, topic in topics.items()
    for part in topic.split("\n\n")[1:4]
]
adapters = None
if args.lora:
    import peft

    adapters = peft.LoraConfig(r=args.lora, target_modules="all-linear", task_type="CAUSAL_LM")

transformers.set_seed(0)
trainer = trl.SFTTrainer(
    transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
    trl.SFTConfig(
        args.out,
        max_steps=args.steps,
        max_length=args.length,
        per_device_train_batch_size=2,
        learning_rate=2e-4,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
    ),
    train_dataset=datasets.Dataset.from_dict({"messages": chats}),
    peft_config=adapters,
)
if not args.ddp:
    sw.attach(trainer)  # the one new line
trainer.train(resume_from_checkpoint=args.resume)
trainer.save_model()
