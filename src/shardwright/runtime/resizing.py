"""Serve new sizes without a capture, once one kind of call has been captured at a few."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import torch

from shardwright.capture import Call
from shardwright.capture.symbolic import Dims, Region
from shardwright.errors import ShardwrightError
from shardwright.lowering.family import Family, Table
from shardwright.lowering.laws import Undetermined
from shardwright.lowering.program import Program
from shardwright.lowering.template import form
from shardwright.runtime.bound import Bound
from shardwright.runtime.world import World

log = logging.getLogger("shardwright")
LEAST_SAMPLES = 3  # two fix a law, and a third checks it
MOST_SAMPLES = 24
ATTEMPTS = 3  # in a row
PATIENCE = 16  # captures without a family, after which the user is told


class Sample(NamedTuple):
    call: Call  # on meta
    program: Program
    origin: int


class General(NamedTuple):
    region: Region
    family: Family
    bound: Bound


class Resizer:
    """For calls that differ only in their tensors' sizes. All ranks take the same decisions."""

    def __init__(
        self, world: World, make_region: Callable[[Call, Dims], Region], bind: Callable[[Family], Bound]
    ) -> None:
        self._world, self._make_region, self._bind = world, make_region, bind
        self._samples: list[Sample] = []
        self._forms: dict[Program, tuple[int, ...]] = {}  # each rank's
        self._generals: list[General] = []
        self._regions: list[Region] = []
        self._is_tried, self._failures = False, 0

    @property
    def history(self) -> tuple[int, ...]:
        return tuple(sample.origin for sample in self._samples)

    def add(self, call: Call, program: Program, origin: int) -> None:
        tensors = [torch.empty_like(x, device="meta").requires_grad_(x.requires_grad) for x in call.tensors]
        self._samples = [*self._samples, Sample(call.with_tensors(tensors), program, origin)][-MOST_SAMPLES:]
        self._is_tried = False

    def find(self, call: Call) -> tuple[General, Table] | None:
        """Asks no other rank."""
        for general in reversed(self._generals):
            if (sizes := general.region.sizes(call.shapes)) is not None:
                try:
                    return general, general.family.at(sizes)
                except Undetermined:
                    continue
        return None

    def learn(self) -> bool:
        """Make a family of the newest sample and its like, with all ranks. Returns whether there is a new one."""
        if len(self._samples) < LEAST_SAMPLES or self._is_tried or self._failures >= ATTEMPTS:
            return False
        self._forms = {
            program: self._forms.get(program) or tuple(self._world.gather(form(program)))
            for _, program, _ in self._samples
        }
        newest, self._is_tried = self._samples[-1], True
        alike = [sample for sample in self._samples if self._forms[sample.program] == self._forms[newest.program]]
        if len(alike) < LEAST_SAMPLES:
            if len(self._samples) == PATIENCE and not self._generals:
                self._warn("its operators, or a float that it uses, differ from size to size")
            return False
        try:
            general = self._world.together(lambda: self._generalise(alike, newest))
        except ShardwrightError as error:
            self._failures += 1
            if self._failures == ATTEMPTS:
                self._warn(str(error))
            return False
        self._failures = 0
        superseded = [old for old in self._generals if set(old.family.samples) <= set(general.family.samples)]
        self._generals = [*(old for old in self._generals if old not in superseded), general]
        return True

    def _generalise(self, alike: list[Sample], newest: Sample) -> General:
        shapes = zip(*(sample.call.shapes for sample in alike), strict=True)
        dims = tuple(tuple(d for d, sizes in enumerate(zip(*x, strict=True)) if len(set(sizes)) > 1) for x in shapes)
        region = next((r for r in self._regions if r.dims == dims and r.sizes(newest.call.shapes) is not None), None)
        if region is None:
            self._regions.append(region := self._make_region(newest.call, dims))
        inside = {program: sizes for call, program, _ in alike if (sizes := region.sizes(call.shapes)) is not None}
        if len(inside) < LEAST_SAMPLES:
            raise ShardwrightError(
                "it branches on a size, or needs one as a plain number, as len() and some operators do"
            )
        # A tensor made from a size is a constant of a captured graph, and is computed in a symbolic one.
        if any(len(program.solution.graph.constants) != region.constants for program in inside):
            raise ShardwrightError("it makes a tensor from a size, as in torch.tensor(length). Use torch.full")
        try:
            family = Family(list(inside), list(inside.values()))
        except Undetermined:
            raise ShardwrightError("it needs a size that is no product of those that forward computes") from None
        return General(region, family, self._bind(family))

    def _warn(self, reason: str) -> None:
        if self._world.rank == 0:
            log.warning("The model is captured again for new shapes, so pad batches to a few. The cause: %s", reason)
