"""The machines that a plan is for: from a file, a preset or a measurement."""

import dataclasses

from torch.distributed import ProcessGroup

from shardwright.cost.cluster_file import preset_path
from shardwright.cost.measure import measure_ranks
from shardwright.cost.specs import Specs, parse_count


class Cluster(Specs):
    """Equal hosts of equal devices, joined by `link` within a host and by `network` between hosts."""

    @staticmethod
    def preset(name: str, hosts: int = 1) -> "Cluster":
        """Hosts of eight GPUs each: "a100", "h100", "h100-96gb", "h200" or "b200"."""
        return dataclasses.replace(Cluster.load(preset_path(name)), hosts=parse_count(hosts, "hosts"))

    @staticmethod
    def measure(group: ProcessGroup | None = None, *, refresh: bool = False) -> "Cluster":
        """Time the ranks of `group`, by default all, or recall how they were timed before unless `refresh` is set.

        Every rank of the group must call this, and all get the same answer. With no process group it times one CPU.
        """
        return Cluster(**vars(measure_ranks(group, refresh)))
