"""The plan, as users hold it."""

import os
from collections.abc import Callable

from torch import fx

from shardwright.errors import ShardwrightError, did_you_mean
from shardwright.layout.layout import Pin, as_pin
from shardwright.layout.mesh import Mesh, checked_rank
from shardwright.lowering.staging import part_with
from shardwright.planning.plan_file import read_plan, write_plan
from shardwright.prediction.simulator import Collective
from shardwright.prediction.steps import first_program
from shardwright.report import listing, page, text
from shardwright.search.alternatives import Alternative, alternatives
from shardwright.search.search import Outcome
from shardwright.search.summary import Summary


class Plan:
    """How a model is split over a mesh. Its figures are predictions, for the busiest rank over one training step."""

    def __init__(self, summary: Summary, outcome: Callable[[], Outcome] | None = None) -> None:
        """Use `shardwright.plan` or `Plan.load`."""
        self._summary, self._outcome = summary, outcome

    @property
    def mesh(self) -> Mesh:
        return self._summary.mesh

    @property
    def step_seconds(self) -> float:
        """Of forward, backward and an AdamW update."""
        return self._summary.figures.step

    @property
    def peak_bytes(self) -> int:
        return self._summary.figures.peak

    @property
    def host_bytes(self) -> int:
        """What a rank offloads to the host's memory. `peak_bytes` is the device's."""
        return sum(self._summary.figures.offloaded[kind] for kind in self._summary.policy.offload.host)

    @property
    def sent_bytes(self) -> int:
        return sum(collective.bytes for collective in self.collectives)

    @property
    def collectives(self) -> list[Collective]:
        """One step's, in the order in which they start."""
        return list(self._summary.figures.collectives)

    @property
    def stages(self) -> list[list[str]]:
        """For each stage of the pipeline, the names of its modules. Without a pipeline there is one stage."""
        if staging := self._summary.staging:
            return [staging.modules(stage) for stage in range(staging.stages)]
        return [list(dict.fromkeys(map(part_with, self._summary.parameters)))]

    @property
    def micro_batches(self) -> int:
        return self._summary.staging.micro_batches if self._summary.staging else 1

    @property
    def startup(self) -> listing.Startup:
        """For each parameter's name, the axes over which it is replicated, and so must start equal."""
        return listing.Startup(self._summary)

    def sharding(self, name: str) -> Pin:
        """How a parameter is stored or an input is split, in the form of a pin."""
        tensors = self._summary.inputs | self._summary.parameters
        if _checked_name(name, "named_parameters()") not in tensors:
            raise ShardwrightError(
                f"The plan has no parameter or input {name!r}.{did_you_mean(name, tensors)} "
                "Use a name from named_parameters() or from forward's arguments."
            )
        shape, layout = tensors[name]
        return as_pin(len(shape), layout, self.mesh)

    def program(self, rank: int) -> fx.GraphModule:
        """That rank's forward, to print. In a pipeline, that of its first chunk, for one micro-batch."""
        solution = self._details("program").solution
        return listing.readable(first_program(solution, checked_rank(rank, self.mesh)))

    def strategies(self, name: str) -> list[Alternative]:
        """Every strategy for that module's main operator: the chosen one, and then the others by cost."""
        return alternatives(self._details("strategies"), _checked_name(name, "named_modules()"))

    def explain(self) -> str:
        return text.explain(self._summary)

    def html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one page. It plans FSDP, alone and with tensor parallel, to compare with."""
        path = _checked_path(path, "plan.html")
        page.write_page(self._summary, self._outcome() if self._outcome else None, path)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_plan(self._summary, _checked_path(path, "plan.json"))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        return Plan(read_plan(_checked_path(path, "plan.json")))

    def __str__(self) -> str:
        return text.brief(self._summary)

    def __repr__(self) -> str:
        return f"<Plan for {self.mesh}>"

    def __reduce__(self) -> tuple[type["Plan"], tuple[Summary]]:
        return Plan, (self._summary,)

    def _details(self, member: str) -> Outcome:
        if self._outcome is None:
            raise ShardwrightError(
                f"{member}() needs the model's graph, which a plan file doesn't hold. "
                f"Call sw.plan(model, args, kwargs, plan=loaded).{member}(...); a model on meta will do."
            )
        return self._outcome()


def summary_of(plan: Plan) -> Summary:
    return plan._summary


def _checked_name(name: object, source: str) -> str:
    if not isinstance(name, str):
        raise ShardwrightError(f"The name is of type {type(name).__name__}. Pass a string, such as one from {source}.")
    return name


def _checked_path(path: object, example: str) -> str:
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or "\0" in name:
        raise ShardwrightError(f"The path is {path!r:.80}. Pass a file's name, such as {example!r}.")
    return name
