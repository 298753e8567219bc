"""A module's forward on the sharded weights: by a program if the call can be captured, and otherwise as it is."""

import contextlib
import functools
import inspect
import logging
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright import torch_private
from shardwright.capture import Call, Capture, Target
from shardwright.capture.patches import is_capturing
from shardwright.capture.refusal import RUN_TWICE
from shardwright.capture.state import ambient
from shardwright.errors import ShardwrightError
from shardwright.graph.tracer import undisturbed
from shardwright.lowering.solution import Solution
from shardwright.ranks.agreement import are_equal, check_call, concatenate_rows, require_equal
from shardwright.ranks.heap import keep_freed_memory
from shardwright.ranks.world import World
from shardwright.runtime.autograd import Run
from shardwright.runtime.binding import Binding
from shardwright.runtime.captures import Captures, Known
from shardwright.runtime.decoding import Caller
from shardwright.runtime.local import LocalCalls
from shardwright.runtime.model import NewParametersError, ShardedModel
from shardwright.runtime.programs import Built
from shardwright.runtime.reads import reads_of
from shardwright.runtime.replay import Replay, cannot_repeat
from shardwright.tensors.sharded import ShardedTensor, whole_tensor

log = logging.getLogger("shardwright")
KEPT_KINDS = 16
ATTRIBUTE = "shardwright_entry"
OWN_STATE = "each rank has state of its own in it, so no other can serve its call"
OTHER_PARAMETERS = "its parameters have changed. As under DDP, new ones aren't averaged until you parallelize it again"
GIVEN_WEIGHTS = "functional_call gives it other weights"
NOT_COMPILED = "torch.compile doesn't reach into a parallelized model. Give Shardwright compile=True in its place."


class EntryPoint:
    def __init__(self, sharded: ShardedModel, path: str, module: nn.Module, local: LocalCalls | None) -> None:
        self.local, self.number = local, sharded.next_origin()
        self.sharded, self.path, self.module, self.world = sharded, path, module, sharded.model_group
        target = Target(sharded.model, path, sharded.summary.request.precision, self.world.device, bool(local))
        self._target = target._replace(serves_others=target.is_local and self.world.size > 1)
        self._caller = Caller(self, self._target, self._run, functools.partial(as_one_call, self), self._report)
        self.activity = f"call {path or 'the model'}"
        self._own_forward = vars(module).get("forward")
        self._kinds: dict[Hashable, Captures] = {}
        self._varying: dict[Hashable, list[tuple[int, int]]] = {}  # the example's dimensions that differ between ranks
        if torch_private.is_compiled(module) and self.is_news(NOT_COMPILED):
            log.warning(NOT_COMPILED)
        own = self._own_forward
        entering = _entering_once(_as_method(own)) if own else _entering(type(module).forward)
        self.door = types.MethodType(entering, module)
        self.keeps: Callable[[Any], Any] | None = None  # of the next call's result, all that its caller will read
        vars(module).update({ATTRIBUTE: self, "forward": self.door})

    @property
    def forward(self) -> Callable[..., Any]:
        """As the user wrote it."""
        return self._own_forward or type(self.module).forward.__get__(self.module)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_capturing():
            return self.forward(*args, **kwargs)
        return self.sharded.decoder(self._caller, args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call that no decoding program serves."""
        if self.local and self.sharded.plain.only_reads:
            return self.local.while_reading(self, self.forward, args, kwargs)
        if self.world.device.type == "cpu":
            keep_freed_memory()
        sharded, keeps, self.keeps = self.sharded, self.keeps, None
        if not (keeps or self.path) and sharded.asks_caller:
            keeps = reads_of(sys._getframe(1))
        forward = keeping(self.forward, keeps)
        call = whole_call(self.world, Call(forward, args, kwargs), sharded.per_rank and not self.path)
        if self.local:
            return self.local(self, call)
        if sharded.plain.noted is not None:
            return sharded.plain.run(call)
        sharded.plain.write_back()
        if (binding := self.binding_for(call)) and not binding.fits:
            sharded.accumulation.give_up_room()
            sharded.programs.recompute_all()
            binding = self.binding_for(call)
        if binding:
            with sharded.seeds.of_calls(self.world, binding.executable.is_random) as seeds:
                parts = (run := Run(binding, Replay(self, call, sharded))).start(
                    seeds[0], call.tensors + call.token_map
                )
            return run.result(parts, call.tensors)
        if sharded.plain.is_running:
            return sharded.plain.run(call)
        self._require_equal_settings({})
        with sharded.running(self.activity):
            return sharded.plain.run(call)

    def accepts(self, call: Call) -> bool:
        """Whether a graph can take these arguments."""
        if obstacle := call.obstacle() or GIVEN_WEIGHTS * self.sharded.is_given_weights(self.path):
            self._report({self.path: obstacle})
        return not obstacle

    def known_for(self, call: Call) -> Known | None:
        """For a call that this rank has alone."""
        if not self.accepts(call):
            return None
        captures = self._captures(call)
        if known := captures.find(call):
            return known
        with self._unprofiled():
            return self._capture(call, captures)

    def binding_for(self, call: Call, known: Known | None = None) -> Binding | None:
        """With all the ranks that have this call. Gives nothing for a call that must run as plain Python."""
        captures = self._captures(call) if known or self.accepts(call) else None
        known = known or (self._packed(captures.find(call), call) if captures else None)
        binding = self._find_binding(known, call) if known else None
        if not self._check(call, known, binding) and captures:
            with self._unprofiled():
                known, binding = self._prepare(call, captures, known)
        self._report(known.capture.graph.plain if known else {})
        if known and binding and self._target.serves_others and not are_equal(self.world.control, known.buffers()):
            self._report({self.path: OWN_STATE})
            return None
        if known and known.changes_state and call.grad_enabled and torch_private.is_checkpointed():
            self._report({self.path: f"it changes its state {RUN_TWICE}"})
            return None
        if binding and binding.misjudges_writes(call.tensors):
            self._report({self.path: "it changes an input that is strided, or shares memory with another"})
            return None
        if known and binding and self._expects_penalty(call) and (reason := cannot_repeat(known.capture)):
            self._report({self.path: f"an input needs a gradient, as for a penalty, and {reason}"})
            return None
        return binding

    @contextlib.contextmanager
    def _unprofiled(self) -> Iterator[None]:
        """A profile must not count what runs on stand-ins."""
        with undisturbed(), torch_private.one_profiled_event(f"prepare to {self.activity}"):
            yield

    def _packed(self, known: Known | None, call: Call) -> Known | None:
        known = known and known.for_tokens(call, known.listed(call), None, self.world.device)
        return known.at_home if known and self.sharded.routes_tokens else known

    def _expects_penalty(self, call: Call) -> bool:
        """Checkpointing makes such inputs too, and its second run must be like its first."""
        has_leaf = self.local and call.grad_enabled and any(x.requires_grad and x.is_leaf for x in call.tensors)
        return bool(has_leaf) and not (torch_private.is_in_backward() or torch_private.is_checkpointed())

    def capture_of(self, call: Call, binding: Binding) -> Capture | None:
        return self._captures(call).behind(binding, call)

    def is_news(self, cause: str) -> bool:
        """Whether this rank should warn of it: only the first does, and once for the whole model."""
        was_told = cause in self.sharded.told
        self.sharded.told.add(cause)
        return self.world.is_first and not was_told

    def adopt(self, call: Call, capture: Capture, solution: Solution | None) -> None:
        """With all ranks. The capture that the plan was made for."""
        if self.local and (dims := _differing_dims(self.sharded.world, call)) and not capture.graph.plain:
            self._varying[call.key()] = dims
            return
        known = self._captures(call).add(call, capture, self.sharded.next_origin())
        if not capture.graph.plain:
            self._compare(known)
        if solution and not capture.graph.plain:
            self._bind(known, (), self.sharded.programs.build(capture, known.form, (), solution))

    def _captures(self, call: Call) -> Captures:
        kind = call.key(), ambient(self.world.device), type(self.module).forward, getattr(call.forward, "keeps", None)
        found, varying = self._kinds.pop(kind, None), self._varying.get(kind[0], ())
        self._kinds[kind] = found or Captures(self.world, self._target, self.sharded.packs_tokens, varying)
        if len(self._kinds) > KEPT_KINDS:
            del self._kinds[next(iter(self._kinds))]
        return self._kinds[kind]

    def _find_binding(self, known: Known, call: Call) -> Binding | None:
        values = known.capture.variables.values(call)
        if (binding := known.bindings.get(values)) and self.sharded.programs.is_current(binding.origin):
            return binding
        found = self.sharded.programs.serving(known.form, values)
        return self._bind(known, values, found[0]) if found else None

    def _bind(self, known: Known, values: tuple[Any, ...], built: Built) -> Binding:
        known.keep(values, Binding(self.sharded, self.activity, known, built, values))
        return known.bindings[values]

    def _check(self, call: Call, known: Known | None, binding: Binding | None) -> bool:
        """Whether all ranks are ready to do the same."""
        is_plain = not known or bool(known.capture.graph.plain)
        is_ready = known and (is_plain or (binding and not known.buffers_were_changed()))
        program = known and (known.origin, binding.origin if binding else 0, *known.capture.variables.values(call))
        origin = hash(program) % 2**48 if is_ready else 0
        facts = {"autocast or the default type": ambient(self.world.device)[1:], "the numbers passed": call.numbers}
        return check_call(self.world, self.activity, call, facts, origin)

    def _prepare(self, call: Call, captures: Captures, known: Known | None) -> tuple[Known | None, Binding | None]:
        """With all ranks."""
        origins = self.world.gather(known and (known.origin, known.capture.variables.values(call)))
        if not known or len(set(origins)) > 1:
            known = self._packed(self._capture(call, captures), call)
        if known and not known.capture.graph.plain and known.form is None:
            self._compare(known)
        if not known or known.capture.graph.plain:
            return known, None
        if not self.local:
            check_call(self.world, self.activity, call, {}, 0, known.buffers())
        values = known.capture.variables.values(call)
        built, binding = self.sharded.programs.agree_on(known.capture, known.form, values), known.bindings.get(values)
        return known, binding if binding and binding.origin == built.origin else self._bind(known, values, built)

    def _capture(self, call: Call, captures: Captures) -> Known | None:
        """With all ranks."""
        self.world.together(lambda: self.sharded.check_new_parameters(self.path, self.module))
        if any(self.world.gather(self.sharded.has_other_parameters(self.path, self.module))):
            self._report({self.path: OTHER_PARAMETERS})
            return None
        was_refused, known = captures.was_refused, captures.make(call, self.sharded.next_origin())
        if was_refused and not captures.was_refused:  # as when a first call fills a cache
            self._withdraw_reports()
        return known

    def _compare(self, known: Known) -> None:
        known.form, digest = self.sharded.programs.form(known.capture)
        graph, differs = known.capture.graph, len(set(self.world.gather(digest))) > 1
        if self._target.serves_others and (differs or graph.updates):
            graph.plain[self.path] = OWN_STATE
        elif differs:
            known.others = [None]  # so that it serves no call
            self._require_equal_settings({"the operators that the model runs, or their constants": f"{digest:x}"})

    def _require_equal_settings(self, more: dict[str, Any]) -> None:
        facts: dict[str, Any] = {}
        for path, module in self.module.named_modules(prefix=self.path):
            settings = {name: repr(x) for name, x in vars(module).items() if type(x) in (bool, float)}
            settings |= {
                f"{name}.requires_grad": repr(x.requires_grad) for name, x in module.named_parameters("", False)
            }
            facts |= {f"the setting {f'{path}.{name}'.lstrip('.')}": value for name, value in settings.items()}
        require_equal(self.world, facts | more, "Build the same model on every rank, and change it alike on all")

    def _report(self, reasons: dict[str, str]) -> None:
        for module, reason in reasons.items():
            if self.is_news(reason):
                log.warning("%s runs as plain Python on gathered weights, because %s", module or "The model", reason)
            self.sharded.summary.plain.setdefault(module, reason)

    def _withdraw_reports(self) -> None:
        plain = self.sharded.summary.plain
        for module in [module for module in plain if f".{module}.".startswith(f".{self.path}".rstrip(".") + ".")]:
            del plain[module]


def open_entry_points(sharded: ShardedModel) -> EntryPoint:
    """Once the parameters are sharded, each module that holds any becomes one. Returns the model's own."""
    sharded.parameters.update(sharded.model.named_parameters(remove_duplicate=False))
    sharded.told.update([NOT_COMPILED] * sharded.is_compiled)
    local = LocalCalls(sharded, sharded.requests) if sharded.requests else None
    for path, module in sharded.model.named_modules():
        if names := [name for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)]:
            sharded.plain.serve(module, {name: f"{path}.{name}".lstrip(".") for name in names})
        has_forward = type(module).forward is not nn.Module.forward or "forward" in vars(module)
        if not path or (has_forward and any(True for _ in module.parameters())):
            EntryPoint(sharded, path, module, local)
    return vars(sharded.model)[ATTRIBUTE]


def as_one_call(entry: EntryPoint, method: Callable[..., Any]) -> Callable[..., Any]:
    """For a method that calls the model as often as it likes, such as to decode."""
    sharded, local = entry.sharded, entry.local

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_capturing():
            return method(*args, **kwargs)
        whole = whole_call(sharded.world, Call(method, args, kwargs), per_rank=False)
        with sharded.decoder.looping(whole):
            if local and not sharded.plain.is_running and (local.has_whole_weights or local.is_alone(method.__name__)):
                return local.run_alone(whole)
            with sharded.running(f"call {method.__name__}"):
                return sharded.plain.run(whole)

    return call


def sharded_of(model: nn.Module) -> ShardedModel:
    entry = vars(model).get(ATTRIBUTE) if isinstance(model, nn.Module) else None
    if entry is None or entry.path:
        raise ShardwrightError(f"This {type(model).__name__} is not parallelized. Pass what sw.parallelize returned.")
    return entry.sharded


@functools.cache
def _entering(forward: Callable[..., Any]) -> Callable[..., Any]:
    """One function for all of a class's modules, so that capture sees equal blocks as equal."""
    return _entering_once(forward)


def _entering_once(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def enter(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if ATTRIBUTE not in vars(module):  # a plain copy, with a wrapper that the script has put around this
            return forward(module, *args, **kwargs)
        return uncompiled(module, _enter, args, kwargs)

    return enter


def _enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return vars(module)[ATTRIBUTE](args, kwargs)
    except NewParametersError:
        sharded = vars(module)[ATTRIBUTE].sharded
        if sharded.plain.is_running or not sharded.parallelize_again:
            raise
    with torch.inference_mode(False):
        sharded.parallelize_again()
    return vars(module)[ATTRIBUTE](args, kwargs)


def uncompiled(module: nn.Module, function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(module, *arguments)`, out of the reach of the script's own torch.compile."""
    if not torch_private.is_in_compiled_code():
        return function(module, *arguments)
    torch_private.break_graph(NOT_COMPILED)
    return _enter_from_compiled_code(module, function, arguments)


@torch_private.behind_graph_break
def _enter_from_compiled_code(module: nn.Module, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    entry = vars(module)[ATTRIBUTE]
    if entry.is_news(NOT_COMPILED):
        log.warning(NOT_COMPILED)
    torch_private.keep_dynamo_out_of("shardwright")
    return function(module, *arguments)


def _as_method(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Scripts read a forward's signature to learn which inputs it takes."""

    def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    signature = inspect.signature(forward)
    first = inspect.Parameter("module_", inspect.Parameter.POSITIONAL_ONLY)
    vars(method).update(__signature__=signature.replace(parameters=[first, *signature.parameters.values()]))
    vars(method).update(forward=forward)  # for capture's watch, which looks into no closure of ours
    return method


def keeping(forward: Callable[..., Any], keeps: Callable[[Any], Any] | None) -> Callable[..., Any]:
    if not keeps:
        return forward
    narrowed = functools.wraps(forward)(lambda *args, **kwargs: keeps(forward(*args, **kwargs)))
    vars(narrowed).update(keeps=keeps, function=getattr(forward, "__func__", None))  # for capture's watch
    return narrowed


def _differing_dims(world: World, call: Call) -> list[tuple[int, int]]:
    """Each input and dimension whose size isn't the same on all ranks."""
    inputs = enumerate(zip(call.names, call.shapes, strict=True))
    sizes = {(index, dim): (name, dim, size) for index, (name, shape) in inputs for dim, size in enumerate(shape)}
    shared = set.intersection(*world.gather(set(sizes.values())))
    return [place for place, size in sizes.items() if size not in shared]


def whole_call(world: World, call: Call, per_rank: bool) -> Call:
    """With plain tensors on this rank's device. The arguments stay the caller's own where they are such already."""
    tensors: list[Tensor] = [
        (whole_tensor(x) if isinstance(x, ShardedTensor | DTensor) else x).to(world.device) for x in call.tensors
    ]
    if per_rank and world.size > 1:
        tensors = concatenate_rows(world, call, tensors)
    is_unchanged = all(new is old for new, old in zip(tensors, call.tensors, strict=True))
    return call if is_unchanged else call.with_tensors(tensors)
