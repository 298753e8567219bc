"""Run a function on fresh one-thread ranks, on loopback or on two hosts with a slow link between them."""

import contextlib
import functools
import importlib
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result")
ROOT = Path(__file__).parents[1]


class RankFailed(RuntimeError):
    pass


class Network(NamedTuple):
    address: str  # of the first host
    interface: str
    prefixes: list[list[str]]  # what puts a command on each host


def launch(
    function: Callable[..., Result],
    ranks: int,
    *args: Any,
    link: str | None = None,
    gpus: int = 0,
    timeout: float = 900,
) -> list[Result]:
    """Each rank's `function(*args)`, called once the process group has started.

    The function is a module-level one, and its arguments and result are plain data. With a `link` such as "2gbit", the
    ranks are shared between two network namespaces, which takes root and iproute2. With `gpus`, they use NCCL
    on that many, and otherwise gloo.
    """
    if link and ranks % 2:
        raise ValueError(f"Two hosts need an even number of ranks, not {ranks}.")
    module = sys.modules[function.__module__].__spec__
    if module is None:
        raise ValueError(f"The ranks can't import {function.__name__}. Start its module with `python -m`.")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "job").write_bytes(pickle.dumps((module.name, function.__qualname__, args, gpus)))
        network = stack.enter_context(two_hosts(link)) if link else Network("127.0.0.1", "lo", [[]])
        per_host = ranks // len(network.prefixes)
        shared = os.environ | {
            "MASTER_ADDR": network.address,
            "MASTER_PORT": str(_free_port()),
            "GLOO_SOCKET_IFNAME": network.interface,
            "OMP_NUM_THREADS": "1",
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(per_host),
        }
        processes = []
        for rank in range(ranks):
            command = [*network.prefixes[rank // per_host], sys.executable, "-m", __spec__.name, str(folder)]
            env = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank % per_host)}
            if 0 < gpus < ranks:  # NCCL lets ranks share a GPU only if it takes them for different hosts
                env |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": network.interface, "NCCL_IB_DISABLE": "1"}
            log = stack.enter_context((folder / f"log{rank}").open("w"))
            processes.append(subprocess.Popen(command, env=env, cwd=ROOT, stdout=log, stderr=log))
            stack.callback(processes[-1].wait)
            stack.callback(processes[-1].kill)
        _await(processes, folder, timeout)
        return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(ranks)]


def _await(processes: list[subprocess.Popen[bytes]], folder: Path, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while (codes := [process.poll() for process in processes]) != [0] * len(processes):
        for rank, code in enumerate(codes):
            if code:
                raise RankFailed(f"Rank {rank} exited with {code}:\n{(folder / f'log{rank}').read_text()[-4000:]}")
        if time.monotonic() > deadline:
            raise RankFailed(
                f"The ranks were still running after {timeout} s:\n{(folder / 'log0').read_text()[-4000:]}"
            )
        time.sleep(0.2)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def two_hosts(link: str) -> Iterator[Network]:
    """Two network namespaces, joined by a link of that rate. It exits if they can't be made."""
    names = [f"shardwright{os.getpid()}-{host}" for host in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            _configure(f"ip netns add {name}")
            stack.callback(_configure, f"ip netns delete {name}")
        _configure(f"ip link add eth0 netns {names[0]} type veth peer name eth0 netns {names[1]}")
        for host, name in enumerate(names):
            _configure(f"ip -n {name} addr add 10.77.0.{host + 1}/24 dev eth0")
            _configure(f"ip -n {name} link set lo up")
            _configure(f"ip -n {name} link set eth0 up")
            _configure(f"tc -n {name} qdisc add dev eth0 root tbf rate {link} burst 256kb latency 100ms")
        yield Network("10.77.0.1", "eth0", [["ip", "netns", "exec", name] for name in names])


def _configure(command: str) -> None:
    try:
        subprocess.run(command.split(), check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"`{command}` failed. A link needs root, iproute2 and a rate such as 2gbit.") from error


def _run_rank(folder: Path) -> None:
    import torch
    import torch.distributed as dist

    module, name, args, gpus = pickle.loads((folder / "job").read_bytes())
    function = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl" if gpus else "gloo")
    (folder / f"result{dist.get_rank()}").write_bytes(pickle.dumps(function(*args)))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _run_rank(Path(sys.argv[1]))
