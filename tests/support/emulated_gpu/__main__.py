"""Count what a rank does in one steady step of a trainer with bf16=True, under sw.attach and under FSDP2.

    python -m tests.support.emulated_gpu
    python -m tests.support.emulated_gpu sft dpo-lora-padded --layers 30 --by-operator

A job is sft, dpo or lm (transformers' own Trainer), then -lora, -padded, both or neither. `kernels` are the operators
that a GPU would launch, and `waits` those for which the host would wait. `plain_blocks` ran their own Python.
`full_logits` says whether any tensor was [rows, positions, vocabulary]. The other ranks are faked, so the loss is not
a real job's.
"""

import argparse
import gc
import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

from tests.support import emulated_gpu

JOBS = [f"{kind}{lora}{padded}" for kind in ("sft", "dpo") for lora in ("", "-lora") for padded in ("", "-padded")]
COLUMNS = "operators", "kernels", "waits", "collectives", "bytes", "meetings", "blocks", "plain_blocks", "full_logits"
ENTRANTS = "fsdp2", "attach"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    parser.add_argument("--entrants", nargs="+", choices=ENTRANTS, default=ENTRANTS)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, default=True, help="TRL's default")
    parser.add_argument("--recipe", choices=["fsdp", "data", "auto"], default="fsdp")
    parser.add_argument("--by-operator", action="store_true", help="also list each operator's count")
    parser.add_argument("--json", action="store_true", help="a line for each job and entrant, in place of the table")
    args = parser.parse_args()
    for name in args.jobs:
        if not re.fullmatch("(sft|dpo|lm)(-lora)?(-padded)?", name):
            parser.error(f"{name} is no job")

    gc.disable()
    emulated_gpu.plug_in()
    from tests.support.emulated_gpu import trainers

    gc.freeze()
    gc.enable()
    if not args.json:
        print(f"{'job':16}{'entrant':8}", *(f"{column:>{max(len(column), 9)}}" for column in COLUMNS), flush=True)
    for name, entrant in ((name, entrant) for name in args.jobs for entrant in args.entrants):
        kind, *traits = name.split("-")
        job = trainers.Job(
            kind, "lora" in traits, "padded" in traits, entrant, args.layers, args.checkpointing, args.recipe
        )
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:  # libraries keep global state
            row = process.submit(trainers.measure, job).result()
        if args.json:
            print(json.dumps({"job": name, "entrant": entrant} | row), flush=True)
            continue
        print(f"{name:16}{entrant:8}", *(f"{row[column]!s:>{max(len(column), 9)}}" for column in COLUMNS), flush=True)
        if args.by_operator:
            print("   ", ", ".join(f"{op} {count}" for op, count in row["by_operator"].items()), flush=True)


main()
