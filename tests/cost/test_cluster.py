"""Cluster files, units and presets."""

import json
import re

import pytest
import torch

import shardwright as sw
from shardwright.cost.cluster import Cluster
from shardwright.cost.cluster_file import preset_names
from shardwright.cost.specs import Device, Link
from shardwright.cost.units import parse_bytes
from shardwright.errors import ShardwrightError

TEXT = """\
hosts = 8
devices_per_host = 4
device = { flops = 7e14, memory = "80GiB", memory_bandwidth = 3e12 }
link = { bandwidth = 3.5e11, latency = 4e-6 }
network = { bandwidth = 5e10, latency = 1e-5 }
"""
CLUSTER = Cluster(8, 4, Device(7e14, 80 * 2**30, 3e12, launch=5e-6), Link(3.5e11, 4e-6, 1.0), Link(5e10, 1e-5, 1.0))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "cluster.toml"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        f"# 4 µs a hop\n{TEXT}".encode("cp1252"),
    ],
    ids=["plain", "bom", "utf-16", "crlf", "cr", "no-break-spaces", "legacy-comment"],
)
def test_files_load_as_people_save_them(path, data):
    path.write_bytes(data)
    assert Cluster.load(path) == CLUSTER


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"80GiB"', '" 80 gib "'),
        ('"80GiB"', "85_899_345_920"),
        ("7e14", '"700 TFLOP/s"'),
        ("3e12", '"3TB/s"'),
        ("5e10", '"400 Gb/s"'),
        ("5e10", '"50 GB/s"'),
        ("1e-5", '"10 us"'),
        ("4e-6", '"4e-6"'),
        ("hosts = 8", "hosts = 8.0"),
    ],
)
def test_other_spellings_mean_the_same(path, old, new):
    path.write_text(TEXT.replace(old, new))
    assert Cluster.load(path) == CLUSTER


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hosts = 8\n", "", "hosts is missing"),
        (", latency = 4e-6", "", "link.latency is missing"),
        ("network = ", "# ", "network is missing"),
        ("memory_bandwidth", "memory_bandwith", "device.memory_bandwith is not a known key. Did you mean 'memory_band"),
        ("hosts = 8", "HOSTS = 8", "HOSTS is not a known key. Did you mean 'hosts'"),
        ("hosts = 8", "hosts = 2.5", "hosts is 2.5"),
        ("hosts = 8", "hosts = 0", "hosts is 0"),
        ("hosts = 8", "hosts = true", "hosts is True"),
        ("hosts = 8", f"hosts = {10**400}", "hosts is 1000"),
        ("7e14", "-7e14", "device.flops is -7"),
        ("7e14", "nan", "device.flops is nan"),
        ("3.5e11", "0", "link.bandwidth is 0"),
        ("3.5e11", "inf", "link.bandwidth is inf"),
        ("1e-5", "-1e-5", "network.latency is -1e-05"),
        ("1e-5", "1e-5, overlap = 1.5", "network.overlap is 1.5"),
        ("80GiB", "80G", "device.memory is '80G', with the unknown unit 'G'"),
        ("80GiB", "1,024 MB", "device.memory is '1,024 MB'"),
        ("5e10", '"400 gb/s"', "network.bandwidth is '400 gb/s', with the ambiguous unit"),
        ("{ bandwidth = 3.5e11, latency = 4e-6 }", "3.5e11", "link is 350000000000.0. Make it a table"),
        ('"80GiB"', "80GiB", "memory = 80GiB"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_file_is_refused_by_key(path, old, new, message):
    path.write_text(TEXT.replace(old, new))
    with pytest.raises(ShardwrightError, match=f"{re.escape(str(path))}.*{re.escape(message)}"):
        Cluster.load(path)


def test_a_wrong_path_is_refused(path):
    with pytest.raises(ShardwrightError, match="No such file"):
        Cluster.load(path)
    with pytest.raises(ShardwrightError, match="Can't write"):
        CLUSTER.save(path / "below")
    path.write_bytes(bytes(2 << 20))
    with pytest.raises(ShardwrightError, match="too large"):
        Cluster.load(path)


@pytest.mark.parametrize("cluster", [CLUSTER, Cluster(1, 3, Device(1e11 / 3, 12345, 1e9, 0.0), Link(1e9, 0.0, 0.25))])
def test_files_and_json_keep_every_figure(path, cluster):
    cluster.save(path)
    assert Cluster.load(path) == cluster
    assert Cluster.from_dict(json.loads(json.dumps(cluster.to_dict()))) == cluster


@pytest.mark.parametrize(
    ("value", "count"),
    [("70GiB", 70 * 2**30), ("80 GB", 80 * 10**9), ("4.1gb", 4_100_000_000), (7, 7), (8e9, 8 * 10**9)],
)
def test_bytes(value, count):
    assert parse_bytes(value, "memory") == count


@pytest.mark.parametrize("value", ["", "GiB", "-1GB", "1e999GB", 0, 0.9, None, True, [1]])
def test_bad_bytes_name_the_option(value):
    with pytest.raises(ShardwrightError, match=r"^The option memory is"):
        parse_bytes(value, "The option memory")


def test_presets():
    assert preset_names() == ["a100", "b200", "h100", "h100-96gb", "h200", "l40s", "rtx4090"]
    for name in preset_names():
        cluster = Cluster.preset(name.upper(), hosts=32)
        assert cluster.size == 256
        assert cluster.device.memory_bandwidth > cluster.link.bandwidth > cluster.network.bandwidth
        assert Cluster.preset(name).size == 8
        assert Cluster.preset(name, hosts=3, devices_per_host=2).size == 6
        assert Cluster.from_dict(cluster.to_dict()) == cluster


@pytest.mark.parametrize(("precision", "rate"), [(None, 5.2e13), ("bf16", 7e14)])
def test_a_product_is_priced_at_its_own_types_rate(precision, rate):
    with torch.device("meta"):
        model, x = torch.nn.Linear(8192, 8192, bias=False), torch.empty(1 << 17, 8192)
    plan = sw.plan(model, (x,), cluster=Cluster.preset("h100", devices_per_host=1), precision=precision)
    assert plan.step_seconds == pytest.approx(2 * 2 * x.numel() * 8192 / rate, rel=0.25)


def test_bad_presets():
    with pytest.raises(ShardwrightError, match="Did you mean 'h100'"):
        Cluster.preset("h100s")
    with pytest.raises(ShardwrightError, match="hosts is -1"):
        Cluster.preset("h100", hosts=-1)
    with pytest.raises(ShardwrightError, match="devices_per_host is 0"):
        Cluster.preset("h100", devices_per_host=0)
