"""Peak memory per rank while `weights=` loads a Llama built on `meta`, beside the rank's share plus the largest tensor.

    python -m benchmarks.loading

It is the growth of the resident set over the whole `parallelize` call, by Linux's own high-water mark. That counts the
mapped pages of the files, although ranks share them and the kernel could drop them. Other work doesn't disturb it.
"""

import argparse
import ctypes
import gc
import re
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import shardwright as sw
from benchmarks.launch import launch
from benchmarks.live import local_bytes
from benchmarks.models import llama, tokens

LARGE = {"hidden": 1024, "mlp": 4096, "layers": 10, "heads": 16, "kv_heads": 8, "vocabulary": 8192}
SMALL = LARGE | {"hidden": 64, "mlp": 64, "layers": 1, "vocabulary": 64}
RECIPES = ("fsdp", "tensor")  # whole rows are one stretch of a file, and columns touch all of a tensor's pages
MOST = 1.25
MIB = 1 << 20


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def load(sizes: dict[str, int], folder: Path, recipe: str) -> tuple[int, int]:
    """The peak's growth, and this rank's share."""
    with torch.device("meta"):
        model = llama(**sizes)
    ids = tokens(llama(**SMALL), dist.get_world_size(), 8)
    options = {"recipe": {recipe: "all"}, "mesh": sw.Mesh(all=dist.get_world_size()), "weights": folder}
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the load could hide in memory that was freed earlier
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident("VmRSS")
    model = sw.parallelize(model, kwargs=ids, **options)
    return resident("VmHWM") - before, local_bytes(model)


def measure(folder: Path, recipe: str) -> tuple[int, int]:
    load(SMALL, folder / "small", recipe)  # so that what PyTorch imports on first use is not counted
    return load(LARGE, folder / "large", recipe)


def save(sizes: dict[str, int], folder: Path) -> list[int]:
    """Each tensor's bytes."""
    model = llama(**sizes)
    model.save_pretrained(folder)
    return [parameter.nbytes for parameter in model.parameters()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4], choices=[1, 2, 4, 8])
    args = parser.parse_args()
    met = True
    with tempfile.TemporaryDirectory() as name:
        save(SMALL, Path(name, "small"))
        tensors = save(LARGE, Path(name, "large"))
        print(f"The model has {sum(tensors) / MIB:.0f} MiB, and its largest tensor {max(tensors) / MIB:.0f} MiB.\n")
        print("| ranks | recipe | each rank's peak, MiB | share + largest tensor, MiB | worst ratio |")
        print("| ---: | --- | --- | ---: | ---: |")
        for ranks in args.ranks:
            for recipe in RECIPES:
                peaks, shares = zip(*launch(measure, ranks, Path(name), recipe), strict=True)
                ratio = max(peak / (share + max(tensors)) for peak, share in zip(peaks, shares, strict=True))
                met &= ratio <= MOST
                each, bound = ", ".join(f"{peak / MIB:.0f}" for peak in peaks), (max(shares) + max(tensors)) / MIB
                print(f"| {ranks} | {recipe} | {each} | {bound:.0f} | {ratio:.2f} |", flush=True)
    print(f"\nTarget: a ratio of at most {MOST}.", "Met." if met else "Missed.")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
