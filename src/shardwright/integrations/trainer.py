"""The one new line of a script that uses a trainer. Here is transformers', with subclasses such as TRL's."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shardwright.api.changes import has_changed, options_for
from shardwright.api.parallelize import parallelize
from shardwright.checkpoint.staging import staged
from shardwright.checkpoint.wholes import gathered, split_like_parameters
from shardwright.errors import ShardwrightError
from shardwright.integrations.accelerator import check_accelerator
from shardwright.integrations.first_call import first_call, keeping_random_state
from shardwright.integrations.kinds import is_a, is_parallelized, overriding
from shardwright.integrations.lightning import attach_to_lightning, is_of_lightning
from shardwright.integrations.methods import all_are_saving, fetched_for_saving, gathered_for_saving, runs_to_save
from shardwright.integrations.only_loss import OnlyLoss, as_called
from shardwright.integrations.quantised import as_quantised
from shardwright.integrations.reference import least_memory, shard_both
from shardwright.ranks.world import World
from shardwright.runtime.entry import sharded_of
from shardwright.tensors.sharded import whole_tensor

Trainer = TypeVar("Trainer")
TESTED = "transformers 5.27 and accelerate 1.16"
RELIED_ON = {  # Trainer's methods, and their parameters
    "save_model": ("output_dir", "_internal_call"),
    "_save": ("output_dir", "state_dict"),
    "_save_optimizer_and_scheduler": ("output_dir",),
    "_load_optimizer_and_scheduler": ("checkpoint",),
    "_inner_training_loop": ("batch_size",),
    "_prepare_inputs": ("inputs",),
    "compute_loss": ("num_items_in_batch",),
    "get_batch_samples": ("epoch_iterator", "num_batches", "device"),
}
CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # its name today, and in earlier releases
OPTIMIZER_FILE, SCHEDULER_FILE = "optimizer.pt", "scheduler.pt"


def attach(trainer: Trainer, **options: Any) -> Trainer:
    """Shard a trainer's model, and its reference model if it has one. Every rank must call this, before training.

    The trainer then logs, predicts and saves what it would under DDP. The options are those of `parallelize`, which
    plans for the trainer's first batch unless `args` or `kwargs` give another.
    """
    if is_of_lightning(trainer, "trainer", "Trainer"):
        attach_to_lightning(trainer, options)
    else:
        _attach(trainer, options)
    return trainer


def _attach(trainer: Any, options: dict[str, Any]) -> None:
    world = World.of(options.get("mesh"), options.get("timeout"))
    world.together(lambda: _check(trainer, world, options))
    _shard_what_fits(trainer, world, options)
    trainer.__class__, trainer.sharding_options = _attached(trainer.__class__), options
    if sender := getattr(trainer, "vllm_generation", None):
        sender._iter_named_params = functools.partial(_whole_weights, trainer.model, sender._iter_named_params)


def _check(trainer: Any, world: World, options: dict[str, Any]) -> None:
    if not is_a(trainer, "transformers.trainer", "Trainer"):
        raise ShardwrightError(
            f"attach takes a Trainer of transformers or Lightning, and this is a {type(trainer).__name__}. In a loop "
            "of your own, call sw.parallelize(model, kwargs=batch, batch='local')."
        )
    _check_version(trainer)
    check_accelerator(trainer.accelerator)
    args, model = trainer.args, trainer.model
    optim = getattr(args.optim, "value", args.optim)
    builds_optimizer = trainer.optimizer is None and trainer.optimizer_cls_and_kwargs is None
    conflicts = [
        (is_parallelized(model), "The trainer's model is already sharded. Call attach once, in place of parallelize."),
        (
            trainer.model_wrapped is not model,
            "The trainer has already wrapped its model for training. Call attach before train.",
        ),
        (options.get("batch", "local") != "local", "Each rank of a trainer has batches of its own. Drop batch=."),
        (args.n_gpu > 1, f"This process would use {args.n_gpu} GPUs. Start one for each, with torchrun."),
        (
            (args.world_size, args.device.type) != (world.size, world.device.type),
            f"The trainer runs on {args.world_size} {args.device.type} ranks, and the model would be sharded over "
            f"{world.size} {world.device.type} ranks. Give a mesh of all ranks, and pass use_cpu=True for CPU ranks.",
        ),
        (
            builds_optimizer and optim in ("lomo", "adalomo"),
            f"optim={optim!r} steps in backward, on each rank's own gradient, so that under DDP each rank trains other "
            "weights. Use adafactor or sgd.",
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


def _shard_what_fits(trainer: Any, world: World, options: dict[str, Any]) -> None:
    """auto_find_batch_size starts from the largest batch that has a plan."""
    while True:
        try:
            with keeping_random_state(*vars(trainer).values()):
                return _shard(trainer, world, options | {"batch": "local"})
        except ShardwrightError as error:
            may_shrink = trainer.args.auto_find_batch_size and trainer._train_batch_size > 1
            if not may_shrink or options.keys() & {"args", "kwargs"} or not least_memory(world, error):
                raise
            trainer._train_batch_size = int(0.9 * trainer._train_batch_size)  # as accelerate would


def _shard(trainer: Any, world: World, options: dict[str, Any]) -> None:
    model, reference = trainer.model, getattr(trainer, "ref_model", None)
    trains = trainer.train_dataset is not None
    setting = _checkpointing_name(trainer.args)
    if getattr(trainer.args, setting) and trains:
        _enable_checkpointing(model, getattr(trainer.args, f"{setting}_kwargs"))
    recomputes = getattr(trainer.args, setting) and options.get("plan") is None
    defaults: dict[str, Any] = {"recompute": "frugal"} if recomputes else {}
    if trainer.args.use_liger_kernel or trainer.accelerator.state.dynamo_plugin.backend.value == "INDUCTOR":
        defaults["compile"] = True
    with _in_mode(model, trains):
        if is_own := "args" not in options and "kwargs" not in options:
            options["args"], options["kwargs"] = first_call(trainer)

    def shard(more: dict[str, Any]) -> None:
        with _in_mode(model, trains), trainer.accelerator.autocast(), torch.enable_grad():
            call = {"args": as_called(trainer, options.get("args", ()), options.get("kwargs"))} if is_own else {}
            parallelize(model, **defaults | options | call | more)

    if isinstance(reference, nn.Module) and reference is not model and not is_parallelized(reference):
        shard_both(world, model, reference, options, shard)
    else:
        shard({})
    model.broadcast_buffers = trainer.args.ddp_broadcast_buffers is not False


def _whole_weights(model: nn.Module, own: Callable[[], Iterator[tuple[str, Tensor]]]) -> Iterator[tuple[str, Tensor]]:
    """For vLLM. Every rank goes through them, though only the first may send them."""
    with as_quantised(model):
        yield from ((name, whole_tensor(x)) for name, x in own())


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


@functools.cache
def _attached(kind: type) -> Any:
    """The new methods come just before Trainer's own, so that those of a subclass still run, and lead to them."""
    base = sys.modules["transformers.trainer"].Trainer
    sharded = type("ShardedTrainer", (_Trials, _Checkpoints, OnlyLoss, base), {})
    return type(kind.__name__, (sharded,) if kind is base else (kind, sharded), {"__module__": kind.__module__})


class _Trials:
    def train(self, *args: Any, **kwargs: Any) -> Any:
        """The programs fuse what Liger's kernels would, and its patch would replace the sharded model's forward."""
        with overriding(sys.modules["transformers.trainer"], apply_liger_kernel=lambda *args, **kwargs: None):
            return super().train(*args, **kwargs)  # type: ignore[misc]

    def _inner_training_loop(self: Any, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        """By now `train` has had a new model from model_init, and the trial's arguments. DDP would wrap it only now."""
        if is_new := not is_parallelized(self.model):
            vars(self.callback_handler).update(model=self.model, optimizer=None, lr_scheduler=None)
            self.accelerator.free_memory()  # the last model's
        if is_new or (self.model_wrapped is self.model and has_changed(self.model)):
            options = options_for(self.model, self.sharding_options)
            _shard_what_fits(self, World.of(options.get("mesh"), options.get("timeout")), options)
            batch_size = self._train_batch_size
        return super()._inner_training_loop(batch_size, *args, **kwargs)  # type: ignore[misc]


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
