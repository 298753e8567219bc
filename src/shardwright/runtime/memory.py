"""What a rank says when its device runs out of memory."""

import contextlib
from collections.abc import Iterator

import torch

from shardwright.errors import ShardwrightError
from shardwright.formatting import size
from shardwright.search.summary import Summary


class OutOfMemoryError(ShardwrightError, torch.OutOfMemoryError):
    """Also PyTorch's own error, with its words, for code that retries with a smaller batch."""


@contextlib.contextmanager
def explaining_memory(summary: Summary, device: torch.device) -> Iterator[None]:
    """For the code that runs a plan."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        if isinstance(error, ShardwrightError) or device.type != "cuda":
            raise
        forecast, (free, total) = sum(summary.figures.memory.values()), torch.cuda.mem_get_info(device)
        used, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
        outside = total - free - reserved
        lower = 0.9 * min(forecast, total - outside)
        raise OutOfMemoryError(
            f"{device} ran out of memory. The plan forecast a peak of {size(forecast)} for the example batch. "
            f"Of the device's {size(total)}, tensors had reached {size(torch.cuda.max_memory_allocated(device))} and "
            f"now hold {size(used)}, the allocator keeps {size(reserved - used)} more, and CUDA, NCCL and other "
            f"processes take {size(outside)}. Pass memory='{int(lower) >> 20}MiB' or less to parallelize, with the "
            f"largest batch as the example, or use a smaller batch. PyTorch said: {error}"
        ) from error
