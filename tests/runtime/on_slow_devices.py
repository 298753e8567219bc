"""Runs a script as if arithmetic were slow. On the measured machine a tiny model is not worth splitting."""

import os
import runpy
import sys
from unittest import mock

import shardwright as sw
from shardwright.cost.specs import Device, Link

if __name__ == "__main__":
    ranks, per_host, link = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"]), Link(1e11, 1e-8)
    cluster = sw.Cluster(ranks // per_host, per_host, Device(1e8, 1 << 40, 1e11), link, link)
    del sys.argv[0]
    with mock.patch.object(sw.Cluster, "measure", return_value=cluster):
        runpy.run_path(sys.argv[0])
