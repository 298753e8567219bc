"""Run initialisers again on a blank copy of a model: on `meta` to count their writes, and on the CPU for values."""

import contextlib
import functools
import zlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.capture.state import plain_tensors
from shardwright.checkpoint.builders import Step
from shardwright.checkpoint.deferred import Deferred, Deferring
from shardwright.checkpoint.history import Call, Place
from shardwright.errors import refusing

Values = Tensor | Deferred
Slot = tuple[nn.Module, str]
Run = tuple[Step, str, tuple[tuple[Slot, str], ...]]  # with its seed's key, and the slots that are tied to each name


class Replay:
    def __init__(self, unset: Iterable[Place], seed: int) -> None:
        self._unset, self._seed = {place.slot for place in unset}, seed
        self._count = functools.cache(self._counted)
        self._fill = functools.lru_cache(1)(self._filled)

    def writes(self, places: list[Place], calls: list[Call]) -> int:
        count = 0
        for step in (call.step for call in calls if call.step.runs_on_meta):
            counts = self._count(step)
            is_new, writes = next((counts[place.slot] for place in places if place.slot in counts), (False, 0))
            count = writes + (0 if is_new else count)
        return count

    def values(self, places: list[Place], calls: list[Call], stack: int | None = None) -> Values | None:
        """Of the tensor that was made at the first place, unless the calls leave some of it unwritten.

        The layers of the module at the depth `stack` are copies, so below it they all draw the same numbers.
        """
        place, *others = places
        *path, name = place.parts
        shared = path if stack is None else path[: stack + 1] + path[stack + 2 :]
        keys = (f"{shared if call.depth > (stack or 0) else path}{index}" for index, call in enumerate(calls))
        ties = (tuple((other.slot, name) for other in others if other.since < call.moment) for call in calls)
        runs = tuple(zip((call.step for call in calls), keys, ties, strict=True))
        fill = functools.partial(self._fill, place.inwards[-1], runs)
        # What nothing writes keeps its filling. Integers have no NaN to show that, so they are filled twice.
        first = fill(0)[name]
        return first if is_complete(first, first if place.tensor.is_floating_point() else fill(1)[name]) else None

    @contextlib.contextmanager
    def drawing(self, device: str, key: str = "") -> Iterator[None]:
        # A default device is also forced on `out=`, which may be on meta.
        default = contextlib.nullcontext() if torch.get_default_device().type == device else torch.device(device)
        with torch.no_grad(), torch.random.fork_rng(devices=[]), default:
            torch.default_generator.manual_seed(hash((self._seed, zlib.crc32(key.encode()))) % 2**63)
            yield

    def _counted(self, step: Step) -> dict[Slot, tuple[bool, int]]:
        """For each tensor, whether the step puts a new one in its place, and how often it writes it."""
        before = {
            (module, name): (tensor, torch_private.version(tensor))
            for module in (step.arguments or (step.owner,))[0].modules()
            for name, tensor in _own_tensors(module).items()
        }
        with self.drawing("meta"), _explaining(step):
            step.run()
        counts = {}
        for slot, (tensor, version) in before.items():
            now = getattr(*slot)
            counts[slot] = now is not tensor, torch_private.version(now) - (version if now is tensor else 0)
            setattr(*slot, tensor)
        return counts

    def _filled(self, module: nn.Module, runs: tuple[Run, ...], marker: int) -> dict[str, Values]:
        """Only this module's tensors are real, so enclosing modules' initialisers cost nothing for the others."""
        blanks = {name: x for name, x in _own_tensors(module).items() if (module, name) in self._unset}
        with self.drawing("cpu"), contextlib.ExitStack() as undo:
            reals = {name: like(blank, "cpu") for name, blank in blanks.items()}
            deferring = Deferring(x if x.is_floating_point() else x.fill_(marker) for x in reals.values())
            for name in blanks:
                setattr(module, name, reals[name])
                undo.callback(setattr, module, name, blanks[name])
            for step, key, ties in runs:
                for slot, name in ties:
                    setattr(*slot, getattr(module, name))
                    undo.callback(setattr, *slot, blanks[name])
                with self.drawing("cpu", key), _explaining(step):
                    deferring.run(step.run)
            return {name: deferring.result(getattr(module, name)) for name in blanks}


def is_complete(value: Values, again: Values) -> bool:
    return isinstance(value, Deferred) or (not value.is_meta and torch.equal(value, again[...]))


def like(tensor: Tensor, device: str) -> Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def _explaining(step: Step) -> contextlib.AbstractContextManager[None]:
    return refusing(f"{type(step.owner).__name__}.{step.method} failed", "Build the model on the CPU.")


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    parameters, buffers = torch_private.own_tensors(module)
    return {name: x for name, x in (*parameters.items(), *buffers.items()) if x is not None} | plain_tensors(module)
