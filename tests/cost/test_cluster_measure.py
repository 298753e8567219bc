"""Measuring and its cache. The figures depend on the machine, so none is compared with a time."""

import contextlib
import dataclasses
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shardwright.comm.group import Group
from shardwright.cost import probes
from shardwright.cost.cluster import Cluster
from shardwright.cost.hardware import cgroup_limits, device_memory
from shardwright.cost.specs import Device, Link
from shardwright.errors import ShardwrightError
from tests.ops.timeline import Calls, aten

CPU = torch.device("cpu")


@contextlib.contextmanager
def brief_probes(cache, **environment):
    with (
        mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache), **environment),
        mock.patch.dict(probes._SIZES, cpu=probes.Sizes(torch.float32, 128, 1 << 16, 1 << 17)),
        mock.patch.object(probes, "TRIAL_SECONDS", 0),
    ):
        yield


def plant(cache, flops=1e30, **changes):
    """Alter the one cached cluster, so that a hit can be told from a new measurement."""
    [path] = cache.glob("shardwright/*")
    cluster = dataclasses.replace(Cluster.load(path), device=Device(flops, 2, 3.0), **changes)
    cluster.save(path)
    return cluster


@pytest.fixture
def cache(tmp_path):
    with brief_probes(tmp_path):
        yield tmp_path


def test_one_process_describes_one_device_in_two_digits(cache):
    state = torch.get_rng_state()
    cluster = Cluster.measure()
    assert (cluster.size, cluster.network) == (1, None)
    assert all(figure == float(f"{figure:.1e}") > 0 for figure in cluster.to_dict()["device"].values())
    assert 0.9 < cluster.device.memory / device_memory(CPU, 1) <= 1
    assert torch.equal(state, torch.get_rng_state())


def test_a_device_that_is_timed_in_16_bits_is_timed_in_float32_too(cache):
    types = set()
    with mock.patch.dict(probes._SIZES, cpu=probes._SIZES["cpu"]._replace(dtype=torch.bfloat16)):
        with Calls(lambda op, args, *_: op is aten.mm and types.add(args[0].dtype)):
            cluster = Cluster.measure()
        assert types == {torch.bfloat16, torch.float32} and cluster.device.float32_flops
        assert Cluster.measure() == cluster


def test_the_cache_serves_the_same_setup_until_refreshed(cache):
    Cluster.measure()
    planted = plant(cache)
    assert Cluster.measure() == planted
    with mock.patch("torch.get_num_threads", return_value=999):
        assert Cluster.measure() != planted
    fresh = Cluster.measure(refresh=True)
    assert planted != fresh == Cluster.measure()


def test_a_measurement_that_the_device_now_far_outruns_is_replaced(cache):
    Cluster.measure()
    assert plant(cache, flops=1.0) != Cluster.measure()


@pytest.mark.parametrize("damage", [b"", b"\xff\x00 nonsense", b"hosts = 1"])
def test_a_damaged_cache_is_replaced(cache, damage):
    Cluster.measure()
    [path] = cache.glob("shardwright/*")
    path.write_bytes(damage)
    assert Cluster.measure() == Cluster.load(path)


def test_an_unwritable_cache_is_no_error(cache):
    (cache / "shardwright").write_text("a file where the folder should be")
    assert Cluster.measure().size == 1


@pytest.mark.parametrize(
    ("membership", "folder", "file"),
    [("0::/job/step", "", "memory.max"), ("4:memory:/job/step", "memory", "memory.limit_in_bytes")],
)
def test_a_limit_on_an_enclosing_cgroup_counts(tmp_path, membership, folder, file):
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{membership}\n")
    job = tmp_path / folder / "job"
    (job / "step").mkdir(parents=True)
    (job / "step" / file).write_text("max\n")
    (job / file).write_text("4096\n")
    assert cgroup_limits(tmp_path / "cgroup", tmp_path) == [4096]


def measure_with_own_cache(folder, ranks_per_host):
    """Also return the ranks that this one sent to."""
    exchange = mock.patch.object(Group, "exchange", autospec=True, side_effect=Group.exchange)
    with brief_probes(folder / str(dist.get_rank()), LOCAL_WORLD_SIZE=str(ranks_per_host)), exchange as spy:
        return Cluster.measure(), {peer for call in spy.call_args_list for peer in call.args[1]}


@pytest.mark.parametrize(
    ("ranks_per_host", "layout", "peers_of_last"), [(4, (1, 4), {0}), (2, (2, 2), {1, 2}), (3, (4, 1), {0})]
)
def test_ranks_agree_and_time_the_right_links(ranks, tmp_path, ranks_per_host, layout, peers_of_last):
    clusters, peers = zip(*ranks(4).run(measure_with_own_cache, tmp_path, ranks_per_host), strict=True)
    [cluster] = set(clusters)
    assert (cluster.hosts, cluster.devices_per_host) == layout
    assert (cluster.network is None) == (cluster.hosts == 1)
    assert cluster.device.memory <= device_memory(CPU, 1) // ranks_per_host
    assert Cluster.from_dict(cluster.to_dict()) == cluster
    assert peers[-1] == peers_of_last


def measure_at_bandwidth(folder, probed_bandwidth, ranks_per_host=1):
    with mock.patch.object(probes.Probe, "bandwidth", return_value=probed_bandwidth):
        return measure_with_own_cache(folder, ranks_per_host)[0]


def test_the_first_ranks_cache_serves_all_until_the_network_changes(ranks, tmp_path):
    ranks(2).run(measure_with_own_cache, tmp_path, 1)
    planted = plant(tmp_path / "0", network=Link(100.0, 1e-9))
    assert ranks(2).run(measure_at_bandwidth, tmp_path, 110.0) == [planted] * 2
    [(changed, _), _] = ranks(2).run(measure_with_own_cache, tmp_path, 1)
    assert changed.device != planted.device


@pytest.mark.parametrize(("ranks_per_host", "name"), [(2, "link"), (1, "network")])
def test_a_latency_that_the_link_now_far_outruns_is_replaced(ranks, tmp_path, ranks_per_host, name):
    ranks(2).run(measure_with_own_cache, tmp_path, ranks_per_host)
    planted = plant(tmp_path / "0", **{name: Link(100.0, 60.0)})
    assert planted not in ranks(2).run(measure_at_bandwidth, tmp_path, 100.0, ranks_per_host)


def measure_odd_ranks(cache):
    group = dist.new_group([1, 3])
    with brief_probes(cache, LOCAL_WORLD_SIZE="2"):
        if dist.get_rank() % 2:
            return Cluster.measure(group)
        with pytest.raises(ShardwrightError, match="that this rank is in"):
            Cluster.measure(group)
        return None


def test_a_group_is_measured_without_the_other_ranks(ranks, tmp_path):
    first, second = ranks(4).run(measure_odd_ranks, tmp_path)[1::2]
    assert first == second
    assert (first.hosts, first.devices_per_host) == (2, 1)
