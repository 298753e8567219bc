"""The cluster that the running ranks make up: measured once, then read from a cache."""

import contextlib
import dataclasses
import hashlib
import itertools
import math
import os
import socket
from decimal import ROUND_DOWN, Context
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardwright.comm.group import Group
from shardwright.cost.hardware import device_memory, device_name, host_memory
from shardwright.cost.probes import Probe, Ring
from shardwright.cost.specs import Device, Host, Link, Specs
from shardwright.errors import ShardwrightError

Value = TypeVar("Value")
Figures = TypeVar("Figures", Device, Link, Host)

CACHE_VERSION = 6  # raise it when the probes change
NOISE = 1.5  # a rate within this factor of the cached one is noise
LATENCY_NOISE = 3.0  # a busy core can make a latency twenty times as long, while its rates hardly show it
_confirmed: set[Specs] = set()  # by this process, whose plans then all start from the same figures


def measure_ranks(process_group: dist.ProcessGroup | None, refresh: bool) -> Specs:
    return _measure(*_group_and_device(process_group), refresh)


def measure_alone() -> Specs:
    """This process's CPU, without a word to other ranks."""
    return _measure(Group((), size=1, index=0), torch.device("cpu"), refresh=False)


def _measure(group: Group, device: torch.device, refresh: bool) -> Specs:
    ranks_on_host, per_host = _host_layout(group)
    hosts, me = group.size // per_host, group.index
    first = me - me % per_host
    within_host = Ring(first + (me + 1) % per_host, first + (me - 1) % per_host)
    between_hosts = Ring((me + per_host) % group.size, (me - per_host) % group.size)
    sizes = device_memory(device, ranks_on_host), host_memory() * per_host // max(ranks_on_host, per_host)
    memory, of_host = (int(Context(prec=2, rounding=ROUND_DOWN).create_decimal(count)) for count in sizes)
    settings = torch.get_num_threads(), torch.backends.cuda.matmul.fp32_precision == "tf32"
    path = _cache_path(device_name(device), memory, of_host, *settings, ranks_on_host, hosts, per_host)
    probe = Probe(group, device)

    with torch.autocast(device.type, enabled=False):
        cached = _recall(path, hosts, per_host) if me == 0 and not refresh else None
        cached, is_confirmed = _from_first(group, (cached, cached in _confirmed))
        is_current = cached and (is_confirmed or not _was_busy(cached, probe, within_host, between_hosts))
        if cached and is_current and (not cached.network or _alike(cached.network, probe.bandwidth(between_hosts))):
            _confirmed.add(cached)
            return cached
        measured = _rounded(probe.device(memory))
        network = _rounded(probe.link(between_hosts)) if hosts > 1 else None
        # With one rank on a host nothing crosses its link, but a plan for more ranks needs some figure.
        unused = network or Link(measured.memory_bandwidth, measured.launch, overlap=0.0)
        link = _rounded(probe.link(within_host)) if per_host > 1 else unused
        host = None if device.type == "cpu" else _rounded(probe.host(of_host))

    cluster = Specs(hosts, per_host, measured, link, network, host)
    if me == 0:
        _remember(path, cluster)
        _confirmed.add(cluster)
    return _from_first(group, cluster)  # the ranks' memories may differ


def _was_busy(cached: Specs, probe: Probe, within_host: Ring, between_hosts: Ring) -> bool:
    """Whether the machine is now far faster. Such a measurement must not sway every later plan."""
    links = [(cached.link, within_host)] * (cached.devices_per_host > 1) + [(cached.network, between_hosts)]
    return probe.flops(trials=1) > NOISE * cached.device.flops or any(
        link and link.latency > LATENCY_NOISE * probe.latency(ring, trials=1) for link, ring in links
    )


def _group_and_device(process_group: dist.ProcessGroup | None) -> tuple[Group, torch.device]:
    if not dist.is_initialized():
        return Group((), size=1, index=0), torch.device("cpu")
    process_group = dist.group.WORLD if process_group is None else process_group
    if not isinstance(process_group, dist.ProcessGroup):
        raise ShardwrightError(
            f"Can't measure the group {process_group!r}. Pass a ProcessGroup that this rank is in, or none for all."
        )
    on_gpus = "nccl" in dist.get_backend_config(process_group) and torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpus else torch.device("cpu")
    return Group.of(process_group), device


def _host_layout(group: Group) -> tuple[int, int]:
    """How many ranks share this host's memory, and how many neighbours in the group share a host."""
    launched = int(os.environ.get("LOCAL_WORLD_SIZE") or 0) if group.process_group else 0
    host = socket.gethostname(), dist.get_rank() // launched if launched else 0
    hosts = _gather(group, host)
    # Unequal hosts count as several of the largest size that divides them all.
    return launched or hosts.count(host), math.gcd(*(len(list(run)) for _, run in itertools.groupby(hosts)))


def _gather(group: Group, value: Value) -> list[Value]:
    values = [value] * group.size
    if group.size > 1:
        dist.all_gather_object(values, value, group.process_group)
    return values


def _from_first(group: Group, value: Value) -> Value:
    return _gather(group, value)[0]


def _alike(link: Link, bandwidth: float) -> bool:
    return 1 / NOISE < link.bandwidth / bandwidth < NOISE


def _rounded(figures: Figures) -> Figures:
    """Keep two digits: the rest is noise, which should not sway a plan."""
    floats: dict[str, Any] = {key: float(f"{x:.2g}") for key, x in vars(figures).items() if isinstance(x, float)}
    return dataclasses.replace(figures, **floats)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shardwright")


def _cache_path(*setup: object) -> Path:
    key = hashlib.sha256(repr((CACHE_VERSION, torch.__version__, *setup)).encode()).hexdigest()[:16]
    return cache_folder() / f"cluster-{key}.toml"


def _recall(path: Path, hosts: int, per_host: int) -> Specs | None:
    try:
        cluster = Specs.load(path)
    except ShardwrightError:
        return None
    fits = (cluster.hosts, cluster.devices_per_host, cluster.network is None) == (hosts, per_host, hosts == 1)
    return cluster if fits else None


def _remember(path: Path, cluster: Specs) -> None:
    with contextlib.suppress(OSError, ShardwrightError):
        path.parent.mkdir(parents=True, exist_ok=True)
        cluster.save(path)
