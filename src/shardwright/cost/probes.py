"""Short benchmarks of a device and its links, run by all ranks at once so that they contend as in a step."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.comm.collectives import all_reduce
from shardwright.comm.group import Group
from shardwright.comm.pending import Pending, Traffic
from shardwright.cost.specs import Device, Host, Link

Action = Callable[[], object]

TRIALS = 3
TRIAL_SECONDS = 0.02  # an action is repeated to fill this
QUEUED = 20  # tiny messages, to time a GPU's latency
SLOW_SECONDS = 0.08  # messages stop growing once one takes this long, which outlasts a rate limiter's burst


class Ring(NamedTuple):
    """The ranks that this one sends to and receives from."""

    after: int
    before: int


class Sizes(NamedTuple):
    """Large enough to reach the sustained rates."""

    dtype: torch.dtype
    matrix_side: int
    tensor_bytes: int
    message_bytes: int


_SIZES = {
    "cpu": Sizes(torch.float32, 1024, 64 << 20, 16 << 20),
    "cuda": Sizes(torch.bfloat16, 8192, 256 << 20, 256 << 20),
}


class Probe:
    """Every figure is the slowest rank's, so all ranks take the same branches and get the same results."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group = group
        self._device = device
        self._sizes = _SIZES[device.type]

    def device(self, memory: int) -> Device:
        dtype, _, tensor_bytes, _ = self._sizes
        small = self._random(1)
        source, target = torch.ones(2, tensor_bytes // dtype.itemsize, dtype=dtype, device=self._device)
        two_sweeps, launch = self._seconds(
            # More than the caches hold. Nothing is allocated, as a step reuses its memory.
            lambda: target.copy_(source).mul_(2),
            lambda: torch.ops.aten.add.Tensor(small, small),
        )
        wide = None if dtype == torch.float32 else self.flops(dtype=torch.float32)
        return Device(self.flops(), memory, 4 * tensor_bytes / two_sweeps, launch, wide)

    def host(self, memory: int) -> Host:
        """Of a GPU."""
        on_device = self._bytes(self._sizes.message_bytes)
        pinned = torch.empty(on_device.shape, dtype=on_device.dtype, device="cpu", pin_memory=True)
        [seconds] = self._seconds(lambda: on_device.copy_(pinned, non_blocking=True))
        return Host(memory, on_device.nbytes / seconds)

    def flops(self, trials: int = TRIALS, dtype: torch.dtype | None = None) -> float:
        """As in a step: a product in both directions, with weights that come from memory."""
        side = self._sizes.matrix_side
        x, weights = self._random(side // 4, side).to(dtype), self._random(4, side, side).to(dtype)
        [seconds] = self._seconds(lambda: [(y := x @ w.T, y @ w, y.T @ x) for w in weights], trials=trials)
        return 6 * side**3 / seconds

    def link(self, ring: Ring) -> Link:
        message, seconds = self._large_message(ring)
        matrix = self._random(self._sizes.matrix_side // 4, self._sizes.matrix_side // 4)
        [product] = self._seconds(lambda: matrix @ matrix, trials=1)

        def compute() -> None:
            for _ in range(1 + int(seconds / product)):
                matrix @ matrix

        def both() -> None:
            pending = self._shift(message, ring)
            compute()
            pending.wait()

        rounds = self._rounds([partial(self._send, message, ring), compute, both], 3 if seconds > TRIAL_SECONDS else 7)
        sending = min(alone for alone, _, _ in rounds)
        # A difference of times holds only within a round, as a device's speed drifts.
        hidden = statistics.median(
            (sending + computing - together) / min(sending, computing) for _, computing, together in rounds
        )
        return Link(message.nbytes / sending, self.latency(ring), min(max(hidden, 0.0), 1.0))

    def bandwidth(self, ring: Ring) -> float:
        """A quick, rough form of `link`."""
        message, seconds = self._large_message(ring)
        return message.nbytes / seconds

    def latency(self, ring: Ring, trials: int = TRIALS) -> float:
        send = partial(self._send, self._bytes(4), ring)
        if self._device.type != "cpu":
            return self._seconds_on_device(send)
        # A CPU sends with the core that computes. In a step its caches are cold, and the ranks are a little apart.
        side = self._sizes.matrix_side
        x, weights = self._random(side // 8, side), self._random(4, side, side)

        def send_after_product(weight: Tensor) -> float:
            x @ weight
            start = time.perf_counter()
            send()
            return time.perf_counter() - start

        means = [statistics.mean(map(send_after_product, [*weights] * 4)) for _ in range(trials)]
        # A rank that is always early waits for the other's products, which are priced already.
        return -self._slowest(-min(means))

    def _seconds_on_device(self, action: Action) -> float:
        """Without Python's time, which a step hides too: the calls are queued while products keep the device busy."""
        matrix = self._random(self._sizes.matrix_side, self._sizes.matrix_side)
        issuing, product = self._seconds(action, lambda: matrix @ matrix, trials=1)
        trials = []
        for _ in range(TRIALS):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            for _ in range(1 + int(2 * QUEUED * issuing / product)):
                matrix @ matrix
            action()  # the ranks' products end at different times
            start.record()
            for _ in range(QUEUED):
                action()
            end.record()
            end.synchronize()
            trials.append(self._slowest(start.elapsed_time(end) / 1e3 / QUEUED))
        return min(trials)

    def _large_message(self, ring: Ring) -> tuple[Tensor, float]:
        """The message to time a link with, and its time. It grows by steps, because the link may be very slow."""
        message = self._bytes(64 << 10)
        while True:
            seconds = min(self._trial(partial(self._send, message, ring), 1) for _ in range(2))
            if seconds > SLOW_SECONDS or message.nbytes >= self._sizes.message_bytes:
                return message, seconds
            message = self._bytes(2 * message.nbytes)

    def _send(self, message: Tensor, ring: Ring) -> None:
        self._shift(message, ring).wait()

    def _shift(self, message: Tensor, ring: Ring) -> Pending[Tensor]:
        incoming = torch.empty_like(message)
        traffic = Traffic("permute", self._group, message.nbytes)
        start = partial(self._group.exchange, {ring.after: message}, {ring.before: incoming})
        return Pending(traffic, start, lambda: incoming)

    def _seconds(self, *actions: Action, trials: int = TRIALS) -> list[float]:
        """Each action's best time. Noise only adds time and comes in bursts, so the actions take turns."""
        return [min(times) for times in zip(*self._rounds(actions, trials), strict=True)]

    def _rounds(self, actions: Sequence[Action], count: int) -> list[list[float]]:
        repeats = [min(1 + int(TRIAL_SECONDS / self._trial(action, 1)), 1000) for action in actions]
        return [list(map(self._trial, actions, repeats)) for _ in range(count)]

    def _trial(self, action: Action, repeats: int) -> float:
        self._slowest(0.0)  # start together
        start = time.perf_counter()
        for _ in range(repeats):
            action()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return self._slowest(time.perf_counter() - start) / repeats

    def _slowest(self, seconds: float) -> float:
        mine = torch.tensor([seconds], dtype=torch.float64, device=self._device)
        return all_reduce(self._group, mine, "max").wait().item()

    def _bytes(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.uint8, device=self._device)

    def _random(self, *shape: int) -> Tensor:
        """GPUs multiply constant matrices faster than real ones. The user's random state is left alone."""
        generator = torch.Generator(self._device)
        return torch.randn(shape, generator=generator, dtype=self._sizes.dtype, device=self._device)
