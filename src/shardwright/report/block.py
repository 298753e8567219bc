"""One block's graph: a row for each step, joined by lines at the left, with its layouts and collectives."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from shardwright.graph.ir import Node, Value, is_view, op_name
from shardwright.graph.model import block_of, fork, parameter
from shardwright.layout.layout import PARTIAL, Layout, as_pin
from shardwright.layout.mesh import Mesh
from shardwright.layout.reshard import Step, backward_path, forward_path
from shardwright.lowering.program import Program
from shardwright.report.markup import Markup, join, note, table, tag

MAX_STEPS = 48
LANE = 14


@dataclass
class Inflow:
    """What feeds a step, and the collectives on the way: each is a kind and a caption."""

    sources: set[int] = field(default_factory=set)  # earlier steps
    weights: list[Value] = field(default_factory=list)
    forward: list[tuple[str, str]] = field(default_factory=list)
    backward: list[tuple[str, str]] = field(default_factory=list)

    def take(self, other: "Inflow") -> None:
        """Only a value's first reader shows what it took to get it."""
        self.sources |= other.sources
        self.weights += other.weights
        self.forward += other.forward
        self.backward += other.backward
        other.forward, other.backward = [], []


@dataclass
class Vertex:
    """A heavy operator, or a run of light ones in one module."""

    nodes: list[Node]
    inflow: Inflow
    is_heavy: bool = False


def typical_block(program: Program) -> str:
    """The middle one of the blocks that take longest. A model without blocks is its own."""
    seconds = defaultdict[str, float](float)
    for task in program.tasks:
        seconds[block_of(task.module)] += task.seconds
    seconds.pop("", None)
    longest = max(seconds.values(), default=0)
    large = [block for block, total in seconds.items() if total >= 0.8 * longest]
    return large[len(large) // 2] if large else ""


def block_graph(program: Program, block: str) -> Markup:
    vertices, solution = _vertices(program, block), program.solution
    shown, rows = vertices[:MAX_STEPS], []
    for vertex, lines in zip(shown, _lines(shown), strict=True):
        last = vertex.nodes[-1] if vertex.nodes else None
        name = (last.module.removeprefix(block).lstrip(".") or "(itself)") if last else "(its inputs)"
        operators = ", ".join(dict.fromkeys(op_name(node.op) for node in vertex.nodes))
        weights = [
            tag("div", _placed(w, solution.layout(w), solution.mesh)) for w in dict.fromkeys(vertex.inflow.weights)
        ]
        cells = [
            join([tag("b" if vertex.is_heavy else "span", name), tag("small", operators)]),
            join(weights),
            _placed(last.result, solution.layout(last.result), solution.mesh) if last else "",
            _pills(vertex.inflow.forward),
            _pills(vertex.inflow.backward),
        ]
        rows.append(tag("tr", lines, *(tag("td", cell) for cell in cells)))
    header = "", "step", "weights, as stored", "result", "forward, before or in it", "backward, in or after it"
    caption = (
        "Shapes are whole, and a name after a size is the axis that splits it. Views are left out. "
        "Neighbouring weights' collectives travel together."
    )
    caption += " Backward runs this block's forward again." * (block in solution.policy.recomputed)
    caption += " Backward gathers the weights again." * solution.policy.regather
    caption += f" The first {MAX_STEPS} of {len(vertices)} steps are drawn." * (len(vertices) > MAX_STEPS)
    return join([table(header, rows, "graph"), note(caption)])


def _vertices(program: Program, block: str) -> list[Vertex]:
    solution, vertices = program.solution, [Vertex([], Inflow())]
    inflows: dict[Value, Inflow] = {}
    moved: set[tuple[Value, Layout]] = set()
    for node, strategy in solution.strategies.items():
        if node.op is parameter:
            inflows[node.result] = Inflow(weights=[node.result])
            continue
        if block_of(node.module) != block and node.op is not fork:
            continue
        inflow = Inflow()
        for operand, layout in zip(node.operands, strategy.operands, strict=True):
            if operand.node in solution.strategies or operand in solution.graph.inputs.values():
                inflow.take(inflows.get(operand) or Inflow({0}))
            if operand.node in solution.strategies and (operand, layout) not in moved:
                moved.add((operand, layout))
                path, what = (solution.layout(operand), layout), " (weight)" * (operand in program.rank.weights)
                inflow.forward += _collectives(forward_path(*path), solution.mesh, what)
                inflow.backward += _collectives(backward_path(*path), solution.mesh, what) * operand.requires_grad
        exchanges = program.rank.job(node, strategy).exchanges
        for captions, traffic in zip((inflow.forward, inflow.backward), exchanges, strict=True):
            captions += [(each.kind, f"{each.kind} over {'+'.join(each.group.axes)}") for each in traffic]
        if node.op is fork or is_view(node):
            inflows.update(dict.fromkeys(node.results, inflow))
            continue
        last, is_heavy = vertices[-1], strategy.rule.heavy
        if is_heavy or last.is_heavy or not last.nodes or last.nodes[-1].module != node.module:
            vertices.append(Vertex([], Inflow(), is_heavy))
        vertices[-1].nodes.append(node)
        vertices[-1].inflow.take(inflow)
        vertices[-1].inflow.sources.discard(len(vertices) - 1)
        inflows.update((result, Inflow({len(vertices) - 1})) for result in node.results)
    return vertices


def _collectives(path: Iterable[Step], mesh: Mesh, what: str) -> list[tuple[str, str]]:
    steps = (step for step in path if step.communicates)
    return [(step.kind, f"{step.kind} over {'+'.join(mesh.names[a] for a in step.axes)}{what}") for step in steps]


def _lines(vertices: list[Vertex]) -> list[Markup]:
    """Each row's piece of the edges. A result keeps a lane of its own down to its last reader."""
    last_read = {source: index for index, vertex in enumerate(vertices) for source in vertex.inflow.sources}
    lanes: dict[int, int] = {}
    pieces, width = [], 0
    for index, vertex in enumerate(vertices):
        passing = {source: x for source, x in lanes.items() if last_read[source] > index}
        own = next(x for x in range(LANE // 2, LANE * (len(passing) + 1), LANE) if x not in passing.values())
        path = [f"M{x} 0V100" for x in passing.values()]
        path += [f"M{lanes[source]} 0Q{lanes[source]} 50 {own} 50" for source in sorted(vertex.inflow.sources)]
        path += [f"M{own} 50V100"] * (index in last_read)
        lanes, width = passing | ({index: own} if index in last_read else {}), max(width, own + LANE // 2)
        dot = tag("path", d=f"M{own} 50h.01", class_="heavy" if vertex.is_heavy else "light")
        pieces.append(join([tag("path", d="".join(path)), dot]))
    drawings = (tag("svg", p, viewBox=f"0 0 {width} 100", preserveAspectRatio="none", width=width) for p in pieces)
    return [tag("td", drawing, class_="edges", style=f"width:{width}px;min-width:{width}px") for drawing in drawings]


def _placed(value: Value, layout: Layout, mesh: Mesh) -> Markup:
    parts: list[str] = []
    for extent, axes in zip(value.shape, as_pin(value.ndim, layout, mesh), strict=True):
        parts += [", "] * bool(parts) + [str(extent)]
        parts += [tag("em", axes if isinstance(axes, str) else "+".join(axes))] if axes else []
    summed = [name for name, placement in zip(mesh.names, layout, strict=True) if placement == PARTIAL]
    remark = tag("small", f"to be summed over {'+'.join(summed)}") if summed else ""
    return join([tag("code", "[", *parts, "]"), remark])


def _pills(collectives: list[tuple[str, str]]) -> Markup:
    counts = Counter(collectives).items()
    return join(tag("div", f"{n} × " * (n > 1) + text, class_="pill", data_kind=kind) for (kind, text), n in counts)
