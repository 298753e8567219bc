"""A plan as text. Repeated blocks appear once, so its length doesn't grow with the model's depth."""

import textwrap
from collections.abc import Iterable, Sequence

from shardwright.formatting import counted, duration, size
from shardwright.graph.model import pattern
from shardwright.layout.layout import as_chunked, as_pin, holder, splits
from shardwright.layout.mesh import Mesh
from shardwright.prediction.simulator import Collective
from shardwright.report.names import condensed, elided, grouped, merged
from shardwright.search.summary import Placed, Summary

WIDTH = 110
MAX_ROWS = 14  # of collectives
MAX_BLOCKS = 4
MAX_NAMES = 20  # lines of them, in one section
THE_MODEL = "(the model)"
APPROXIMATE = "These figures are only approximate: they may miss the work, activations and transfers of plain Python."


def headline(summary: Summary) -> list[str]:
    figures = summary.figures
    collectives = figures.collectives
    times = [f"{duration(part)} {kind}" for kind, part in figures.seconds.items() if part]
    sizes = [f"{size(part)} {kind}" for kind, part in figures.memory.items() if part]
    reserve = summary.request.cluster.device.memory - summary.request.limit
    savings = ["weights are gathered again for backward"] * summary.policy.regather
    savings += ["keeps only the products' results"] * summary.policy.selective
    savings += [f"recomputes {counted(len(summary.policy.recomputed), 'block')}"] * bool(summary.policy.recomputed)
    savings += [f"runs wide regions in up to {summary.policy.tiles} slices of tokens"] * bool(summary.policy.tiles)
    offload, lying = summary.policy.offload, []
    for lead, kinds in (("host  ", offload.host), ("folder", offload.disk)):
        total = size(sum(figures.offloaded[kind] for kind in kinds))
        lying += _wrapped(f"  {lead}  {total}: ", [f"{size(figures.offloaded[kind])} {kind}" for kind in kinds])
    return [
        f"Plan for {summary.mesh}. Predicted for the busiest rank:",
        *_wrapped(f"  step    {duration(figures.step)}: ", times),
        *_wrapped(f"  memory  {size(figures.peak)} of {size(summary.request.limit)}: ", sizes),
        *lying,
        *_wrapped("  reserve ", [f"{size(reserve)} of the device, for the runtime and the allocator"] * (reserve > 0)),
        f"  sends   {size(sum(c.bytes for c in collectives))} in {counted(len(collectives), 'collective')}",
        *_wrapped("  saves   ", savings),
        *_wrapped("  assumes ", list(summary.assumptions)),
        *[f"  search  {gap(summary)}"] * bool(summary.gap),
        *textwrap.wrap(APPROXIMATE * bool(summary.plain), WIDTH, initial_indent="  ", subsequent_indent="  "),
    ]


def gap(summary: Summary) -> str:
    return f"too wide to be exact: a lower bound for this mesh is {summary.gap:.1%} below the plan's estimated cost"


def brief(summary: Summary) -> str:
    lines = [*headline(summary), *_layouts("Inputs", summary.inputs, summary.mesh)]
    lines += _layouts("Parameters", summary.parameters, summary.mesh)
    return "\n".join([*lines, *_stages(summary), *_replicated(summary), *_plain(summary)])


def explain(summary: Summary) -> str:
    sections = [
        headline(summary),
        _layouts("Inputs", summary.inputs, summary.mesh),
        _layouts("Parameters", summary.parameters, summary.mesh),
        _stages(summary),
        _blocks(summary),
        _collectives(summary),
        _loads(summary),
        _replicated(summary),
        _plain(summary),
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)


def in_words(placed: Placed, mesh: Mesh) -> str:
    ndim = len(placed.shape)
    nouns = ["rows", "columns"] if ndim == 2 else ["elements"] if ndim == 1 else [f"dim {d}" for d in range(ndim)]
    pin = as_pin(ndim, placed.layout, mesh)
    parts = [f"{noun} over {a if isinstance(a, str) else '+'.join(a)}" for noun, a in zip(nouns, pin, strict=True) if a]
    view, _ = as_chunked(placed.shape, placed.layout, mesh)
    parts += ["on its stage"] * bool(holder(placed.layout))
    return (", ".join(parts) or "replicated") + (f", seen as {list(view)}" if view != placed.shape else "")


def table(rows: Sequence[Sequence[str]], numeric: Iterable[int] = ()) -> list[str]:
    widths, right = [max(map(len, column)) for column in zip(*rows, strict=True)], set(numeric)
    cells = ([c.rjust(widths[i]) if i in right else c.ljust(widths[i]) for i, c in enumerate(row)] for row in rows)
    return ["  " + "  ".join(row).rstrip() for row in cells]


def _layouts(title: str, tensors: dict[str, Placed], mesh: Mesh) -> list[str]:
    def heading(placed: Placed) -> str:
        pin = as_pin(len(placed.shape), placed.layout, mesh) if splits(placed.layout) else "(None, ...)"
        return f"{in_words(placed, mesh)}, as a pin {pin}"

    split_first = sorted(tensors, key=lambda name: not splits(tensors[name].layout))
    groups = grouped((heading(tensors[name]), name) for name in split_first)
    return _section(title, {heading: condensed(names, tensors) for heading, names in groups.items()})


def _stages(summary: Summary) -> list[str]:
    if not (staging := summary.staging):
        return []
    every = [name or THE_MODEL for chunk in staging.chunks for name in chunk]
    rows = [("stage", "busy", "peak", "modules")]
    for stage, (seconds, peak) in enumerate(summary.stage_figures):
        names = ", ".join(condensed([name or THE_MODEL for name in staging.modules(stage)], every))
        rows.append((str(stage), duration(seconds), size(peak), elided(names, WIDTH - 32)))
    rows = rows if len(rows) <= MAX_ROWS + 3 else [*rows[: MAX_ROWS - 2], ("...", "", "", ""), *rows[-2:]]
    how = f"{staging.micro_batches} micro-batches: {staging.schedule}"
    whole = f"a call is one micro-batch{f', as {staging.unsplit}' * bool(staging.unsplit)}"
    how = how if staging.micro_batches > 1 else whole
    lines = textwrap.wrap(how, WIDTH, initial_indent="  ", subsequent_indent="   ")
    return [f"Stages over {staging.axis}" if staging.axis else "One stage", *lines, *table(rows, numeric=(0, 1, 2))]


def _blocks(summary: Summary) -> list[str]:
    every, rows = [name for block in summary.blocks for name in block.names], []
    for names, operators in sorted(summary.blocks, key=lambda block: -len(block.names) * block.operators)[:MAX_BLOCKS]:
        again = len(summary.policy.recomputed.intersection(names))
        shown = elided(", ".join(condensed(names, every)), WIDTH // 2)
        rows.append((f"{len(names)} x", shown, counted(operators, "operator"), f"{again} recomputed" * bool(again)))
    rest = len(summary.blocks) - len(rows)
    return ["Blocks", *table(rows, numeric=(0, 2)), *[f"  and {counted(rest, 'other')}"] * bool(rest)] if rows else []


def _loads(summary: Summary) -> list[str]:
    rows = [("rank", "before", "after"), *((str(rank), *map(duration, pair)) for rank, pair in summary.loads.items())]
    return ["Predicted work, in the calls whose tokens have travelled", *table(rows, (0, 1, 2))] if rows[1:] else []


def _replicated(summary: Summary) -> list[str]:
    def module(label: str) -> str:
        return label.rpartition(": ")[0] or THE_MODEL

    groups = grouped((reason, module(label)) for label, reason in summary.replicated.items())
    modules = {module(label) for label in (*summary.decisions, *summary.replicated)}
    return _section("Runs replicated", {reason: condensed(names, modules) for reason, names in groups.items()})


def _plain(summary: Summary) -> list[str]:
    groups = grouped((" ".join(reason.split()), module or THE_MODEL) for module, reason in summary.plain.items())
    modules = {*(name.rpartition(".")[0] for name in summary.parameters), *(m for g in groups.values() for m in g)}
    named = {reason: condensed(names, modules) for reason, names in groups.items()}
    return _section("Runs as plain Python, on gathered weights", named)


def _section(title: str, groups: dict[str, list[str]]) -> list[str]:
    """A name to a line while there is room, then several, and at last only the first few under each heading."""
    bodies = {
        heading: [f"    {elided(name, WIDTH - 5)}" for name in merged(names, WIDTH - 5)]
        for heading, names in groups.items()
    }
    if sum(map(len, bodies.values())) > MAX_NAMES:
        bodies = {heading: _wrapped("    ", [line.strip() for line in body]) for heading, body in bodies.items()}
    most = max(map(len, bodies.values()), default=0)
    while most > 2 and sum(min(len(body), most) for body in bodies.values()) > MAX_NAMES:
        most -= 1
    lines = [title] * bool(groups)
    for heading, body in bodies.items():
        lines += textwrap.wrap(heading, WIDTH, initial_indent="  ", subsequent_indent="   ")
        lines += body if len(body) <= most else [*body[: most - 1], "    and more: a saved plan lists them all"]
    return lines


def _collectives(summary: Summary) -> list[str]:
    """The modules of one parent share a row, and the rows that take the least time share the last."""
    collectives = summary.figures.collectives
    groups = grouped(((c.phase, c.kind, "+".join(c.axes), _parent(c.module)), c) for c in collectives)
    kept = sorted(groups, key=lambda key: -sum(c.seconds for c in groups[key]))[:MAX_ROWS]
    rows: list[tuple[str, ...]] = [(*key[:3], *_totals(group)) for key, group in groups.items() if key in kept]
    names = [[c.module or THE_MODEL for c in group] for key, group in groups.items() if key in kept]
    if rest := [c for key, group in groups.items() if key not in kept for c in group]:
        rows.append(("", "", "", *_totals(rest)))
        names.append(["(all others)"])
    rows.insert(0, ("phase", "kind", "axes", "count", "sent", "time"))
    room = max(WIDTH - len(table(rows, numeric=(3, 4, 5))[0]) - 2, 24)
    every = {c.module for c in collectives} | {name for group in names for name in group}
    modules = ["module", *(_in_one_cell(condensed(group, every), room) for group in names)]
    lines = table([(*row, module) for row, module in zip(rows, modules, strict=True)], numeric=(3, 4, 5))
    return ["Collectives", *lines] if collectives else []


def _parent(module: str) -> str:
    parent = pattern(module).rpartition(".")[0]
    return parent if "*" in parent else pattern(module)


def _totals(group: list[Collective]) -> tuple[str, str, str]:
    return str(len(group)), size(sum(c.bytes for c in group)), duration(sum(c.seconds for c in group))


def _in_one_cell(names: list[str], width: int) -> str:
    first, *others = merged(names, width)
    return elided(f"{len(names)} modules of {_parent(names[0])}" if others else first, width)


def _wrapped(lead: str, items: list[str]) -> list[str]:
    lines = [lead + item for item in items[:1]]
    for item in items[1:]:
        if len(lines[-1]) + len(item) + 3 <= WIDTH:
            lines[-1] += f", {item}"
        else:
            lines[-1] += ","
            lines.append(" " * len(lead) + item)
    return lines
