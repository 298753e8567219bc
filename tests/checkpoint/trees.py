"""Random module trees, whose state dicts differ from their parameters in all the ways that models' do."""

import random

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shardwright as sw
from tests.support.compare import compute_bound, whole

WIDTH = 4
X = torch.ones(6, WIDTH)


class Leaf(nn.Module):
    """With a hidden size of 1, all but one rank's shards are empty."""

    def __init__(self, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)
        self.square, self.nothing = nn.Parameter(torch.ones(WIDTH, WIDTH)), nn.Parameter(torch.ones(0, 3))
        self.register_buffer("count", torch.tensor(0.0))

    def forward(self, x):
        return self.down(self.up(x).tanh()) @ self.square


class Remembering(Leaf):
    notes = None

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


class Overriding(Leaf):
    """It has no code that undoes this."""

    def state_dict(self, *args, destination=None, prefix="", keep_vars=False):
        state = super().state_dict(*args, destination=destination, prefix=prefix)
        state[f"{prefix}renamed"] = state.pop(f"{prefix}up.weight")
        return state


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


def converting(key, there, back=None):
    def quirk(leaf):
        def on_save(module, state, prefix, metadata):
            state[prefix + key] = there(state.pop(f"{prefix}up.weight"))

        def on_load(module, state, prefix, *_):
            state[f"{prefix}up.weight"] = back(state.pop(prefix + key))

        leaf.register_state_dict_post_hook(on_save)
        if back:
            leaf.register_load_state_dict_pre_hook(on_load)

    return quirk


def dropping(leaf):
    leaf.register_state_dict_post_hook(lambda module, state, prefix, _: state.__delitem__(f"{prefix}up.weight"))
    leaf.unsaved = "up.weight"


QUIRKS = [
    converting("up.weight", torch.Tensor.detach),
    converting("up.weight", torch.Tensor.clone),
    converting("up.weight", torch.Tensor.double),
    converting("kernel", lambda x: x),
    converting("kernel", torch.t),
    converting("kernel", torch.t, torch.t),
    converting("up.weight", lambda x: x.t().contiguous(), torch.t),
    converting("negated", torch.neg, torch.neg),
    dropping,
    lambda leaf: leaf.up.requires_grad_(False),
    lambda leaf: nn.utils.parametrize.register_parametrization(leaf.up, "weight", Doubled()),
    Remembering,
    Overriding,
]
WRAPPERS = [lambda module: module, checkpoint_wrapper, lambda module: torch.compile(module, backend="eager")]


def tree(seed):
    """Seeds in a row take the quirks in turn, so that a few of them have all."""
    draw, modules, leaves = random.Random(seed), [], []
    for quirk in (QUIRKS[(4 * seed + index) % len(QUIRKS)] for index in range(4)):
        leaf = (quirk if isinstance(quirk, type) else Leaf)(draw.choice([1, 2, 5]))
        if not isinstance(quirk, type):
            quirk(leaf)
        if leaves and draw.random() < 0.4:
            leaf.square = draw.choice(leaves).square
        leaves.append(leaf)
        modules.append(draw.choice(WRAPPERS)(leaf))
    draw.shuffle(modules)
    while len(modules) > 2:
        start = draw.randrange(len(modules) - 1)
        modules[start : start + 2] = [draw.choice(WRAPPERS[:2])(nn.Sequential(*modules[start : start + 2]))]
    return nn.Sequential(*modules)


def job(seed, recipe=None):
    model = tree(seed)
    if recipe:
        sw.parallelize(model, (X,), cluster=compute_bound(dist.get_world_size()), recipe={recipe: "ranks"})
    return model, torch.optim.SGD(model.parameters(), lr=0, momentum=0.5)


@torch.no_grad()
def fill(model, optimizer, step):
    """Give every element a value of its own for this step."""
    optimizer.state.clear()
    for index, x in enumerate((*model.parameters(), *model.buffers())):
        x.copy_(torch.arange(x.numel()).view(x.shape) + 100 * index + 10_000 * step)
        x.grad = -x.detach() if x.requires_grad else None
    optimizer.step()
    for module in model.modules():
        if isinstance(module, Remembering):
            module.notes = {"step": step, "history": [torch.arange(step)]}


def everything(model, optimizer):
    """Not by way of the state dict."""
    unsaved = {id(m.get_parameter(m.unsaved)) for m in model.modules() if "unsaved" in vars(m)}
    return {
        "tensors": [whole(x).tolist() for x in (*model.parameters(), *model.buffers()) if id(x) not in unsaved],
        "moments": [[whole(x).tolist() for x in optimizer.state.get(p, {}).values()] for p in model.parameters()],
        "notes": [repr(module.notes) for module in model.modules() if isinstance(module, Remembering)],
    }
