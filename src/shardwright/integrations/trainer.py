"""The one new line of a script that uses transformers' Trainer, or a subclass such as TRL's."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from shardwright.api.parallelize import parallelize
from shardwright.checkpoint.staging import staged
from shardwright.checkpoint.wholes import gathered, split_like_parameters
from shardwright.errors import ShardwrightError
from shardwright.integrations.accelerator import check_accelerator
from shardwright.integrations.first_call import first_call, keeping_random_state
from shardwright.integrations.kinds import is_a, is_parallelized
from shardwright.integrations.methods import all_are_saving, fetched_for_saving, gathered_for_saving, runs_to_save
from shardwright.integrations.reference import shard_both
from shardwright.ranks.world import World
from shardwright.runtime.entry import sharded_of
from shardwright.tensors.parameters import Replaced

Trainer = TypeVar("Trainer")
TESTED = "transformers 5.27 and accelerate 1.16"
RELIED_ON = {  # Trainer's methods, and their parameters
    "save_model": ("output_dir", "_internal_call"),
    "_save": ("output_dir", "state_dict"),
    "_save_optimizer_and_scheduler": ("output_dir",),
    "_load_optimizer_and_scheduler": ("checkpoint",),
    "_prepare_inputs": ("inputs",),
    "compute_loss": ("num_items_in_batch",),
    "get_batch_samples": ("epoch_iterator", "num_batches", "device"),
}
CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # its name today, and in earlier releases
OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adafactor", "adagrad", "rmsprop", "sgd")  # others read raw memory
OPTIMIZER_FILE, SCHEDULER_FILE = "optimizer.pt", "scheduler.pt"


def attach(trainer: Trainer, **options: Any) -> Trainer:
    """Shard a trainer's model, and its reference model if it has one. Every rank must call this, before `train`.

    The trainer then logs, predicts and saves what it would under DDP. The options are those of `parallelize`, which
    plans for the trainer's first batch unless `args` or `kwargs` give another.
    """
    world = World.of(options.get("mesh"), options.get("timeout"))
    world.together(lambda: _check(trainer, world, options))
    with keeping_random_state(*vars(trainer).values()):
        _shard(trainer, world, options | {"batch": "local"})
    return trainer


def _check(trainer: Any, world: World, options: dict[str, Any]) -> None:
    if not is_a(trainer, "transformers.trainer", "Trainer"):
        raise ShardwrightError(
            f"attach takes a transformers.Trainer, and this is a {type(trainer).__name__}. In a loop of your own, call "
            "sw.parallelize(model, kwargs=batch, batch='local')."
        )
    _check_version(trainer)
    check_accelerator(trainer.accelerator)
    args, model = trainer.args, trainer.model
    builds_optimizer = trainer.optimizer is None and trainer.optimizer_cls_and_kwargs is None
    conflicts = [
        (is_parallelized(model), "The trainer's model is already sharded. Call attach once, in place of parallelize."),
        (
            trainer.model_wrapped is not model,
            "The trainer has already wrapped its model for training. Call attach before train.",
        ),
        (options.get("batch", "local") != "local", "Each rank of a trainer has batches of its own. Drop batch=."),
        (
            trainer.model_init is not None,
            "With model_init the trainer builds a new model that is not sharded. Pass the model itself.",
        ),
        (args.n_gpu > 1, f"This process would use {args.n_gpu} GPUs. Start one for each, with torchrun."),
        (
            (args.world_size, args.device.type) != (world.size, world.device.type),
            f"The trainer runs on {args.world_size} {args.device.type} ranks, and the model would be sharded over "
            f"{world.size} {world.device.type} ranks. Give a mesh of all ranks, and pass use_cpu=True for CPU ranks.",
        ),
        (
            builds_optimizer and args.optim not in OPTIMIZERS,
            f"optim={getattr(args.optim, 'value', args.optim)!r} is not known to work on sharded tensors. Choose from "
            f"{', '.join(OPTIMIZERS)}, or pass one written in PyTorch as optimizer_cls_and_kwargs.",
        ),
        (
            args.auto_find_batch_size,
            "auto_find_batch_size lets one rank start again while the others wait. Choose a batch size.",
        ),
        (
            args.use_liger_kernel,
            "use_liger_kernel changes the model after it has been planned for. Drop it; compile=True fuses operators.",
        ),
        (
            args.ddp_broadcast_buffers is False
            and any(getattr(module, "track_running_stats", False) for module in model.modules()),
            "The ranks of a sharded model share rank 0's running statistics. Drop ddp_broadcast_buffers=False.",
        ),
    ]
    for message in (message for applies, message in conflicts if applies):
        raise ShardwrightError(message)


def _check_version(trainer: Any) -> None:
    base = sys.modules["transformers.trainer"].Trainer
    missing = [
        f"Trainer.{name}({', '.join(parameters)})"
        for name, parameters in RELIED_ON.items()
        if not hasattr(base, name) or set(parameters) - set(inspect.signature(getattr(base, name)).parameters)
    ]
    missing += [] if _checkpointing_name(trainer.args) else [CHECKPOINTING[0]]
    if missing:
        raise ShardwrightError(
            f"attach relies on {missing[0]}, which transformers {sys.modules['transformers'].__version__} lacks. "
            f"Install {TESTED}, which it is tested with."
        )


def _shard(trainer: Any, world: World, options: dict[str, Any]) -> None:
    model, reference = trainer.model, getattr(trainer, "ref_model", None)
    trains = trainer.train_dataset is not None
    setting = _checkpointing_name(trainer.args)
    if getattr(trainer.args, setting) and trains:
        _enable_checkpointing(model, getattr(trainer.args, f"{setting}_kwargs"))
    recomputes = getattr(trainer.args, setting) and options.get("plan") is None
    defaults: dict[str, Any] = {"recompute": "frugal"} if recomputes else {}
    with _in_mode(model, trains):
        if "args" not in options and "kwargs" not in options:
            options["args"], options["kwargs"] = first_call(trainer)

    def shard(more: dict[str, Any]) -> None:
        with _in_mode(model, trains), trainer.accelerator.autocast():
            parallelize(model, **defaults | options | more)

    if isinstance(reference, nn.Module) and reference is not model:
        shard_both(world, model, reference, options, shard)
    else:
        shard({})
    trainer.__class__ = _with_sharded_checkpoints(trainer.__class__)
    if trainer.optimizer is not None:
        _move_optimizer(trainer.optimizer)


def _enable_checkpointing(model: Any, given: dict[str, Any] | None) -> None:
    """As train will, so that the call that is planned for is the one that it makes."""
    settings = dict(given or {})
    own = {name: settings.pop(name) for name in ("every_n_layers", "offload") if name in settings}
    if name := _checkpointing_name(model, "_enable"):
        getattr(model, f"{name}_enable")(**{f"{name}_kwargs": settings or None}, **own)


def _checkpointing_name(holder: object, suffix: str = "") -> str:
    return next((name for name in CHECKPOINTING if hasattr(holder, name + suffix)), "")


@contextlib.contextmanager
def _in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    before = {module: module.training for module in model.modules()}
    model.train(training)
    try:
        yield
    finally:
        for module, was_training in before.items():
            module.training = was_training


def _move_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """One that the script has built, from the parameters as they were."""
    state = optimizer.state_dict()
    for group in optimizer.param_groups:
        group["params"] = [x.successor if isinstance(x, Replaced) else x for x in group["params"]]
    if state["state"]:
        optimizer.load_state_dict(split_like_parameters(state, optimizer))


@functools.cache
def _with_sharded_checkpoints(kind: type) -> Any:
    """The new methods come just before Trainer's own, so that those of a subclass still run, and lead to them."""
    base = sys.modules["transformers.trainer"].Trainer
    sharded = type("ShardedTrainer", (_Checkpoints, base), {})
    return type(kind.__name__, (sharded,) if kind is base else (kind, sharded), {"__module__": kind.__module__})


class _Checkpoints:
    """In the files that DDP writes, so that each can resume from the other's, on any number of ranks."""

    model: Any
    args: Any
    optimizer: Any
    lr_scheduler: Any
    is_in_train: bool
    push_to_hub: Any

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Earlier releases of Trainer call _save only on the rank that writes, which needs the others' shards."""
        if self.args.should_save or self._is_overridden("_save"):  # which may count on that
            super().save_model(output_dir, _internal_call)  # type: ignore[misc]
            return
        self._save(output_dir or self.args.output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub()  # which saves again, and uploads from the first rank alone

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        sharded, save = sharded_of(self.model), super()._save  # type: ignore[misc]
        world, state = sharded.world, state_dict or self.model.state_dict(keep_vars=True)
        folder = Path(output_dir or self.args.output_dir)
        all_are_due = self.is_in_train and not self._is_overridden("_save") and not self._is_overridden("save_model")
        if not all_are_due and not all_are_saving(sharded.device_mesh, world, "save_model"):
            if self.args.should_save:
                save(output_dir, fetched_for_saving(self.model, state, folder))
            return
        state = gathered_for_saving(self.model, state, folder, world, self.args.should_save)

        def write() -> None:
            if self.args.should_save:
                save(output_dir, state)
            elif runs_to_save(self.model):
                self.model.save_pretrained(folder, state_dict=state, is_main_process=False)

        world.together(write)

    def _is_overridden(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is not getattr(_Checkpoints, method)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        world = sharded_of(self.model).world
        state = gathered(self.optimizer.state_dict(), Path(output_dir), world, self.args.should_save)

        def write() -> None:
            with staged(Path(output_dir)) as new:
                torch.save(state, new / OPTIMIZER_FILE)
                torch.save(self.lr_scheduler.state_dict(), new / SCHEDULER_FILE)

        world.together(lambda: write() if self.args.should_save else None)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Trainer's own would put the whole state on each device."""

        def read(folder: Path) -> None:
            if (folder / OPTIMIZER_FILE).is_file() and (folder / SCHEDULER_FILE).is_file():
                state = torch.load(folder / OPTIMIZER_FILE, map_location="cpu", weights_only=True, mmap=True)
                self.optimizer.load_state_dict(split_like_parameters(state, self.optimizer))
                self.lr_scheduler.load_state_dict(torch.load(folder / SCHEDULER_FILE, weights_only=True))

        if checkpoint is not None:
            sharded_of(self.model).world.together(lambda: read(Path(checkpoint)))
