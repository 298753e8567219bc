"""How transformers, diffusers and peft give their tensors their first values."""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.capture.state import registered_tensors
from shardwright.checkpoint.builders import Adapter, Builder, Step
from shardwright.errors import ShardwrightError, refusing
from shardwright.integrations.kinds import is_a, is_of_diffusers, is_tuner

LOAD_FIRST = "Load the base model on the CPU before adding these adapters, or pass weights= that hold both."
# The starts of LoRA that don't look at the base layer's values.
BLIND_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# The settings that choose layers, or act on the whole model.
CHOOSERS = (
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "layer_replication",
    "modules_to_save",
    "trainable_token_indices",
    "ensure_weight_tying",
    "target_parameters",
)


class TransformersBuilder(Builder):
    trusted = "transformers"
    finishers = ("post_init", "init_weights")

    def steps(self, inwards: list[nn.Module]) -> list[Step]:
        """Each module gets the `_init_weights` of the nearest model around it. Version 5 leaves that out on `meta`."""
        steps, owner = list[Step](), inwards[0]
        for module in inwards if _is_pretrained(owner) else ():
            owner = module if _is_pretrained(module) else owner
            steps.insert(0, Step(owner, "_init_weights", (module,), "_is_hf_initialized" in vars(module)))
        return steps

    def tied_later(self, module: Any) -> list[str]:
        if not _is_pretrained(module):
            return []
        return list(getattr(module, "all_tied_weights_keys", None) or module._tied_weights_keys or ())

    def constructor(self, module: Any) -> Callable[[], nn.Module] | None:
        """The library's own class, and not a user's subclass of it."""
        if not _is_pretrained(module):
            return None
        kind = next(kind for kind in type(module).__mro__ if kind.__module__.startswith("transformers."))
        return lambda: kind(copy.deepcopy(module.config))


class DiffusersBuilder(Builder):
    def constructor(self, module: Any) -> Callable[[], nn.Module] | None:
        """For the library's own classes, whose constructors only build, and put all their arguments in `config`."""
        kind = type(module)
        if not is_of_diffusers(module) or kind.__module__[:10] != "diffusers.":
            return None
        names = list(inspect.signature(kind.__init__).parameters)[1:]
        config = vars(module).get("_internal_dict", {})
        if any(name not in config for name in names):
            return None
        return lambda: kind(**{name: copy.deepcopy(config[name]) for name in names})


class PeftBuilder(Builder):
    trusted = "peft"

    def wrapped(self, module: Any) -> nn.Module | None:
        if is_a(module, "peft.utils.other", "AuxiliaryTrainingWrapper") or _is_copying(module):
            return module.original_module
        return module.base_layer if is_tuner(module) else None

    def copies(self, model: nn.Module) -> dict[str, str]:
        return {
            f"{path}.modules_to_save.{adapter}.{name}": f"{path}.original_module.{name}"
            for path, module in model.named_modules()
            for adapter, saved in (module.modules_to_save.items() if _is_copying(module) else ())
            for name in registered_tensors(saved)
        }

    def adapters(self, model: nn.Module) -> list[Adapter]:
        return [
            Adapter(names, functools.partial(_injected, model, path, adapter, names))
            for path, module in model.named_modules()
            for adapter, names in (_adapter_tensors(path, module) if is_tuner(module) else {}).items()
        ]

    def saved_name(self, model: nn.Module, name: str) -> str:
        """Without the adapter's name. A copy is saved under its original's name, so it is made from that."""
        parts = name.split(".")
        for depth in reversed(range(len(parts) - 1)):
            if is_tuner(model.get_submodule(".".join(parts[:depth]))):
                is_magnitude = parts[depth] == "lora_magnitude_vector"
                return ".".join(parts[: depth + 1] + ([] if is_magnitude else parts[depth + 2 :]))
        return name


def _is_pretrained(module: nn.Module) -> bool:
    return is_a(module, "transformers.modeling_utils", "PreTrainedModel")


def _is_copying(module: nn.Module) -> bool:
    return is_a(module, "peft.utils.other", "ModulesToSaveWrapper")


def _adapter_tensors(path: str, layer: nn.Module) -> dict[str, list[str]]:
    """A layer keeps them in tables, under the adapter's name."""
    found: dict[str, list[str]] = {}
    for name in registered_tensors(layer):
        table, *rest = name.split(".")
        if table != "base_layer" and rest:
            found.setdefault(rest[0], []).append(f"{path}.{name}")
    return found


def _injected(
    model: nn.Module, path: str, adapter: str, names: list[str], read: Callable[[str], Tensor]
) -> dict[str, Tensor]:
    """Have peft add the adapter again, to a model that has only this layer."""
    import peft

    layer: Any = model.get_submodule(path)
    config, key = _configuration(model, path, adapter, names[0])
    start, base = getattr(config, "init_lora_weights", None), layer.get_base_layer()
    is_plain = isinstance(layer, peft.tuners.lora.LoraLayer) and adapter not in layer.lora_variant
    is_blind = is_plain and type(config) is peft.LoraConfig and start in BLIND_STARTS
    if not is_blind or getattr(config, "ensure_weight_tying", False):
        ours = {id(x) for name, x in registered_tensors(layer).items() if f"{path}.{name}" in names}
        if any(id(x) in ours and name not in names for name, x in registered_tensors(model).items()):
            raise ShardwrightError(f"{names[0]} is on the meta device, and its adapter spans layers. {LOAD_FIRST}")
    prefix = next(name for name, module in layer.named_modules(prefix=path) if module is base)
    given = {
        id(x): _as(x, torch.empty(x.shape, dtype=x.dtype) if is_blind else read(f"{prefix}.{name}"))
        for name, x in registered_tensors(base).items()
    }
    holder = fresh = copy.deepcopy(base, given)
    before = {} if is_blind else {name: x.clone() for name, x in registered_tensors(fresh).items() if not x.is_meta}
    for part in reversed(key.split(".")):
        inner, holder = holder, nn.Module()
        holder.add_module(part, inner)
    _aim(config, key, getattr(layer, "parameter_name", None))
    what = f"{names[0]} is on the meta device, and peft can't start it layer by layer"
    with refusing(what, LOAD_FIRST), warnings.catch_warnings(action="ignore"):  # it has given them once
        peft.inject_adapter_in_model(config, holder, adapter)
    if any(not torch.equal(x, registered_tensors(fresh)[name]) for name, x in before.items()):
        raise ShardwrightError(
            f"{names[0]} is on the meta device, and its start ({start or config.peft_type.value}) changes the base "
            f"layer's values too. {LOAD_FIRST}"
        )
    made = {f"{path}.{name}": x for name, x in registered_tensors(holder.get_submodule(key)).items()}
    shapes = {f"{path}.{name}": x.shape for name, x in registered_tensors(layer).items()}
    if any(name not in made or made[name].shape != shapes[name] for name in names):
        raise ShardwrightError(f"{what}. {LOAD_FIRST}")
    return made


def _aim(config: Any, key: str, parameter: str | None) -> None:
    """Make it apply to one layer, or to one parameter of it."""
    for setting in CHOOSERS:
        if getattr(config, setting, None) is not None:
            setattr(config, setting, None)
    config.target_modules = set() if parameter else {key}
    if parameter:
        config.target_parameters = [f"{key}.{parameter}"]


def _configuration(model: nn.Module, path: str, adapter: str, name: str) -> tuple[Any, str]:
    """A copy, and the layer's path in the model to which it was applied."""
    parts = path.split(".")
    for depth in reversed(range(len(parts))):
        configs = vars(model.get_submodule(".".join(parts[:depth]))).get("peft_config", {})
        if adapter in configs:
            return copy.deepcopy(configs[adapter]), ".".join(part for part in parts[depth:] if part != "base_layer")
    raise ShardwrightError(f"{name} is on the meta device, and the model has no peft_config for it. {LOAD_FIRST}")


def _as(like: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, like.requires_grad) if isinstance(like, nn.Parameter) else values
