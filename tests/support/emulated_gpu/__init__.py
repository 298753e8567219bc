"""An H100 for a CPU build of PyTorch, in name: ordinary tensors on the device "cuda", with the CPU's numbers.

Libraries take their CUDA branches on it, and autocast and autograd treat it as a GPU. It says nothing of streams, of
speed, or of what CUDA's own kernels compute. A process that uses it must call `plug_in` before it imports torch.
"""

import ctypes
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")
TORCH = Path(importlib.util.find_spec("torch").origin).parent
IS_POSSIBLE = sys.platform == "linux" and not (TORCH / "lib" / "libtorch_cuda.so").exists()
NEEDS = "the emulated GPU needs Linux and a build of PyTorch without CUDA"


def plug_in():
    assert IS_POSSIBLE, NEEDS
    assert "torch" not in sys.modules, "PyTorch looks for its devices once"
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ["USE_HUB_KERNELS"] = "0"  # on CUDA, transformers would download some and put them in the model
    sys.modules["bitsandbytes"] = None  # which peft imports if it can, and which needs a real driver
    library = ctypes.PyDLL(str(built()))
    from tests.support.emulated_gpu import driver, kernels

    kernels.register()
    library.borrow_kernels()
    library.borrow_collectives()
    driver.install(library)


def serve_as_rank(*args):
    """Of a pool, with gloo under NCCL's name."""
    plug_in()
    import torch.distributed as dist

    from shardwright.cost import probes
    from tests.support import pool

    probes._SIZES["cuda"], probes.TRIAL_SECONDS = probes.Sizes(probes._SIZES["cuda"].dtype, 64, 1 << 16, 1 << 17), 0
    dist.get_backend, dist.get_backend_config = (lambda group=None: "nccl"), (lambda group=None: "cuda:nccl")
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # or it tells DDP that each rank's GPU has the rank's number
    pool._serve(*args)


def built():
    """Compiled once for each source and version of PyTorch."""
    digest = hashlib.sha256(SOURCE.read_bytes() + f"{TORCH} {importlib.metadata.version('torch')}".encode())
    path = Path(__file__).with_name("__pycache__") / f"device-{digest.hexdigest()[:16]}.so"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            new, libraries = Path(folder, path.name), TORCH / "lib"
            compiling = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", f"-I{TORCH / 'include'}", SOURCE, "-o", new]
            linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-ltorch_cpu", "-lc10"]
            subprocess.run([*compiling, *linking], check=True)
            os.replace(new, path)
    return path
