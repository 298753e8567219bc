"""The machines that a plan is for: from a file, a preset or a measurement."""

import dataclasses

from torch.distributed import ProcessGroup

from shardwright.cost.cluster_file import preset_path
from shardwright.cost.measure import measure_ranks
from shardwright.cost.specs import Specs, parse_count


class Cluster(Specs):
    """Equal hosts of equal devices, joined by `link` within a host and by `network` between hosts."""

    @staticmethod
    def preset(name: str, hosts: int = 1, devices_per_host: int | None = None) -> "Cluster":
        """Hosts of eight GPUs, by default: "a100", "h100", "h100-96gb", "h200", "b200", "l40s" or "rtx4090"."""
        own = Cluster.load(preset_path(name))
        each = own.devices_per_host if devices_per_host is None else parse_count(devices_per_host, "devices_per_host")
        return dataclasses.replace(own, hosts=parse_count(hosts, "hosts"), devices_per_host=each)

    @staticmethod
    def measure(group: ProcessGroup | None = None, *, refresh: bool = False) -> "Cluster":
        """Time the ranks of `group`, by default all, or recall how they were timed before unless `refresh` is set.

        Every rank of the group must call this, and all get the same answer. With no process group it times one CPU.
        """
        return Cluster(**vars(measure_ranks(group, refresh)))
