"""Seconds for operators, collectives and reshards, for one mesh on one cluster."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from shardwright.comm.pending import Traffic
from shardwright.cost.cluster import Cluster
from shardwright.cost.specs import Link
from shardwright.cost.update import UPDATE_PASSES
from shardwright.graph.ir import Value, is_view
from shardwright.graph.model import as_stored, fork, parameter
from shardwright.layout.layout import largest_share, splits
from shardwright.layout.mesh import Mesh, coordinates
from shardwright.layout.reshard import Step
from shardwright.rules.strategy import Share

BUCKET_LATENCIES = 4  # a bucket is full when sending it takes so many times the latency


class Price(NamedTuple):
    """Of a reshard: the seconds are `latency + bytes * (sending + copying)`, in bytes of the whole tensor."""

    latency: float = 0.0
    packing: float = 0.0  # seconds more for each tensor of a bucket, however small it is
    sending: float = 0.0
    copying: float = 0.0
    overlap: float = 1.0


class Work(NamedTuple):
    forward: float
    backward: float
    exchanging: float  # what an implementation's own collectives add to those two


class Prices:
    def __init__(self, cluster: Cluster, mesh: Mesh, density: float = 1.0) -> None:
        """`density` is the share of each operator's tokens that are real."""
        self.cluster, self.mesh, self.device, self.density = cluster, mesh, cluster.device, density
        self.link = functools.cache(self._link)
        self.step = functools.cache(self._step)

    def _link(self, axes: tuple[int, ...], all_to_all: bool = False) -> Link:
        """The one link that stands for all that a group crosses."""
        cluster, ranks = self.cluster, math.prod(self.mesh.shape[axis] for axis in axes)
        first_host = (coordinates(self.mesh, rank) for rank in range(min(cluster.devices_per_host, self.mesh.size)))
        neighbours = sum(not any(c for a, c in enumerate(place) if a not in axes) for place in first_host)
        if neighbours >= ranks or cluster.network is None:
            return cluster.link
        if neighbours == 1:
            return cluster.network
        # Rings leave a host through all its members' ports at once; an all-to-all sends each piece directly.
        ports = (ranks - 1) / (ranks - neighbours) if all_to_all else neighbours
        latency = (cluster.network.latency + (neighbours - 1) * cluster.link.latency) / neighbours
        return Link(min(cluster.link.bandwidth, ports * cluster.network.bandwidth), latency, cluster.network.overlap)

    def is_within_host(self, axes: tuple[int, ...]) -> bool:
        return self.link(axes) is self.cluster.link

    def _latency(self, kind: str, axes: tuple[int, ...]) -> float:
        ranks = math.prod(self.mesh.shape[axis] for axis in axes)
        hops = 1 if kind in ("permute", "send") else min(ranks - 1, 4 * math.log2(ranks))  # large groups use trees
        return hops * (2 if kind == "all_reduce" and ranks > 2 else 1) * self.link(axes).latency

    def axes(self, traffic: Traffic) -> tuple[int, ...]:
        return tuple(self.mesh.names.index(name) for name in traffic.group.axes)

    def transfer(self, traffic: Traffic) -> float:
        axes = self.axes(traffic)
        return (
            self._latency(traffic.kind, axes) + traffic.bytes / self.link(axes, traffic.kind == "all_to_all").bandwidth
        )

    def flops_per_byte(self, axes: tuple[int, ...]) -> float:
        return self.device.flops / self.link(axes).bandwidth

    def bucket_bytes(self, step: Step) -> float:
        return BUCKET_LATENCIES * self._latency(step.kind, step.axes) * self.link(step.axes).bandwidth

    def _step(self, step: Step) -> Price:
        before, after = largest_share(step.source, self.mesh), largest_share(step.target, self.mesh)
        moved = set(splits(step.source)) ^ set(splits(step.target))
        packs = any(split.dim or split.outer > self.mesh.size for split in moved)
        passes = {"slice": after, "all_reduce": before}.get(step.kind, before + after) + packs * max(before, after)
        copying = passes / self.device.memory_bandwidth
        if not step.communicates:
            return Price(copying=copying)
        link = self.link(step.axes, step.kind == "all_to_all")
        sending = step.sent_share(self.mesh) / link.bandwidth
        # The host views or allocates each tensor's shards. An all-reduce has none.
        packing = 0.0 if step.kind == "all_reduce" else self.device.launch
        return Price(self._latency(step.kind, step.axes), packing, sending, copying, link.overlap)

    def path(self, steps: Sequence[Step]) -> Price:
        latency, packing, sending, copying, overlaps = zip(Price(), *map(self.step, steps), strict=True)
        return Price(sum(latency), sum(packing), sum(sending), sum(copying), min(overlaps))

    def passes(self, total_bytes: float) -> float:
        return self.device.launch + total_bytes / self.device.memory_bandwidth

    def update(self, weight: Value, used_bytes: float) -> float:
        """Of a shard that has so many bytes in the type that it is used in."""
        stored = used_bytes * as_stored(weight).dtype.itemsize / weight.dtype.itemsize
        casts = 2 * (stored + used_bytes) * (stored != used_bytes)
        return self.passes(UPDATE_PASSES * stored + casts) * weight.requires_grad

    def work(self, share: Share) -> Work:
        """An operator is bound by its arithmetic or by its memory traffic, and repeats that for each gradient."""
        node, rule = share.node, share.strategy.rule
        operands = [
            math.prod(shape) * v.dtype.itemsize for v, shape in zip(node.operands, share.operand_shapes, strict=True)
        ]
        results = sum(
            math.prod(shape) * v.dtype.itemsize for v, shape in zip(node.results, share.result_shapes, strict=True)
        )
        if node.op is parameter:
            return Work(0.0, self.update(node.result, results), 0.0)
        gradients = sum(v.requires_grad for v in node.operands) * any(v.requires_grad for v in node.results)
        if node.op is fork or is_view(node):
            # The gradient of a part is padded to the whole.
            return Work(0.0, gradients * self.passes(sum(operands)) * (results != sum(operands)), 0.0)
        if rule.looks_up:
            return Work(self.passes(2 * results), gradients * self.passes(2 * results + operands[0]), 0.0)
        sweeps = 2 if rule.eager and not rule.flops else 1  # a loss or a norm reads its input again
        narrowest = min((v.dtype.itemsize for v in node.operands if v.dtype.is_floating_point), default=4)
        arithmetic = rule.flops * share.strategy.work_share(self.mesh) / (self.device.rate(narrowest) * rule.rate)
        arithmetic *= self.density
        forward = max(self.device.launch + arithmetic, self.passes(sweeps * (sum(operands) + results)))
        phases = forward, forward * min(gradients, 2.5)
        exchanging = (
            self._exposed(*pair, rule.implementation.pipelined)
            for pair in zip(share.exchanges, phases, strict=True)
            if pair[1]
        )
        return Work(*phases, sum(exchanging))

    def _exposed(self, traffic: Sequence[Traffic], seconds: float, pipelined: bool) -> float:
        """Of a pipeline's transfers, those at its ends run under nothing."""
        counts = Counter(traffic)  # a ring over thousands of ranks sends only a few sizes
        times = {one: self.transfer(one) for one in counts}
        total = sum(count * times[one] for one, count in counts.items())
        copying = sum(count * self.passes(2 * one.bytes) for one, count in counts.items())
        overlap = self.link(self.axes(traffic[0])).overlap if pipelined and traffic else 0
        return copying + total - min(seconds, overlap * (total - max(times.values(), default=0)))
