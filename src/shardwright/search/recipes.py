"""Recipes, as preferences among a node's options. They speak of factors and never of modules.

A style returns tests, best first. The first that any option passes narrows that axis, and cost decides the rest.
"""

from collections.abc import Callable
from typing import NamedTuple

from shardwright.layout.mesh import Mesh, axis_index
from shardwright.rules.rule import PIPELINES, Role, Rule
from shardwright.rules.strategy import Choice, Cut
from shardwright.search.megatron import Wanted
from shardwright.search.propagation import Kind, Tag
from shardwright.search.request import Request


class Candidate(NamedTuple):
    """One use of one axis at one node."""

    kind: Kind
    rule: Rule
    choice: Choice
    tags: frozenset[Tag]
    wanted: Wanted | None = None  # by Megatron's layout

    @property
    def name(self) -> str:
        return self.choice.name if isinstance(self.choice, Cut) else ""

    @property
    def role(self) -> Role | None:
        return self.rule.roles.get(self.name)

    @property
    def result_dim(self) -> int | None:
        return self.rule.places[-1][self.name].dim if self.splits(-1) else None

    @property
    def pieces(self) -> int:
        """The most ranks that it can keep busy."""
        return (self.choice.size or self.rule.sizes[self.name]) if isinstance(self.choice, Cut) else 1

    def splits(self, tensor: int) -> bool:
        return self.name in self.rule.places[tensor]


Test = Callable[[Candidate], bool]
Style = Callable[[Kind, Rule], list[Test]]


def whole(c: Candidate) -> bool:
    return not c.name


def split(c: Candidate) -> bool:
    return bool(c.name)


def no_pipeline(c: Candidate) -> bool:
    """The axis carries no implementation's own transfers. A style takes those only by their role."""
    return c.role not in PIPELINES


def batch(c: Candidate) -> bool:
    return "batch" in c.tags and no_pipeline(c)


def features(c: Candidate) -> bool:
    return no_pipeline(c) and any(c.splits(index) for index, is_weight in enumerate(c.kind.weights) if is_weight)


def width(c: Candidate) -> bool:
    return (features(c) and c.role != "experts") or c.role == "panels"


def vocabulary(c: Candidate) -> bool:
    return features(c) and not c.splits(-1)


def megatron(c: Candidate) -> bool:
    if not c.wanted or not c.splits(c.wanted.tensor):
        return False
    return c.rule.places[c.wanted.tensor][c.name].dim == c.wanted.dim and (no_pipeline(c) or c.role == "panels")


def rows(c: Candidate) -> bool:
    return split(c) and no_pipeline(c) and not features(c)


def sequence(c: Candidate) -> bool:
    return rows(c) and "sequence" in c.tags and c.splits(-1)


def not_tokens(c: Candidate) -> bool:
    return split(c) and c.tags.isdisjoint({"batch", "sequence"}) and no_pipeline(c)


def heads(c: Candidate) -> bool:
    return not_tokens(c) and c.splits(0) and c.splits(-1) and (c.splits(1) or c.role == "heads")


def routes(c: Candidate) -> bool:
    return c.role == "routes"


def is_weight(kind: Kind) -> bool:
    return kind.weights[-1]


def is_projection(kind: Kind, rule: Rule) -> bool:
    return rule.heavy and any(kind.weights[:2]) and not is_weight(kind)


def is_attention(kind: Kind, rule: Rule) -> bool:
    return bool(rule.flops) and not any(kind.weights[:2])


def data(kind: Kind, rule: Rule) -> list[Test]:
    if is_weight(kind):
        return [whole]
    return [batch, rows, whole] if is_projection(kind, rule) else [batch, no_pipeline]


def tensor(kind: Kind, rule: Rule) -> list[Test]:
    """How the norms between the pairs are split follows from the costs, and so does a projection with no pair."""
    if is_projection(kind, rule):
        return [megatron, vocabulary if rule.looks_up else width, whole]
    return [heads, no_pipeline] if is_attention(kind, rule) else [megatron, no_pipeline]


def ulysses(kind: Kind, rule: Rule) -> list[Test]:
    if is_projection(kind, rule):
        return [sequence, lambda c: rows(c) or whole(c)]
    if is_attention(kind, rule):
        return [heads, no_pipeline]
    return [whole] if kind.role == "parameter" else [no_pipeline]


def ring(kind: Kind, rule: Rule) -> list[Test]:
    if is_attention(kind, rule):  # with a dense mask, or written out by hand, it gathers K and V instead
        return [lambda c: c.role == "ring", sequence, no_pipeline]
    return ulysses(kind, rule)


def grid_row(kind: Kind, rule: Rule) -> list[Test]:
    if is_weight(kind):
        return [no_pipeline]
    return [*[lambda c: c.role == "grid row"] * is_projection(kind, rule), *data(kind, rule)]


def grid_column(kind: Kind, rule: Rule) -> list[Test]:
    if is_projection(kind, rule):
        return [lambda c: c.role == "grid column", lambda c: features(c) and c.splits(-1), no_pipeline]
    if is_attention(kind, rule):
        return [heads, no_pipeline]
    if kind.role == "operator" and not is_weight(kind):
        return [lambda c: not_tokens(c) and c.name in c.rule.combined, lambda c: not_tokens(c) or whole(c)]
    return [no_pipeline]


def expert(kind: Kind, rule: Rule) -> list[Test]:
    """All but the experts is data parallel."""
    if is_weight(kind):
        return [lambda c: "experts" in c.tags, whole]
    return [routes, lambda c: c.role == "experts", *data(kind, rule)]


def free(kind: Kind, rule: Rule) -> list[Test]:
    return [lambda c: True]


def completion(axis: int) -> Style:
    """With the search off, an axis goes where a pin has spread, and nowhere else."""

    def implied(c: Candidate) -> bool:
        return axis in c.tags and no_pipeline(c)

    def style(kind: Kind, rule: Rule) -> list[Test]:
        return [implied, whole] if kind.role == "operator" else [lambda c: implied(c) or whole(c)]

    return style


def _in_projection(test: Test) -> Test:
    return lambda c: is_projection(c.kind, c.rule) and test(c)


def _has_batch(c: Candidate) -> bool:
    return batch(c) and not is_weight(c.kind)


class AxisUse(NamedTuple):
    style: Style
    proof: Test = no_pipeline  # passed at some node if the model can use the style
    needs: str = ""  # what the proof looks for, in words
    splits_weights: bool = False  # as they are used
    fills_axis: bool = False  # prefers a factor with a piece for every rank
    name: str = ""  # of the style, or nothing if the recipe doesn't name the axis
    shards_storage: bool = False
    gathers_weights: bool = False  # whether a parameter may be stored otherwise than it is used


_BATCH = "a batch of more than one row, in the first dimension of the inputs, that reaches a product"
_DATA = AxisUse(data, _has_batch, _BATCH)
_SEQUENCE = "attention over a sequence"
_GRID = "a product with a weight matrix, and a batch of more than one row"
# What a style does with each of its axes. The last entry stands for any further ones.
STYLES: dict[str, list[AxisUse]] = {
    "fsdp": [_DATA],  # first, because it may share its axis with a later one
    "data": [_DATA],
    "tensor": [
        AxisUse(tensor, _in_projection(features), "a product with a weight", splits_weights=True, fills_axis=True)
    ],
    "ulysses": [AxisUse(ulysses, _in_projection(sequence), _SEQUENCE)],
    "ring": [AxisUse(ring, _in_projection(sequence), _SEQUENCE)],
    "2.5d": [
        AxisUse(grid_row, _in_projection(lambda c: c.role == "grid row"), _GRID, splits_weights=True),
        AxisUse(grid_column, _in_projection(lambda c: c.role == "grid column"), _GRID, splits_weights=True),
        _DATA._replace(needs=_GRID),
    ],
    "expert": [AxisUse(expert, routes, "a mixture of experts that runs as grouped products over sorted tokens")],
    "pipeline": [AxisUse(free)],  # on which no operator is split
}


def axis_uses(request: Request, mesh: Mesh) -> list[AxisUse]:
    uses = [
        AxisUse(free if request.search else completion(axis), gathers_weights=request.search)
        for axis in range(len(mesh.shape))
    ]
    for name, by_position in STYLES.items():
        for position, axis_name in enumerate(request.recipe.get(name, ())):
            sharded = axis_name in request.recipe.get("fsdp", ())
            use = by_position[min(position, len(by_position) - 1)]
            axis = axis_index(mesh, axis_name, f"The recipe's {name!r}")
            uses[axis] = use._replace(name=name, shards_storage=sharded, gathers_weights=sharded)
    return uses
