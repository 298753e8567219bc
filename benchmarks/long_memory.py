"""Peak memory per rank of a causal Llama with one long row: linear in the length, and nearly halved by a second rank.

    python -m benchmarks.long_memory

It counts the bytes of live tensors, so other work on the machine doesn't disturb it.
"""

import argparse
import sys
from typing import NamedTuple

import torch
import torch.distributed as dist

import shardwright as sw
from benchmarks.launch import launch
from benchmarks.live import LiveTensors, local_bytes

CONFIG = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 2}
VOCABULARY = 512
MOST_ON_TWO = 0.6  # of one rank's activations
MIB = 1 << 20


def measure(styles: list[str], lengths: list[int], layers: int) -> dict[tuple[str, int], tuple[int, int, int]]:
    """The fields of `Memory`, for each style and length."""
    import transformers

    found = {}
    for style in styles:
        for length in lengths:
            sizes = CONFIG | {"num_hidden_layers": layers, "vocab_size": VOCABULARY, "max_position_embeddings": length}
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))
            ids = torch.randint(VOCABULARY, (1, length), generator=torch.Generator().manual_seed(0))
            batch = {"input_ids": ids, "labels": ids}
            options = {"mesh": sw.Mesh(sp=dist.get_world_size()), "recipe": {style: "sp"} if style else {}}
            model = sw.parallelize(model, kwargs=batch, recompute="none", **options)
            with LiveTensors() as live:
                model(**batch).loss.backward()
            found[style, length] = live.peak, local_bytes(model), model.plan.peak_bytes
    return found


class Memory(NamedTuple):
    step: int  # the peak of what forward and backward allocate: activations, buffers and gradients
    weights: int
    predicted: int

    @property
    def peak(self) -> int:
        """With AdamW's two moments, which the plan counts."""
        return self.step + 3 * self.weights


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs=2, default=[2048, 20480], metavar=("SHORT", "LONG"))
    parser.add_argument("--layers", type=int, default=2)
    args = parser.parse_args()
    short, long = sorted(args.lengths)
    memory: dict[tuple[str, int], Memory] = {}
    for ranks, styles in ((1, [""]), (2, ["ulysses", "ring"])):
        by_rank = launch(measure, ranks, styles, [short, long], args.layers)
        memory |= {key: max(Memory(*found[key]) for found in by_rank) for key in by_rank[0]}

    print("| ranks | tokens | peak, MiB | predicted, MiB | growth | activations, of one rank's |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    met = True
    for (style, length), found in memory.items():
        growth, share = found.peak / memory[style, short].peak, found.step / memory["", length].step
        met &= growth <= length / short and (not style or share <= MOST_ON_TWO)
        cells = f"{found.peak / MIB:.1f} | {found.predicted / MIB:.1f} | {growth:.2f} | {share:.2f}"
        print(f"| {f'2, {style}' if style else 1} | {length:,} | {cells} |")
    print(
        f"\nTarget: growth at most {long / short:g}, and at most {MOST_ON_TWO} on two ranks.",
        "Met." if met else "Missed.",
    )
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
