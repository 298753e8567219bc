"""Export a model with adapters in the files from which its library loads them onto the base model."""

import tempfile
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from shardwright.checkpoint.wholes import gathered
from shardwright.errors import ShardwrightError
from shardwright.integrations.kinds import is_a, overriding
from shardwright.integrations.methods import gathered_for_saving, runs_to_save, staged_with_card
from shardwright.ranks.world import World
from shardwright.tensors.state import distinct_state, whole_on_cpu

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def export_peft(model: Any, folder: Path, world: World) -> None:
    """For a model of peft, or one of transformers. Trained weights of the base model go in the adapters' file."""
    is_peft, state = is_a(model, "peft", "PeftModel"), world.together(lambda: model.state_dict(keep_vars=True))
    trained = _trained(model, state)
    for adapter in () if is_peft else set(model.peft_config) - set(model.active_adapters()):
        if any(adapter in name.split(".") for name in trained):
            raise ShardwrightError(
                f"The adapter {adapter} is trained but not active, and transformers saves only the active one. Export "
                "each to a folder of its own, after set_adapter."
            )
    state = gathered_for_saving(model, state, folder, world, world.rank == 0)

    def save(place: Path, is_main_process: bool) -> None:
        with overriding(model, should_save_on_this_rank=lambda *args: is_main_process):
            type(model).save_pretrained(model, str(place), state_dict=dict(state), is_main_process=is_main_process)

    def write() -> None:
        if world.rank == 0:
            prefix = "" if is_peft else "base_model.model."
            base = {prefix + name: whole_on_cpu(state[name]) for name in trained if not _is_adapter(model, name)}
            with staged_with_card(folder) as new:
                save(new, True)
                for file in new.rglob(ADAPTER_WEIGHTS) if base else ():
                    written = {name: x.clone() for name, x in load_file(file).items()}
                    save_file(base | written, file, {"format": "pt"})
        elif runs_to_save(model):
            with tempfile.TemporaryDirectory() as unused:
                save(Path(unused), False)

    world.together(write)


def export_lora(model: Any, folder: Path, world: World) -> None:
    """For a model of diffusers. Several adapters get a subfolder each."""
    state = world.together(lambda: model.state_dict(keep_vars=True))
    for name in (name for name in _trained(model, state) if not _is_adapter(model, name)):
        raise ShardwrightError(
            f"{name} is trained, and diffusers' files of adapters have no place for it. Freeze it, or save "
            "sw.full_state_dict(model)."
        )
    state |= gathered({k: x for k, x in state.items() if _is_adapter(model, k)}, folder, world, keep=world.rank == 0)

    def write() -> None:
        with staged_with_card(folder) as new, overriding(model, state_dict=lambda *args, **kwargs: dict(state)):
            for adapter in model.peft_config:
                model.save_lora_adapter(new / adapter if len(model.peft_config) > 1 else new, adapter)

    world.from_first(write)


def _trained(model: Any, state: dict[str, Tensor]) -> list[str]:
    """Running statistics change in training, even in a frozen module."""
    norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    statistics = {id(x) for module in norms for x in module.buffers(recurse=False)}
    return [name for name, x in distinct_state(state)[0].items() if x.requires_grad or id(x) in statistics]


def _is_adapter(model: Any, name: str) -> bool:
    return not model.peft_config.keys().isdisjoint(name.split("."))
