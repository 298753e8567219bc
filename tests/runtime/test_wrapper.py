"""With batch="local", the result of parallelize and its `module` differ as DDP and its `module` do."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from tests.runtime.small import FSDP, GRID, TENSOR, assert_same, gradients, parallel
from tests.runtime.test_local import DATA, Net, own_rows, roomy_twins, twins, usual
from tests.support.compare import whole
from tests.support.pool import Pool


def with_batch_norm(options):
    return twins(options, Net(nn.BatchNorm1d).double())


def evaluating(options):
    found = []
    for each in with_batch_norm(options):
        seen = []
        for step in range(2):
            usual(each.train(), own_rows(step)).backward()
            with torch.no_grad():
                x, inner = own_rows(7), each.eval().module
                seen += [inner(x), inner.forward(x), inner.norm.running_mean.clone(), each.forward(x), inner(x)]
        found.append(seen)
    assert_same(*found)


@pytest.mark.parametrize("options", [DATA, FSDP, TENSOR])
def test_the_module_evaluates_with_the_ranks_own_statistics(ranks, options):
    ranks(2).run(evaluating, options)


def writing_buffers():
    found = []
    for each in with_batch_norm(DATA):
        each.module.norm.running_mean.add_(dist.get_rank())
        usual(each.eval(), own_rows(0)).backward()
        first = each.module.norm.running_mean.clone()
        each.module.norm.running_var.data.add_(1 + dist.get_rank())
        with torch.no_grad():
            found.append((first, each(own_rows(1))))
    assert_same(*found)


def test_buffers_are_shared_at_the_first_call_and_after_a_write_through_data(ranks):
    ranks(2).run(writing_buffers)


def write_through_numpy():
    weight = next(
        p for p in parallel(Net().double(), {"x": own_rows(0)}, batch="local", **FSDP).parameters() if p.is_split
    )
    with pytest.raises(ValueError, match="read-only"):
        weight.data.numpy()[0] = 0


def test_an_array_of_a_split_weight_cannot_be_written(ranks):
    ranks(2).run(write_through_numpy)


def training_the_module(options):
    found = []
    for each in roomy_twins(options):
        usual(each.module, own_rows(0)).backward()
        own = copy.deepcopy(gradients(each.module))
        (usual(each.module, own_rows(1)) + usual(each, own_rows(2))).backward()
        found.append((own, gradients(each.module)))
    assert_same(*found)


@pytest.mark.parametrize("options", [DATA, FSDP])
def test_a_call_of_the_module_averages_no_gradient(ranks, options):
    ranks(2).run(training_the_module, options)


def two_faces():
    ddp, net = twins(FSDP)[0], Net().double()
    parallel(net, {"x": own_rows(0)}, batch="local", **FSDP)  # a script may drop the result
    for each in (ddp, net):
        usual(each, own_rows(0)).backward()
    assert_same(gradients(net.module), gradients(ddp.module))

    model = parallel(net := Net().double(), {"x": own_rows(0)}, batch="local", **FSDP)
    assert model.module is net and type(net) is model.__class__ is Net and not hasattr(net, "module")
    assert isinstance(model, Net) and isinstance(model, DistributedDataParallel)
    assert model.eval() is model and not net.training
    assert list(model.state_dict()) == list(get_model_state_dict(model)) == list(ddp.module.state_dict())
    assert type(pickle.loads(pickle.dumps(model))) is type(copy.deepcopy(net)) is Net
    usual(twin := copy.deepcopy(model.train()), own_rows(0)).backward()
    assert_same(gradients(twin.module), gradients(ddp.module))
    ddp.module.head.bias.data.add_(1)
    model.load_state_dict(ddp.state_dict(), strict=False)
    assert_same(sw.full_state_dict(model), dict(ddp.module.state_dict()))

    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net := Net().double(), ["head.bias"])
    with pytest.raises(sw.ShardwrightError, match=r"ignore head\.bias"):
        parallel(net, {"x": own_rows(0)}, batch="local", **FSDP)


def test_the_wrapper_and_the_module_are_one_model(ranks):
    ranks(2).run(two_faces)


def noting(sizes, bucket):
    sizes.append((bucket.index(), bucket.is_last(), [tuple(x.shape) for x in bucket.gradients()]))
    bucket.buffer().clamp_(-0.01, 0.02)
    return default_hooks.fp16_compress_hook(None, bucket)


def with_comm_hook(options):
    def low_rank():
        return powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)

    for new_state, hook in ((list, noting), (low_rank, powerSGD_hook.powerSGD_hook)):
        found = []
        for each in (DistributedDataParallel(Net().double()), twins(options)[1]):
            each.register_comm_hook(state := new_state(), hook)
            for step in range(5):
                with each.no_sync() if step == 1 else contextlib.nullcontext():
                    each(own_rows(step), extra=True)[0].square().sum().backward()
            found.append((gradients(each.module), state if hook is noting else []))
        assert_same(found[0][0], found[1][0])
        assert found[0][1] == found[1][1], [x[1] for x in found]
    assert hasattr(each.head.weight.grad, "full_tensor")


@pytest.mark.parametrize("options", [DATA, FSDP, TENSOR])
def test_a_comm_hook_gets_the_buckets_that_ddp_would_give_it(ranks, options):
    ranks(2).run(with_comm_hook, options)


def joining(options, counts, accumulated, settings):
    found = []
    for each in (DistributedDataParallel(Net(nn.BatchNorm1d).double()), with_batch_norm(options)[1]):
        optimizer, seen = torch.optim.AdamW(each.parameters(), 0.01, eps=1e-3), []
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
        average = each.module.head.weight.detach().clone()
        with Join([each], **settings) if accumulated > 1 else each.join(**settings):
            for step in range(counts[dist.get_rank()]):
                is_last = (step + 1) % accumulated == 0
                with contextlib.nullcontext() if is_last else each.no_sync():
                    (
                        loss := each(own_rows(step), extra=True)[0].square().mean() + each.module.head.weight.norm()
                    ).backward()
                if is_last:
                    seen += [loss.item(), nn.utils.clip_grad_norm_(each.parameters(), 0.5).item()]
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=accumulated == 1)
                    scheduler.step()
                    average.lerp_(each.module.head.weight.detach(), 0.5)
        moments = [whole(average), *(whole(x) for state in optimizer.state.values() for x in state.values())]
        seen += [copy.deepcopy(sw.full_state_dict(each.module)), copy.deepcopy(moments)][: 1 + is_last_to_join(counts)]
        each.zero_grad()
        each(own_rows(9), extra=True)[0].sum().backward()
        found.append((seen, copy.deepcopy(gradients(each.module))))
    assert_same(*found, 1e-7)
    optimizer.param_groups[0]["lr"] = 0.01
    optimizer.step()
    usual(each, own_rows(9)).backward()


def is_last_to_join(counts):
    return counts[dist.get_rank()] == max(counts)


@pytest.mark.parametrize(
    ("options", "counts", "accumulated", "settings"),
    [
        (DATA, (2, 4), 1, {}),
        (FSDP, (4, 1, 3), 1, {"divide_by_initial_world_size": False}),
        (FSDP, (0, 2), 1, {}),
        (FSDP, (3, 6), 2, {}),
        (GRID, (2, 3, 3, 1), 1, {}),
    ],
)
def test_join_trains_on_uneven_inputs_as_ddp_does(ranks, options, counts, accumulated, settings):
    ranks(len(counts)).run(joining, options, counts, accumulated, settings)


def clearing_first(options):
    found = []
    for each in (DistributedDataParallel(Net().double()), twins(options)[1]):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        with each.join():
            for step in range(1 + 2 * dist.get_rank()):
                optimizer.zero_grad()
                each(own_rows(step), extra=True)[0].square().mean().backward()
                optimizer.step()
        found.append(copy.deepcopy(sw.full_state_dict(each.module)))
    assert_same(*found)


def test_join_takes_a_loop_that_clears_its_gradients_first(ranks):
    ranks(2).run(clearing_first, FSDP)


def joining_with_zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = twins(DATA)[1]
    with pytest.raises(sw.ShardwrightError, match="optimizer_class by itself"):
        Join([model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)])


def test_join_refuses_an_optimizer_whose_ranks_would_step_their_own_parts(ranks):
    ranks(2).run(joining_with_zero)


def throwing():
    model, steps = twins(FSDP)[1], 0
    with pytest.raises(RuntimeError, match="exhausted"), model.join(throw_on_early_termination=True):
        for step in range(2 + dist.get_rank()):
            usual(model, own_rows(step)).backward()
            steps += 1
    assert steps == 2
    with model.join():
        for step in range(1 + dist.get_rank()):
            usual(model, own_rows(step)).backward()
        with pytest.raises(sw.ShardwrightError, match="after the block") if step else contextlib.nullcontext():
            step and sw.save("nowhere", model)


def test_join_throws_on_all_ranks_if_asked_to_and_refuses_what_needs_all(ranks):
    ranks(2).run(throwing)


def reading_gradients_alone():
    found = []
    for each in twins(FSDP):
        optimizer, seen = torch.optim.SGD(each.parameters(), 0.1), []
        for step in range(3):
            usual(each, own_rows(step)).backward()
            if dist.get_rank() == step % 2:
                grad = each.module.head.weight.grad
                seen += [grad.norm().item(), grad[1].tolist(), (2 * grad).abs().max().item()]
            if step == 0:
                dist.barrier()
            nn.utils.clip_grad_norm_(each.parameters(), 0.1)
            optimizer.step()
        found.append((seen, gradients(each.module)))
    assert_same(*found)


def test_one_rank_may_read_a_split_gradient(ranks):
    ranks(2).run(reading_gradients_alone)


def hooking_calls(options):
    found = []
    for each in twins(options):
        seen = []
        each.register_forward_hook(lambda _, args, y: (2 * y[0], y[1]))
        each.module.register_forward_hook(lambda _, args, y: (y[0] + 1, y[1]))
        each.module.register_forward_pre_hook(lambda _, args: (args[0] - 1,))
        each.register_forward_pre_hook(lambda _, args: (3 * args[0],))
        each.register_full_backward_pre_hook(lambda _, grads: (grads[0].clamp(max=0.01), grads[1]))
        seen += [each(x := own_rows(0).requires_grad_())]
        (seen[0][0].square().mean() + seen[0][1].sum()).backward()
        with torch.no_grad():
            seen += [each.forward(x), each.module(x), each.module.forward(x), copy.deepcopy(each)(x)]
        found.append((seen, x.grad, gradients(each.module)))
    assert_same(*found)


@pytest.mark.parametrize("options", [DATA, FSDP])
def test_the_wrapper_and_the_module_have_their_own_hooks(ranks, options):
    ranks(2).run(hooking_calls, options)


def shifting(module, args):
    return (args[0] + 1,)


def doubling(module, args):
    return (2 * args[0],)


def test_a_pickle_of_the_wrapper_has_its_hooks_around_the_modules():
    model = sw.parallelize(nn.Linear(2, 2), (x := torch.ones(1, 2),), batch="local")
    model.module.register_forward_pre_hook(doubling)
    model.register_forward_pre_hook(shifting)
    assert_same([pickle.loads(pickle.dumps(each))(x) for each in (model, model.module)], [model(x), model.module(x)])


def test_a_hook_on_every_module_sees_the_modules_own_call():
    model, calls = sw.parallelize(nn.Linear(2, 2), (x := torch.ones(1, 2),), batch="local"), []
    model.apply(lambda module: module.register_forward_hook(lambda *_: calls.append("applied")))
    next(model.modules()).register_forward_hook(lambda *_: calls.append("listed"))
    model.module(x)
    assert calls == ["applied", "listed"]


def hooking_outputs(options):
    found = []
    for each in (DistributedDataParallel(Net().double()), twins(options)[1]):
        logits, hidden = each(own_rows(0), extra=True)
        hidden.retain_grad()
        if dist.get_rank():
            hidden.register_hook(lambda grad: grad.clamp(-0.1, 0.2))
        (logits.square().sum() + hidden.sin().sum()).backward()
        found.append((hidden.grad, gradients(each.module)))
    assert_same(*found)


def test_a_hook_on_an_output_sees_the_gradient_from_inside_the_model_or_is_refused(ranks):
    ranks(2).run(hooking_outputs, FSDP)
    with pytest.raises(sw.ShardwrightError, match="ranks divide it"):
        ranks(2).run(hooking_outputs, TENSOR)


def differentiating_alone():
    found = []
    for each in twins(FSDP):
        usual(each, own_rows(0)).backward()
        seen = []
        if dist.get_rank() == 0:
            x = own_rows(1).requires_grad_()
            seen += torch.autograd.grad(usual(each.module.eval(), x), x)
            usual(each.module.train(), x).backward()
            seen.append(copy.deepcopy(gradients(each.module)))
        dist.barrier()
        each.zero_grad()
        usual(each, own_rows(2)).backward()
        found.append((seen, gradients(each.module)))
    assert_same(*found)


def test_one_rank_may_run_backward_through_the_module(ranks):
    ranks(2).run(differentiating_alone)


def keeping_own_gradients():
    model = twins(FSDP)[1]
    model.register_comm_hook(None, debugging_hooks.noop_hook)
    usual(model, own_rows(0)).backward()
    with pytest.raises(sw.ShardwrightError, match="what they wrote into a sharded tensor"):
        model(own_rows(0))


def test_a_comm_hook_that_leaves_the_ranks_different_gradients_stops_the_job():
    with contextlib.closing(Pool(2)) as pool:
        pool.run(keeping_own_gradients)
