"""Start ranks on this machine with torchrun's environment, but report a failure once and in one line."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

from shardwright.errors import ShardwrightError

LOOPBACK = "127.0.0.1"


def launch(ranks: int, function: Callable[[], str]) -> str:
    """Call a picklable function on every rank. Return rank 0's result, or raise the first refusal."""
    # Forking from a server imports PyTorch once rather than once a rank.
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload(["shardwright", "torch._dynamo"])
    store = dist.TCPStore(LOOPBACK, 0, is_master=True, wait_for_workers=False)
    environment = {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks)),
        **os.environ,
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # or rank 0 would open a store of its own
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
    }
    processes, waiting, results = [], dict[Any, int](), {}
    try:
        for rank in range(ranks):
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_serve, args=(rank, environment, function, theirs))
            process.start()
            theirs.close()
            processes.append(process)
            waiting[ours] = rank
        while waiting:
            # A death comes first, since it explains what the other ranks report.
            replies = {waiting[pipe]: _receive(pipe, processes[waiting[pipe]], waiting[pipe]) for pipe in wait(waiting)}
            for reply in replies.values():
                if isinstance(reply, ShardwrightError):
                    raise reply
            results.update(replies)
            waiting = {pipe: rank for pipe, rank in waiting.items() if rank not in results}
        return results[0]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _receive(pipe: Any, process: Any, rank: int) -> Any:
    try:
        return pipe.recv()
    except EOFError:
        process.join()
        raise ShardwrightError(
            f"Rank {rank} died with the exit code {process.exitcode}. If memory ran out, use fewer ranks or layers."
        ) from None


def _serve(rank: int, environment: dict[str, str], function: Callable[[], str], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the launcher ends the ranks
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    try:
        pipe.send(function())
    except ShardwrightError as error:
        pipe.send(ShardwrightError(str(error)))
    # Leaving now would break the connections of ranks that are still at work.
    wait([multiprocessing.parent_process().sentinel])  # type: ignore[union-attr]
