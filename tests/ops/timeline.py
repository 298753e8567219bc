"""The order in which one rank starts collectives, computes and waits."""

import contextlib
import itertools
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_NAMES = {
    aten.mm: "mm",
    aten.addmm: "mm",
    aten._scaled_dot_product_flash_attention_for_cpu: "attend",
    aten._scaled_dot_product_flash_attention_for_cpu_backward: "attend",
}


class Calls(TorchDispatchMode):
    """Calls `see(operator, args, kwargs, result)` after every operator."""

    def __init__(self, see):
        super().__init__()
        self.see = see

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.see(operator.overloadpacket, args, kwargs or {}, result)
        return result


@contextlib.contextmanager
def timeline(*groups):
    """Yields a list of "start0", "mm", "attend", "wait0" and so on. The collectives are numbered as they start."""
    events, numbers = [], itertools.count()

    def logged(primitive):
        def start(*args):
            number = next(numbers)
            events.append(f"start{number}")
            return [SimpleNamespace(wait=lambda *timeout: events.append(f"wait{number}")), *primitive(*args)]

        return start

    primitives = list(itertools.product(groups, ["exchange", "broadcast", "reduce", "all_reduce"]))
    for group, name in primitives:
        setattr(group, name, logged(getattr(group, name)))
    with Calls(lambda operator, *_: operator in _NAMES and events.append(_NAMES[operator])):
        yield events
    for group, name in primitives:
        delattr(group, name)
