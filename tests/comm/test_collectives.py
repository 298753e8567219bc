import warnings

import pytest
import torch
import torch.distributed as dist

from shardwright import Mesh, ShardwrightError
from shardwright.comm import collectives
from shardwright.comm.buckets import reduce_bucket, route_bucket
from shardwright.comm.group import Group
from shardwright.comm.pending import recording
from shardwright.comm.routes import Boxes, Route
from tests.ops.reference import assert_exact, randn
from tests.ops.timeline import Calls, aten
from tests.support.simulated import simulate


def strided(*shape, seed):
    return randn(*shape[::-1], 2, seed=seed)[..., 0].permute(*reversed(range(len(shape))))


def check_all_reduce(group, sizes):
    xs = [strided(3, sizes[0], seed=i) for i in range(group.size)]
    assert_exact(collectives.all_reduce(group, xs[group.index]).wait(), sum(xs))
    mine = xs[group.index].contiguous()
    assert_exact(collectives.all_reduce(group, mine, "max").wait(), torch.stack(xs).amax(0))
    assert_exact(mine, strided(3, sizes[0], seed=group.index))


def check_all_gather(group, sizes):
    whole = strided(sum(sizes), 2, sum(sizes), seed=0)
    for dim in (0, 2):
        assert_exact(collectives.all_gather(group, whole.split(sizes, dim)[group.index], dim, sizes).wait(), whole)


def check_reduce_scatter(group, sizes):
    xs = [randn(sum(sizes), 2, sum(sizes), seed=i) for i in range(group.size)]
    for dim in (0, 2):
        mine = xs[group.index].clone()
        assert_exact(collectives.reduce_scatter(group, mine, dim, sizes).wait(), sum(xs).split(sizes, dim)[group.index])
        assert_exact(mine, xs[group.index])


def check_all_to_all(group, sizes):
    whole, other = strided(*[sum(sizes)] * 3, seed=0), sizes[::-1]
    for scatter, gather in [(0, 1), (2, 0), (1, 2)]:
        mine = whole.split(sizes, gather)[group.index]
        result = collectives.all_to_all(group, mine, scatter, other, gather, sizes).wait()
        assert_exact(result, whole.split(other, scatter)[group.index])


def check_rooted(group, sizes):
    for root, size in enumerate(sizes):
        xs = [strided(size, 3, seed=i) for i in range(group.size)]
        assert_exact(collectives.broadcast(group, xs[group.index], (size, 3), root).wait(), xs[root])
        mine = xs[group.index].contiguous()
        total = collectives.reduce(group, mine, root).wait()
        assert_exact(mine, strided(size, 3, seed=group.index))
        if group.index == root:
            assert_exact(total, sum(xs))


def check_two_shifts_in_flight(group, sizes):
    blocks = [[strided(size, 3, seed=i + step) for i, size in enumerate(sizes)] for step in (0, 10)]
    shifts = [collectives.shift(group, xs[group.index], xs[group.index - 1].shape) for xs in blocks]
    assert_exact([shift.wait() for shift in shifts[::-1]], [xs[group.index - 1] for xs in blocks[::-1]])


def check_buckets(group, sizes):
    me, dims = group.index, (0, 1)
    terms = [[randn(sum(sizes), 3, seed=i), strided(2, sum(sizes), seed=i)] for i in range(group.size)]
    totals = [sum(column) for column in zip(*terms, strict=True)]
    shards = [total.split(sizes, dim)[me] for total, dim in zip(totals, dims, strict=True)]
    split = [Boxes.along(total.shape, dim, sizes) for total, dim in zip(totals, dims, strict=True)]
    pairs = [(boxes, Boxes.whole(shard.shape, group.size)) for boxes, shard in zip(split, shards, strict=True)]
    with recording() as traffic:
        summed = reduce_bucket(group, terms[me])
        scattered = route_bucket("reduce_scatter", group, terms[me], [Route(a, b, b.shape) for a, b in pairs])
        gathered = route_bucket("all_gather", group, shards, [Route(b, a, a.shape) for a, b in pairs])
    assert_exact([summed.wait(), scattered.wait(), gathered.wait()], [totals, shards, totals])
    whole, own, others = 40 * sum(sizes), 40 * sizes[me], group.size - 1
    expected = [2 * whole * others // group.size, whole - own, own * others]
    assert [sent.bytes for sent in traffic] == (expected if others else [])


CHECKS = [
    check_all_reduce,
    check_all_gather,
    check_reduce_scatter,
    check_all_to_all,
    check_rooted,
    check_two_shifts_in_flight,
    check_buckets,
]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("sizes", [[3], [2, 2], [2, 2, 2], [3, 3, 1], [0, 2, 0, 1], [0, 0]], ids=str)
def test_on_simulated_ranks(sizes, native, check):
    simulate(Mesh(x=len(sizes), y=2), lambda rank, group_of: check(group_of(("x",)), sizes), native=native)


class NativeGroup(Group):
    def prefers_sends(self, tensor):
        return False


def check_on_world(check, sizes, kind):
    check(kind.of(dist.group.WORLD), sizes)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("kind", [Group, NativeGroup])
@pytest.mark.parametrize("sizes", [[2, 2], [2, 2, 2, 2], [0, 3, 0, 1]], ids=str)
def test_on_real_ranks(ranks, sizes, kind, check):
    ranks(len(sizes)).run(check_on_world, check, sizes, kind)


def check_on_subgroups():
    """A peer's index in these groups differs from its rank."""
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    for check in CHECKS:
        check(Group.of(group), [3, 1])


def test_on_real_subgroups(ranks):
    ranks(4).run(check_on_subgroups)


@pytest.mark.parametrize("sizes", [[2, 2], [2, 1], [0, 3]], ids=str)
def test_ragged_shards_use_the_backends_own_collectives_too(sizes):
    def run(rank, group_of):
        group = group_of(("x",))
        group.exchange = lambda *args: pytest.fail("a send")
        for check in (check_all_gather, check_reduce_scatter, check_all_to_all, check_buckets):
            check(group, sizes)

    simulate(Mesh(x=2), run, native=True)


def check_short_integers():
    group, sizes = NativeGroup.of(dist.group.WORLD), [2, 1]
    x = torch.tensor([-300, 7, 9000], dtype=torch.int16)
    mine = x.split(sizes)[group.index]
    with warnings.catch_warnings(action="error"):  # of deprecated names
        assert_exact(collectives.all_gather(group, mine, 0, sizes).wait(), x)
        assert_exact(collectives.reduce_scatter(group, x, 0, sizes).wait(), 2 * mine)
        assert_exact(collectives.all_reduce(group, x).wait(), 2 * x)
        assert_exact(collectives.all_to_all(group, x, 0, sizes, 0, [len(mine)] * 2).wait(), mine.repeat(2))
        assert_exact(collectives.broadcast(group, x[group.index], (), 1).wait(), x[1])


def test_a_type_that_the_backends_lack_travels_too(ranks):
    ranks(2).run(check_short_integers)


@pytest.mark.parametrize("alone", [0, 100])  # both tensors of the bucket, and only the first
def test_large_tensors_of_a_bucket_travel_unpacked(monkeypatch, alone):
    monkeypatch.setattr("shardwright.comm.buckets.SENT_ALONE", alone)
    simulate(Mesh(x=4), lambda rank, group_of: check_buckets(group_of(("x",)), [0, 3, 1, 1]), native=False)


def test_even_shards_take_as_many_copies_on_any_number_of_ranks():
    def copies(ranks):
        def run(rank, group_of):
            operators = []
            with Calls(lambda operator, *_: operators.append(operator)):
                check_buckets(group_of(("x",)), [2] * ranks)
            return operators.count(aten.copy_)

        return simulate(Mesh(x=ranks), run, native=True)[0]

    assert copies(8) == copies(2) > 0


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("sizes", [[2, 2, 2], [4, 2, 0]], ids=str)
def test_tensors_that_are_split_by_rows_are_not_copied_shard_by_shard(sizes, native):
    def copies(count):
        def run(rank, group_of):
            group, operators = group_of(("x",)), []
            wholes = [strided(6, 1 + index, seed=index) for index in range(count)]
            shards = [x.split(sizes)[group.index] for x in wholes]
            pairs = [(Boxes.along(x.shape, 0, sizes), Boxes.whole(x.shape, 3)) for x in shards]
            with Calls(lambda operator, *_: operators.append(operator)):
                summed = route_bucket("reduce_scatter", group, wholes, [Route(a, b, b.shape) for a, b in pairs]).wait()
                joined = route_bucket("all_gather", group, shards, [Route(b, a, a.shape) for a, b in pairs]).wait()
            assert_exact([summed, joined], [[3 * x for x in shards], wholes])
            return operators.count(aten.copy_)

        return simulate(Mesh(x=3), run, native=native)[0]

    assert copies(5) == copies(2)


def test_a_backends_failure_names_the_collective_and_the_module():
    class Broken(Group):
        def all_reduce(self, tensor, reduction):
            raise RuntimeError("Connection closed by peer")

    with pytest.raises(ShardwrightError, match=r"all_reduce over dp for layers\.0 failed.*Connection closed"):
        reduce_bucket(Broken(("dp",), 3, 0), [randn(2)], module="layers.0")
