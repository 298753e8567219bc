"""The call that a trainer would make first, found without a trace in its data or in any random state."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from shardwright.capture.reach import reachable
from shardwright.errors import ShardwrightError, refusing
from shardwright.integrations.kinds import overriding

FIX = "Pass an example of the model's inputs, as in sw.attach(trainer, kwargs=batch)."
SOME_TOKENS = 256  # of a completion with no limit
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Reached(BaseException):
    """Not an Exception, which the trainer's code might catch."""

    def __init__(self, module: nn.Module, arguments: Arguments) -> None:
        self.module, self.arguments = module, arguments


def call_reached(model: nn.Module, step: Callable[[], object]) -> Reached | None:
    """Run a step until it calls the model, or a part of it that has weights."""

    def stop(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise Reached(module, (args, kwargs))

    with contextlib.ExitStack() as stack:
        for module in (x for x in model.modules() if next(x.parameters(), None) is not None):
            stack.enter_context(module.register_forward_pre_hook(stop, prepend=True, with_kwargs=True))
        try:
            step()
        except Reached as reached:
            return reached.with_traceback(None)
    return None


def first_call(trainer: Any) -> Arguments:
    """With all ranks. compute_loss decides what the model is given, so it runs until it reaches the model."""
    batch, items = _first_batch(trainer)
    generates = isinstance(batch, list) and hasattr(trainer, "max_completion_length")
    batch = _completed(trainer, batch) if generates else batch

    def step() -> None:
        if not generates:
            trainer.compute_loss(trainer.model, trainer._prepare_inputs(copy.copy(batch)), num_items_in_batch=items)
        elif score := getattr(trainer, "_get_per_token_logps_and_entropies", None):
            score(trainer.model, *batch.values(), trainer.max_completion_length or SOME_TOKENS)

    numbers = {name: x for name, x in vars(trainer).items() if type(x) in (int, float)}  # which it may count in
    with (
        overriding(trainer, **numbers | {"current_gradient_accumulation_steps": 1}),
        refusing("The trainer fails before it calls the model", FIX),
    ):
        reached = call_reached(trainer.model, step)
        # Or else the trainer calls the model's parts by themselves.
        return reached.arguments if reached and reached.module is trainer.model else ((), dict(batch))


def _completed(trainer: Any, rows: list[dict[str, Any]]) -> dict[str, Tensor]:
    """Like prompts with their longest completions. Generating real ones would call the script's reward functions."""
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    prompt = max(len(tokenizer(str(row.get("prompt")))["input_ids"]) for row in rows)
    shape = trainer.args.per_device_train_batch_size, prompt + (trainer.max_completion_length or SOME_TOKENS)
    ids = torch.randint(len(tokenizer), shape).to(trainer.args.device)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _first_batch(trainer: Any) -> tuple[Any, Any]:
    """And its number of labels."""
    name = "eval_dataset" if trainer.train_dataset is None else "train_dataset"
    rows = getattr(trainer, name)
    rows = next(iter(rows.values())) if isinstance(rows, dict) else rows
    if rows is None:
        raise ShardwrightError(f"The trainer has no data to plan for. {FIX}")
    # A stream has a position, and a collator may have a generator. They share the rest with their copies.
    shared = {id(x): x for x in (trainer, trainer.model, trainer.processing_class, trainer.accelerator)}
    shared |= {id(module): module for module in trainer.model.modules()}
    with refusing("Can't copy the data's stream or collator, to read a batch without using it up", FIX):
        rows = copy.deepcopy(rows, shared) if isinstance(rows, IterableDataset) else rows
        collator = copy.deepcopy(trainer.data_collator, shared)
    with (
        overriding(trainer, data_collator=collator, _eval_dataloaders={}, **{name: rows}),
        keeping_random_state(rows, collator),
    ):
        loader = trainer.get_train_dataloader() if name == "train_dataset" else trainer.get_eval_dataloader()
        batches, items = trainer.get_batch_samples(iter(loader), 1, trainer.args.device)
    # accelerate would go on taking the unfinished loader for the current one, and save its state.
    if trainer.accelerator.gradient_state.active_dataloader is loader:
        loader.end()
    trainer.accelerator._dataloaders[:] = [x for x in trainer.accelerator._dataloaders if x is not loader]
    if not batches:
        raise ShardwrightError(f"The trainer's {name} gives no batch. {FIX}")
    return batches[0], items


@contextlib.contextmanager
def keeping_random_state(*holders: object) -> Iterator[None]:
    """Of the global generators, and of those that the holders lead to."""
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    generators = random, np.random, torch.default_generator, *on_gpus, *reachable(holders)
    with contextlib.ExitStack() as stack:
        for restore in filter(None, map(_restorer, generators)):
            stack.callback(restore)
        yield


def _restorer(x: Any) -> Callable[[], object] | None:
    state: Any
    if x is random or type(x) is random.Random:
        state = x.getstate()
        return lambda: x.setstate(state)
    if x is np.random or isinstance(x, np.random.RandomState | torch.Generator):
        state = x.get_state()
        return lambda: x.set_state(state)
    if isinstance(x, np.random.Generator):
        state = x.bit_generator.state
        return lambda: setattr(x.bit_generator, "state", state)
    return None
