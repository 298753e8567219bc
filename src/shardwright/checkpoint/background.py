"""Finish a save on a thread, while training goes on. Its failure is raised by the next save, or at the job's end."""

import copy
import functools
import os
import sys
import threading
import traceback
import uuid
import weakref
from collections.abc import Callable
from concurrent.futures import Future

import torch.distributed as dist

from shardwright.errors import ShardwrightError
from shardwright.ranks.control import Control
from shardwright.ranks.threads import gloo_in_background
from shardwright.ranks.world import World

_channels: "weakref.WeakKeyDictionary[Control, Control]" = weakref.WeakKeyDictionary()  # by the script's own
_unsettled: dict[Control, "_Save"] = {}


class _Save(Future[None]):
    is_known = False  # to the script, how it ended

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error, self.is_known = super().exception(timeout), True
        return error

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error

    def raise_if_unknown(self) -> None:
        if not self.is_known:
            self.result()


def beside(world: World) -> World:
    """With all ranks. The same ranks on a channel of their own, which also outlives the script's process group."""
    if world.size > 1 and (world.control not in _channels or _channels[world.control].ending):
        name = world.from_first(lambda: f"shardwright/{uuid.uuid4().hex}")
        store = dist.PrefixStore(name, dist.group.WORLD.get_group_store())  # type: ignore[union-attr]
        with gloo_in_background(world.device):
            _channels[world.control] = Control(world.ranks, store, world.control.seconds)
    twin = copy.copy(world)
    twin.control = _channels.get(world.control) or Control(world.ranks, None, world.control.seconds)
    return twin


def start(world: World, finish: Callable[[], None], what: str) -> Future[None]:
    def run() -> None:
        try:
            finish()
        except BaseException as cause:
            error = ShardwrightError(f"The background save to {what} failed. {cause}")
            error.__cause__ = cause
            save.set_exception(error)
        else:
            save.set_result(None)

    _settle_at_exit()
    save = _unsettled[world.control] = _Save()
    save.set_running_or_notify_cancel()
    threading.Thread(target=run, name="shardwright-save").start()
    return save


def settle(world: World) -> None:
    """With all ranks. Wait for their last save. Unless each has seen its failure, all raise it."""
    if save := _unsettled.pop(world.control, None):
        world.together(save.raise_if_unknown)


@functools.cache
def _settle_at_exit() -> None:
    def check() -> None:
        try:
            for save in _unsettled.values():
                save.raise_if_unknown()
        except ShardwrightError:
            traceback.print_exc()
            sys.stdout.flush()
            os._exit(1)  # an exception would leave the exit status at 0

    threading._register_atexit(check)  # type: ignore[attr-defined]  # unlike atexit's, also in a child process
