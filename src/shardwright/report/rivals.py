"""What the usual recipes would give for the same model, batch, devices and memory."""

from dataclasses import replace
from typing import NamedTuple

from shardwright.errors import ShardwrightError
from shardwright.layout.mesh import Mesh
from shardwright.prediction.simulator import Figures
from shardwright.search.search import Outcome, search
from shardwright.search.summary import Summary


class Entry(NamedTuple):
    mesh: Mesh
    figures: Figures
    recomputed: int  # blocks


def rivals(summary: Summary, outcome: Outcome) -> dict[str, Entry | str]:
    """For a recipe that doesn't fit or apply, the reason."""
    ranks, cluster = summary.mesh.size, summary.request.cluster
    prepared = outcome.problem.propagation.prepared._replace(pins={})
    request = replace(summary.request, pins={}, search=True, precedent=None)

    def attempt(mesh: Mesh | None, **recipe: tuple[str, ...]) -> Entry | str:
        try:
            found = search(prepared, replace(request, mesh=mesh, recipe=recipe))
        except ShardwrightError as error:
            return str(error)
        return Entry(found.problem.mesh, found.figures, len(found.solution.policy.recomputed))

    entries, mixed = {"FSDP": attempt(Mesh(dp=ranks), fsdp=("dp",))}, "FSDP with tensor parallel"
    widths = [width for width in range(2, ranks) if ranks % width == 0]
    if not widths:
        return entries | {mixed: f"Doesn't apply: {summary.mesh} can't be laid out on two axes."}
    # The search tries every width, but only of a whole cluster.
    width = max((width for width in widths if width <= cluster.devices_per_host), default=widths[0])
    mesh = None if ranks == cluster.size else Mesh(dp=ranks // width, tp=width)
    return entries | {mixed: attempt(mesh, fsdp=("dp",), tensor=("tp",))}
