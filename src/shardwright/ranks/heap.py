"""Let CPU ranks reuse one step's memory in the next, as PyTorch's allocator does for a GPU.

glibc returns large blocks to the system as they are freed, and each of their pages then faults again in every step.
"""

import ctypes
import functools
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h
NEVER = -1


@functools.cache
def keep_freed_memory() -> None:
    """For the whole process, unless its environment tunes the allocator itself."""
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ) or "malloc" in os.getenv("GLIBC_TUNABLES", "")
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, NEVER)
