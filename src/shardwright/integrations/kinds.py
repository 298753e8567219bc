"""Which library a thing belongs to, and changing one of its objects for a while."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from shardwright.runtime.entry import ATTRIBUTE


def is_a(thing: object, module: str, name: str) -> bool:
    return isinstance(thing, getattr(sys.modules.get(module), name, ()))


def is_parallelized(thing: object) -> bool:
    return isinstance(thing, nn.Module) and ATTRIBUTE in vars(thing)


def has_adapters(model: nn.Module) -> bool:
    return is_a(model, "peft", "PeftModel") or bool(vars(model).get("_hf_peft_config_loaded"))


def is_of_transformers(module: nn.Module) -> bool:
    return is_a(module, "transformers.modeling_utils", "PreTrainedModel")


def is_of_diffusers(module: nn.Module) -> bool:
    return is_a(module, "diffusers.models.modeling_utils", "ModelMixin")


def is_tuner(module: nn.Module) -> bool:
    """A layer to which peft has added adapters."""
    return is_a(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


@contextlib.contextmanager
def overriding(thing: object, **attributes: Any) -> Iterator[None]:
    before = {name: value for name, value in vars(thing).items() if name in attributes}
    vars(thing).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(thing)[name]
        vars(thing).update(before)
