import pytest
import torch

from shardwright import ShardwrightError, ops
from shardwright.comm.pending import recording
from shardwright.layout.mesh import chunk_sizes
from tests.ops.launch import on_world, place, refused_on_every_rank, shard, simulated
from tests.ops.reference import assert_exact, leaf, randn
from tests.ops.timeline import timeline


def chunk(x, dim, index, size):
    return x.split(chunk_sizes(x.shape[dim], size), dim)[index]


# The ragged dimension of the input, the call, rank i's result from all inputs, and whether all do the same work after.
CASES = {
    "all_to_all": (
        1,
        lambda x, group, **options: ops.all_to_all(x, -1, 1, group, **options),
        lambda xs, i: chunk(torch.cat(xs, 1), -1, i, len(xs)),
        False,
    ),
    "all_to_all with empty shards": (
        2,
        lambda x, group, **options: ops.all_to_all(x, 0, -1, group, **options),
        lambda xs, i: chunk(torch.cat(xs, 2), 0, i, len(xs)),
        False,
    ),
    "all_to_all along one dimension": (
        1,
        lambda x, group, **options: ops.all_to_all(x, 1, -2, group, **options),
        lambda xs, i: torch.cat([chunk(x, 1, i, len(xs)) for x in xs], 1),
        False,
    ),
    "all_gather sum": (
        1,
        lambda x, group, **options: ops.all_gather(x, -2, group, grad="sum", **options),
        lambda xs, i: torch.cat(xs, 1),
        False,
    ),
    "all_gather sum of equal shards": (
        None,
        lambda x, group, **options: ops.all_gather(x, 0, group, grad="sum", **options),
        lambda xs, i: torch.cat(xs),
        False,
    ),
    "all_gather slice": (
        1,
        lambda x, group, **options: ops.all_gather(x, 1, group, grad="slice", **options),
        lambda xs, i: torch.cat(xs, 1),
        True,
    ),
    "reduce_scatter": (
        None,
        lambda x, group, **options: ops.reduce_scatter(x, -1, group, **options),
        lambda xs, i: chunk(sum(xs), -1, i, len(xs)),
        False,
    ),
    "all_reduce": (None, ops.all_reduce, lambda xs, i: sum(xs), True),
    "all_reduce sum": (
        None,
        lambda x, group, **options: ops.all_reduce(x, group, grad="sum", **options),
        lambda xs, i: sum(xs),
        False,
    ),
}


def check_collective(group, name, async_op):
    ragged, call, whole, same_work = CASES[name]
    index, size = place(group)
    shapes = [[[4, 1, 0, 3][i] if dim == ragged else n for dim, n in enumerate((2, 3, 5))] for i in range(size)]
    xs = [leaf(randn(*shape, seed=i)) for i, shape in enumerate(shapes)]
    results = [whole(xs, i) for i in range(1 if same_work else size)]
    grads = [randn(*result.shape, seed=10 + i) for i, result in enumerate(results)]
    expected, grad = (tensors[0 if same_work else index] for tensors in (results, grads))

    x, incoming = leaf(xs[index]), grad.clone()
    out = call(x, group, async_op=True).wait() if async_op else call(x, group)
    out.backward(incoming)
    assert_exact([out, x.grad], [expected, torch.autograd.grad(results, xs[index], grads)[0]])
    assert torch.equal(x, xs[index]), "the input was overwritten"
    assert torch.equal(incoming, grad), "the incoming gradient was overwritten"


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("size", "native"), [(1, False), (2, True), (3, False), (4, True)])
def test_results_and_gradients(name, size, native):
    simulated(size, check_collective, name, native, native=native)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("async_op", [False, True])
def test_results_and_gradients_on_real_ranks(ranks, name, async_op):
    ranks(4).run(on_world, check_collective, name, async_op)


@pytest.mark.parametrize("name", CASES)
def test_without_a_process_group_nothing_happens(name):
    x = randn(2, 3, 5)
    with recording() as traffic:
        assert CASES[name][1](x, None) is x
    assert not traffic


def test_work_between_start_and_wait_hides_both_directions():
    def run(group):
        x, weight = leaf(randn(4, 4)), leaf(randn(4, 4))
        with timeline(group) as events:
            handle = ops.all_to_all(x, 0, 1, group, async_op=True)
            product = randn(2, 4) @ weight
            (handle.wait().sum() + product.sum()).backward()
        assert " ".join(events) == "start0 wait0 start1 mm wait1 start2 mm wait2"  # 0 finds the sizes
        assert handle.wait() is handle.wait()

    simulated(2, run)


def test_a_result_may_be_changed_in_place():
    def run(group):
        x = leaf(randn(3))
        ops.all_reduce(x, group).mul_(3).sum().backward()
        assert_exact(x.grad, torch.full_like(x, 3))

    simulated(2, run)


def test_integers_travel_too():
    ids = torch.arange(10).view(2, 5)
    for gathered in simulated(3, lambda group: ops.all_gather(shard(ids, 1, group), 1, group, grad="slice")):
        assert torch.equal(gathered, ids)


def test_a_description_longer_than_one_message_still_arrives():
    def call(group):
        ops.all_reduce(torch.zeros(1), group, grad="x" * 2000 * group.index)

    refused_on_every_rank(2, call, f"but {'x' * 2000} on rank 1")


X = torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: ops.all_to_all(X, 2, 0, g), "scatter_dim=2 is out of range"),
        (lambda g: ops.all_to_all(X, 0, -3, g), "gather_dim=-3 is out of range"),
        (
            lambda g: ops.all_to_all(X[:, g.index :], 1, 0, g),
            r"float32\[\*, 3\] on rank 0 .* float32\[\*, 2\] on rank 1",
        ),
        (lambda g: ops.all_gather(X, 5 * (g.index == 2), g, grad="sum"), "`dim` is 0 on rank 0 .* 5 on rank 2"),
        (lambda g: ops.all_gather(X, 5, g, grad="sum"), "dim=5 is out of range"),
        (lambda g: ops.all_gather(X, 0, g, grad="mean"), "Use 'sum' or 'slice'"),
        (lambda g: ops.reduce_scatter(X[g.index :], 0, g), "must be the same"),
        (lambda g: ops.reduce_scatter(X.sum(), 0, g), "out of range for a tensor of 0 dimensions"),
        (lambda g: ops.all_reduce(X.double() if g.index else X, g), "float64"),
        (lambda g: ops.all_reduce(leaf(X) if g.index else X, g), "with a gradient on rank 1"),
        (lambda g: ops.all_reduce(X, g) if g.index else ops.reduce_scatter(X, 0, g), "the function is reduce_scatter"),
        (lambda g: ops.all_reduce(X, "sp"), "Pass a process group"),
    ],
)
def test_bad_input_is_refused_on_every_rank(call, message):
    refused_on_every_rank(3, call, message)


def refuse_unequal_shapes(group):
    with pytest.raises(ShardwrightError, match="must be the same"):
        ops.all_reduce(torch.zeros(2 + (group.rank() == 3)), group)
    return ops.all_reduce(torch.ones(()), None).item()


def test_real_ranks_refuse_together_and_carry_on(ranks):
    assert ranks(4).run(on_world, refuse_unequal_shapes) == [4.0] * 4


def test_submodules_shadow_no_export():
    assert all(callable(getattr(ops, name)) for name in ops.__all__)
