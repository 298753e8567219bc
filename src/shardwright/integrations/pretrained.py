"""Read and write weights as `from_pretrained` and `save_pretrained` do, by the libraries' own conversions."""

import copy
import functools
import importlib.util
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from shardwright.checkpoint.libraries import Library
from shardwright.checkpoint.stored import Stored, converted
from shardwright.errors import refusing
from shardwright.integrations.adapter_export import ADAPTER_CONFIG, ADAPTER_WEIGHTS, export_lora, export_peft
from shardwright.integrations.kinds import has_adapters, is_a, is_of_diffusers, is_of_transformers, is_tuner
from shardwright.ranks.world import World


class Transformers(Library):
    overriding_files = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)

    def set_up(self, model: nn.Module, kwargs: Mapping[str, object]) -> None:
        """The first call that asks for hidden states or routers' logits installs the hooks that collect them."""
        hooks = sys.modules.get("transformers.utils.output_capturing")
        for inner in model.modules() if hasattr(hooks, "maybe_install_capturing_hooks") else ():
            if is_of_transformers(inner) and inner.base_model is inner:
                names = [f"output_{name}" for name in getattr(inner, "_can_record_outputs", None) or ()]
                if any(kwargs.get(name) or getattr(inner.config, name, False) for name in names):
                    hooks.maybe_install_capturing_hooks(inner)  # type: ignore[union-attr]

    def adopt(self, model: nn.Module, world: World) -> None:
        for inner in filter(is_of_transformers, model.modules()):
            vars(inner)["enable_input_require_grads"] = _hooking_once(inner)

    def looping_methods(self, model: nn.Module) -> list[str]:
        """A wrapper, such as one for adapters, passes the method on."""
        generates = any(type(module).__module__.startswith("transformers") for module in model.modules())
        return ["generate"] * (generates and callable(getattr(model, "generate", None)))

    def as_loaded(self, model: nn.Module, stored: dict[str, Stored]) -> dict[str, Stored]:
        for inner in _outermost(model, "transformers.modeling_utils", "PreTrainedModel"):
            stored = _as_loaded(inner, stored) if _has_conversions() else stored
        return stored

    def as_saved(self, model: nn.Module, state: dict[str, Stored]) -> dict[str, Stored]:
        if not is_of_transformers(model) or not _has_conversions():
            return state
        from transformers.core_model_loading import revert_weight_conversion

        with refusing("transformers can't convert the weights for saving", "Save sw.full_state_dict(model) instead."):
            return converted(functools.partial(revert_weight_conversion, model), state)

    def export(self, model: nn.Module, folder: Path, world: World) -> bool:
        if is_ours := has_adapters(model) and not is_of_diffusers(model):
            export_peft(model, folder, world)
        return is_ours

    def describe(self, model: nn.Module, folder: Path, index: Mapping[str, object]) -> None:
        if any(map(is_tuner, model.modules())):
            return  # with a configuration, from_pretrained would open it with random weights in those layers
        config: Any = getattr(model, "config", None)
        if is_of_transformers(model):
            config = copy.deepcopy(config)
            config.architectures = [type(model).__name__]
            for each in (config, *(getattr(config, name, None) for name in config.sub_configs)):
                if each is not None:
                    each.dtype = model.dtype  # from_pretrained rounds the weights to it
        for each in (config, getattr(model, "generation_config", None)):
            if save := getattr(each, "save_pretrained", None):
                save(folder)


class Diffusers(Library):
    def as_loaded(self, model: nn.Module, stored: dict[str, Stored]) -> dict[str, Stored]:
        stored = dict(stored)
        for inner in _outermost(model, "diffusers.models.modeling_utils", "ModelMixin"):
            if rename := getattr(inner, "_fix_state_dict_keys_on_load", None):
                rename(stored)
        return stored

    def export(self, model: nn.Module, folder: Path, world: World) -> bool:
        if is_ours := has_adapters(model) and is_of_diffusers(model):
            export_lora(model, folder, world)
        return is_ours

    def describe(self, model: Any, folder: Path, index: Mapping[str, object]) -> None:
        if is_of_diffusers(model):
            from diffusers.utils import SAFE_WEIGHTS_INDEX_NAME

            model.save_config(folder)
            (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index))


def _hooking_once(model: Any) -> Callable[[], None]:
    """Some trainers turn checkpointing off and on in every step, and each new hook would need a new capture."""
    own = model.enable_input_require_grads

    @functools.wraps(own)
    def enable_input_require_grads() -> None:
        if not getattr(model, "_require_grads_hooks", None):
            own()

    return enable_input_require_grads


def _outermost(model: nn.Module, module: str, name: str) -> Iterator[Any]:
    if is_a(model, module, name):
        yield model
    else:
        for child in model.children():
            yield from _outermost(child, module, name)


def _has_conversions() -> bool:
    """They came with transformers 5."""
    return importlib.util.find_spec("transformers.conversion_mapping") is not None


def _as_loaded(model: Any, stored: dict[str, Stored]) -> dict[str, Stored]:
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    names = {alias: True for name in model.state_dict() for alias in (name, name.replace(".base_layer.", "."))}  # peft
    spare = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    found, groups = dict[str, Stored](), dict[str, dict[str, str]]()
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, names)
        if name in names and pattern is not None:
            groups.setdefault(name, {})[key] = pattern
        elif name in names or key in names or not any(re.search(ignored, name) for ignored in spare):
            found.setdefault(name if name in names else key, stored[key])

    def convert(name: str, patterns: dict[str, str], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(by_pattern[next(iter(patterns.values()))])
        for key, pattern in patterns.items():
            converter.add_tensor(name, key, pattern, tensors[key])
        results = converter.convert(name, model=model, config=model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}

    for name, patterns in groups.items():
        with refusing(
            f"transformers can't make {name} from {next(iter(patterns))} and {len(patterns) - 1} other tensors",
            "Build the model from these weights' configuration, unquantised.",
        ):
            found |= converted(functools.partial(convert, name, patterns), {key: stored[key] for key in patterns})
    return found
