"""With batch="local", what a script makes of its weights and gradients is each rank's own, as under DDP."""

import contextlib
import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import shardwright as sw
from tests.runtime.small import FSDP, GRID, TENSOR, assert_same, gradients, parallel
from tests.runtime.test_local import DATA, Net, assert_steps_alike, own_rows, roomy_twins, twins, usual
from tests.support.compare import whole
from tests.support.pool import Pool

PLANS = [(2, DATA), (3, FSDP), (2, TENSOR), (4, GRID), (2, {"recipe": {"pipeline": "pp"}})]


def until_small(model, x):
    return model(x, until=0.2 if dist.get_rank() else 9)[0].square().mean()


def with_own_numbers(options):
    (ddp, model), own = twins(options), 1.0 + dist.get_rank()
    for term in (
        lambda w, loss: (own * w).square().sum(),
        lambda w, loss: loss * w.norm(),
        lambda w, loss: (w.norm() * own) ** 2,
        lambda w, loss: (w * loss.detach()).sin().sum(),
        lambda w, loss: (w / (own * w.detach().norm(dim=1, keepdim=True))).cos().sum(),
        lambda w, loss: ((own * w.detach().T) @ w).sum(),
        lambda w, loss: torch._foreach_mul([w], own)[0].square().sum(),
    ):
        assert_steps_alike(ddp, model, lambda m, x: (loss := usual(m, x)) + term(m.module.head.weight, loss))  # noqa: B023
    with torch.no_grad():
        found = [whole((own * m.module.head.weight.grad).clamp(max=own / 9).norm()) for m in (ddp, model)]
        assert_same(*found)
        assert hasattr(2 * model.head.weight, "full_tensor")


@pytest.mark.parametrize(("size", "options"), PLANS[:3])
def test_a_ranks_own_numbers_give_its_own_results(ranks, size, options):
    ranks(size).run(with_own_numbers, options)


def with_hooks(options):
    seen = {}
    for loss_of in (usual, until_small):
        ddp, model = twins(options)
        for each in (ddp, model):
            net, log = each.module, seen.setdefault(each, [])
            net.head.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.02))
            net.layers[0][0].bias.register_post_accumulate_grad_hook(lambda p: (p.grad.clamp_(max=0.001), None)[1])
            if dist.get_rank() == 0:
                net.layers[1][2].weight.register_hook(lambda grad, log=log: log.append(grad.clone()))
        assert_steps_alike(ddp, model, loss_of, steps=4)
        assert_same(seen[model], seen[ddp])
        assert all(hasattr(p.grad, "full_tensor") for p in model.head.parameters())


@pytest.mark.parametrize(("size", "options"), PLANS)
def test_a_hook_gets_the_ranks_own_gradient(ranks, size, options):
    ranks(size).run(with_hooks, options)


def asking(options):
    for loss_of in (usual, until_small):
        found = []
        for each in twins(options):
            weights = [each.module.head.weight, each.module.layers[0][0].weight]
            loss = loss_of(each, own_rows(0)) + weights[0].square().sum()
            own = torch.autograd.grad(loss, weights, retain_graph=True)
            (loss * own[1].norm()).backward()
            found.append((own, gradients(each.module)))
        assert_same(*found)


@pytest.mark.parametrize(("size", "options"), [*PLANS, (2, FSDP | {"micro_batches": 2})])
def test_autograd_grad_gives_the_ranks_own_gradient(ranks, size, options):
    ranks(size).run(asking, options)


def reading_between_backwards():
    found = []
    for each in twins(DATA):
        seen = []
        for step in range(3):
            with each.no_sync() if step < 2 else contextlib.nullcontext():
                usual(each, own_rows(step)).backward()
            seen += [torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1), each.module.head.bias.grad.clone()]
        found.append((list(map(whole, seen)), gradients(each.module)))
    assert_same(*found)

    model = twins(FSDP)[1]
    with model.no_sync():
        usual(model, own_rows(0)).backward()
    for read in (torch.norm, whole, lambda grad: grad.mul_(2)):
        with pytest.raises(sw.ShardwrightError, match="under no_sync"):
            read(model.head.weight.grad)
    model.zero_grad(set_to_none=False)


def test_under_no_sync_a_gradient_is_the_ranks_own_or_is_refused(ranks):
    ranks(2).run(reading_between_backwards)


def from_before(batch):
    plain, model = Net().double(), Net().double()
    rows = own_rows if batch == "local" else lambda step: torch.ones(4, 6).double() * (step + 1)
    for each in (plain, model):
        usual(each, rows(0)).backward()
    model = parallel(model, {"x": rows(0)}, batch=batch, **FSDP)
    plain = torch.nn.parallel.DistributedDataParallel(plain, find_unused_parameters=True)
    assert_same(gradients(model), gradients(plain.module))
    for each in (plain, model):
        each(rows(1))[0].square().sum().backward()
    assert_same(gradients(model), gradients(plain.module))


@pytest.mark.parametrize("batch", ["global", "local"])
def test_gradients_from_before_parallelize_are_kept(ranks, batch):
    ranks(2).run(from_before, batch)


def with_zero(options, as_buckets):
    found = []
    for each in twins(options):
        optimizer = ZeroRedundancyOptimizer(each.parameters(), torch.optim.AdamW, None, as_buckets, lr=0.1)
        for step in range(3):
            usual(each, own_rows(step)).backward()
            optimizer.step()
            optimizer.zero_grad()
        optimizer.consolidate_state_dict(to=0)
        state = copy.copy(optimizer.state_dict()["state"]) if each is each.module or not dist.get_rank() else {}
        found.append((sw.full_state_dict(each.module), {i: whole(x["exp_avg"]) for i, x in state.items()}))
    assert_same(*(each[:1] if dist.get_rank() else each for each in found), 1e-7)


@pytest.mark.parametrize(("options", "as_buckets"), [(FSDP, False), (DATA, True)])
def test_zero_redundancy_optimizer_trains_as_under_ddp(ranks, options, as_buckets):
    ranks(2).run(with_zero, options, as_buckets)


WRITES = {
    "a learning rate": lambda model, own: torch.optim.AdamW(model.parameters(), lr=own).step(),
    "a tensor": lambda model, own: model.head.weight.grad.mul_(torch.tensor(own)),
    "values": lambda model, own: model.head.weight.data.copy_(torch.full((5, 6), own)),
    "on one rank": lambda model, own: own > 1 or model.head.weight.data.add_(1),
}


def writing_differently(name):
    model = twins(FSDP)[1]
    for own, expected in ((1.0, contextlib.nullcontext()), (1.0 + dist.get_rank(), None)):
        usual(model, own_rows(0)).backward()
        WRITES[name](model, own)
        with expected or pytest.raises(sw.ShardwrightError, match="what they wrote into a sharded tensor"):
            model(own_rows(0))


@pytest.mark.parametrize("name", WRITES)
def test_ranks_that_write_different_things_into_shards_are_stopped(name):
    with contextlib.closing(Pool(2)) as pool:
        pool.run(writing_differently, name)


def inside(model, is_on):
    return model.no_sync() if is_on else contextlib.nullcontext()


def forward_decides(model, seen):
    for step, (forward, backward) in enumerate([(True, False), (False, True)]):
        with inside(model, forward):
            loss = usual(model, own_rows(step))
        with inside(model, backward):
            loss.backward()
        seen.append(model.module.head.weight.grad.clone())


def parting_ways_at_the_end(model, seen):
    with model.no_sync():
        model(own_rows(0), extra=True)[0].sum().backward()
    until_small(model, own_rows(1)).backward()


def plain_and_penalised_first(model, seen):
    for step, loss_of in enumerate([until_small, usual, usual]):
        with inside(model, step < 2):
            (loss_of(model, own_rows(step)) + model.module.head.weight.square().sum()).backward()
        seen += [model.module.head.weight.grad.clone(), model.module.norm.bias.grad.clone()]


def holding_and_dropping(model, seen):
    with model.no_sync():
        usual(model, own_rows(0)).backward()
    weight = model.module.head.weight
    seen += [weight.grad, (weight.detach() * weight.grad).abs().sum()]
    weight.grad = None
    if dist.get_rank() == 0:
        model.zero_grad()
    usual(model, own_rows(1)).backward()


def any_forward_outside_decides(model, seen):
    loss = usual(model, own_rows(0))
    with model.no_sync():
        loss = loss + usual(model, own_rows(1))
    loss.backward()


def with_ddps_flag(model, seen):
    for step in range(3):
        model.require_backward_grad_sync = step == 2
        usual(model, own_rows(step)).backward()
        seen.append(model.module.head.weight.grad.clone())


def replacing(model, seen):
    with model.no_sync():
        usual(model, own_rows(0)).backward()
    head, norm = model.module.head, model.module.norm
    head.weight.grad, norm.bias.grad = head.weight.grad.nan_to_num(), norm.bias.grad[:].sin()
    head.bias.grad.data = head.bias.grad.data.clamp(-0.01, 0.01)
    usual(model, own_rows(1)).backward()


def mixing(options):
    for script in (
        *(forward_decides, parting_ways_at_the_end, plain_and_penalised_first, holding_and_dropping),
        *(any_forward_outside_decides, with_ddps_flag, replacing),
    ):
        found = []
        for each in roomy_twins(options):
            script(each, seen := [])
            found.append({script.__name__: (list(map(whole, seen)), gradients(each.module))})
        assert_same(*found)


@pytest.mark.parametrize("options", [DATA, FSDP])
def test_no_sync_means_what_it_does_under_ddp(ranks, options):
    ranks(2).run(mixing, options)


def changing_on_one_rank(options):
    for loss_of in (usual, until_small):
        found = []
        for each in twins(options):
            norm = each.module.norm
            loss_of(each, own_rows(0)).backward()
            if dist.get_rank() == 1:
                norm.weight.grad = None
                norm.bias.grad.mul_(3)
            loss_of(each, own_rows(1)).backward()
            found.append(gradients(each.module))
        assert_same(*found)


@pytest.mark.parametrize("options", [DATA, TENSOR, DATA | {"micro_batches": 2}])
def test_a_gradient_that_one_rank_has_changed_is_averaged_with_the_next(ranks, options):
    ranks(2).run(changing_on_one_rank, options)


def keeping_references(options):
    def as_views(weights):
        flat = torch.zeros(sum(p.numel() for p in weights), dtype=torch.float64)
        for p, part in zip(weights, flat.split([p.numel() for p in weights]), strict=True):
            p.grad = part.view(p.shape)
        return [flat]

    ways = (as_views, lambda weights: [p.grad for p in weights], lambda weights: [p.grad.data for p in weights])
    for loss_of, keep in itertools.product((usual, until_small), ways):
        found = []
        for each in roomy_twins(options):
            optimizer, seen = torch.optim.AdamW(each.parameters(), 0.01, foreach=True), []
            loss_of(each, own_rows(0)).backward()
            kept = keep([each.module.head.weight, each.module.norm.bias])
            for step in range(4):
                with inside(each, step == 2):
                    loss_of(each, own_rows(step)).backward()
                if step != 2:
                    seen += [torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1), *(x.clone() for x in kept)]
                    optimizer.step()
                    torch._foreach_zero_(kept)
            found.append(list(map(whole, (*seen, *each.parameters()))))
        assert_same(*found, 1e-7)


@pytest.mark.parametrize("options", [DATA, FSDP])
def test_the_mean_arrives_in_gradients_that_the_script_holds(ranks, options):
    ranks(2).run(keeping_references, options)


def with_unused_weights():
    model, seen = twins(FSDP)[1], []
    model.extra.weight.register_post_accumulate_grad_hook(seen.append)
    model.head.weight.register_hook(seen.append)
    model(own_rows(0))[1].sum().backward()
    assert not seen


def test_hooks_run_only_for_weights_that_get_a_gradient(ranks):
    ranks(2).run(with_unused_weights)
