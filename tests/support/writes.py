"""Stop a program at each of its writes in turn."""

import contextlib
import errno
import os
import pickle
import shutil
from unittest import mock

import torch

from shardwright.checkpoint import export

CHANGES = ("fsync", "link", "mkdir", "rename", "replace", "rmdir", "symlink", "unlink")
WRITES = [*((os, name) for name in CHANGES), (torch, "save"), (pickle, "dump"), (export, "save_file")]


@contextlib.contextmanager
def before_each_write(action):
    """`action` gets the write's number. Yields a list that grows with each."""
    made, busy = [], []

    def watched(write):
        def call(*args, **kwargs):
            if not busy:
                made.append(write)
                busy.append(True)
                try:
                    action(len(made) - 1)
                finally:
                    busy.clear()
            return write(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(os, "fsync", lambda file: None))  # slow, and only for power cuts
        for module, name in WRITES:
            stack.enter_context(mock.patch.object(module, name, watched(getattr(module, name))))
        yield made


def failing_write(number):
    def fail(index):
        if index == number:
            raise OSError(errno.ENOSPC, "disk full")

    return before_each_write(fail)


def copying_at_each_write(folder, copies):
    """Each copy is what a kill at that moment would leave."""
    return before_each_write(lambda index: shutil.copytree(folder, copies / f"{index:03}", symlinks=True))
