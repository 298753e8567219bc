"""The mesh, the timeline and the memory curve as SVG. Their size doesn't grow with the model or the cluster."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from shardwright.formatting import duration, size
from shardwright.layout.mesh import Mesh, coordinates
from shardwright.prediction.simulator import Run, Span
from shardwright.report.markup import Markup, join, legend, note, tag

WIDTH, LEFT, PLOT = 1060, 90, 960
COLUMNS = 480  # slices of time
STEP = PLOT // COLUMNS
LANE, GAP = 30, 6
DRAWN_RANKS = 64


def mesh_chart(mesh: Mesh, per_host: int) -> Markup:
    """For each axis, every rank's position on it, with the group of rank 0 filled in."""
    ranks, top = range(min(mesh.size, DRAWN_RANKS)), 20
    hosts = math.ceil(len(ranks) / per_host)
    cell = min(34.0, (PLOT - 10 * hosts) / len(ranks))
    lefts = [LEFT + rank * cell + rank // per_host * 10 for rank in ranks]
    height, parts = len(mesh.shape) * LANE, []
    for first in ranks[::per_host]:
        width = min(per_host, len(ranks) - first) * cell + 4
        parts.append(tag("rect", x=lefts[first] - 3, y=top - 3, width=width, height=height + 2, rx=5, class_="host"))
        parts.append(_text(lefts[first], 11, f"{'host ' * (width > 45)}{first // per_host}"))
    for axis, name in enumerate(mesh.names):
        y = top + axis * LANE
        parts.append(_text(LEFT - 12, y + 17, f"{name} = {mesh.shape[axis]}", "end"))
        for rank in ranks:
            here = coordinates(mesh, rank)
            kind = "other" if any(index for a, index in enumerate(here) if a != axis) else "peer"
            parts.append(tag("rect", x=lefts[rank], y=y, width=cell - 2, height=LANE - 4, rx=3, class_=kind))
            parts.append(_text(lefts[rank] + cell / 2 - 1, y + 17, str(here[axis]), f"index on-{kind}"))
    caption = (
        "Each column is a device, numbered by its place on each axis. The filled ones talk to rank 0 on that axis."
    )
    cut = f" The first {len(ranks)} of {mesh.size:,} are drawn." * (mesh.size > len(ranks))
    return join([_svg("The mesh over the hosts", top + height + 2, parts), note(caption + cut)])


def timeline_chart(spans: Sequence[Span], mesh: Mesh, start: float, end: float) -> Markup:
    """Where several things share a slice of time, each gets its share of the lane's height."""
    lanes = [None, *(name for name, ranks in zip(mesh.names, mesh.shape, strict=True) if ranks > 1)]
    parts, kinds = [], dict[str, str]()
    for index, lane in enumerate(lanes):
        top, floor = index * (LANE + GAP), [0.0] * COLUMNS
        parts.append(_text(LEFT - 12, top + 19, "device" if lane is None else f"links of {lane}", "end"))
        parts.append(tag("rect", x=LEFT, y=top, width=PLOT, height=LANE, class_="other"))
        own = [span for span in spans if (lane in span.axes if span.axes else lane is None)]
        for kind, shares in _occupancy(own, start, end).items():
            ceiling = [min(1.0, below + share) for below, share in zip(floor, shares, strict=True)]
            parts.append(tag("path", tag("title", kind), d=_band(floor, ceiling, top + LANE, LANE), data_kind=kind))
            floor, kinds[kind] = ceiling, kind
        parts += _names(own, start, end, top)
    bottom = len(lanes) * (LANE + GAP) - GAP
    chart = _svg("Compute and communication over time", bottom + 24, [*parts, *_time_axis(start, end, bottom)])
    return join([chart, legend(kinds.items())])


def schedule_chart(runs: Sequence[Run], stages: int) -> Markup:
    """A lane for each stage. What is too narrow to name shares one path with its kind."""
    end, lane = max(run.end for run in runs) or 1.0, min(LANE, 480 // stages)
    parts = [tag("rect", x=LEFT, y=0, width=PLOT, height=stages * (lane + 2) - 2, data_kind="bubble")]
    parts += [_text(LEFT - 12, n * (lane + 2) + lane / 2 + 4, f"stage {n}", "end") for n in range(stages)]
    boxes, labels = defaultdict[str, list[str]](list), []
    for (kind, chunk, micro_batch), _, start, stop, _ in runs:
        left, width, top = LEFT + PLOT * start / end, PLOT * (stop - start) / end, chunk % stages * (lane + 2)
        boxes[kind].append(f"M{left:.1f} {top}h{width - (width > 4):.1f}v{lane}H{left:.1f}z")
        labels += [_text(left + width / 2, top + lane / 2 + 4, str(micro_batch), "middle name")] * (width > 14)
    parts += [tag("path", tag("title", kind), d="".join(paths), data_kind=kind) for kind, paths in boxes.items()]
    bottom, captions = stages * (lane + 2), {"weights": "weights' gradients"}
    chart = _svg("The stages' schedule", bottom + 24, [*parts, *labels, *_time_axis(0.0, end, bottom)])
    return join([chart, legend((kind, captions.get(kind, kind)) for kind in (*boxes, "bubble"))])


def memory_chart(curve: Sequence[tuple[float, int]], end: float, resting: int, peak: int, limit: int) -> Markup:
    highest, held = [0] * COLUMNS, resting
    last = {}
    for seconds, count in curve:
        column = min(int(seconds / end * COLUMNS), COLUMNS - 1)
        highest[column], last[column] = max(highest[column], count), count
    for column in range(COLUMNS):
        highest[column], held = max(highest[column], held), last.get(column, held)
    # A limit far above the peak would flatten the curve.
    full, height, bottom = limit if limit < 2 * peak else peak, 190, 210
    base, rest, tops = [0.0] * COLUMNS, [resting / full] * COLUMNS, [count / full for count in highest]
    parts = [
        tag("path", d=_band(base, rest, bottom, height), data_kind="parameters"),
        tag("path", d=_band(rest, tops, bottom, height), data_kind="activations"),
        *(_text(LEFT - 12, bottom - height * n / 4 + 4, size(full * n / 4), "end") for n in range(5)),
        tag("path", d=f"M{LEFT} {bottom - height}h{PLOT}", class_="limit"),
        _text(
            LEFT + PLOT, 13, f"limit {size(limit)}" if full == limit else f"peak, of a limit of {size(limit)}", "end"
        ),
        *_time_axis(0.0, end, bottom),
    ]
    captions = {
        "parameters": "always held: parameters, optimizer state, buffers and inputs",
        "activations": "activations, gradients, gathered weights and transfers in flight",
    }
    return join([_svg("Memory over the step", bottom + 24, parts), legend(captions.items())])


def _occupancy(spans: Sequence[Span], start: float, end: float) -> dict[str, list[float]]:
    shares, scale = defaultdict[str, list[float]](lambda: [0.0] * COLUMNS), COLUMNS / (end - start)
    for span in spans:
        first, last = max(0.0, (span.start - start) * scale), min(COLUMNS, (span.end - start) * scale)
        for column in range(int(first), math.ceil(last)) if last > first else ():
            shares[_kind(span)][column] += min(last, column + 1) - max(first, column)
    return dict(sorted(shares.items()))


def _names(spans: Sequence[Span], start: float, end: float, top: int) -> Iterator[Markup]:
    """Outline the spans that are wide enough to see, and name those that have room."""
    for span in spans:
        left, right = (LEFT + PLOT * min(max(t - start, 0) / (end - start), 1) for t in (span.start, span.end))
        if right - left > 12:
            hint = tag("title", f"{span.task.module}: {_kind(span)}, {duration(span.end - span.start)}")
            yield tag("rect", hint, x=left, y=top, width=right - left, height=LANE, class_="span")
            name = span.task.module.rpartition(".")[2]
            if right - left > 6 * len(name) + 4 and not name.isdigit():
                yield _text((left + right) / 2, top + 19, name, "middle name")


def _kind(span: Span) -> str:
    if span.axes:
        return span.task.traffic[0].kind
    return "waiting or copying" if span.task.role in ("start", "wait") else span.phase


def _band(floor: Sequence[float], ceiling: Sequence[float], bottom: int, height: int) -> str:
    """The path of the area between two step functions that go from 0 to 1."""
    x, pieces = LEFT, []
    pixels = ((round(low * height), round(high * height)) for low, high in zip(floor, ceiling, strict=True))
    for (low, high), run in itertools.groupby(pixels):
        width = len(list(run)) * STEP
        pieces += [f"M{x} {bottom - high}h{width}v{high - low}h-{width}z"] * (high > low)
        x += width
    return "".join(pieces)


def _time_axis(start: float, end: float, y: int) -> Iterator[Markup]:
    for n in range(7):
        x = LEFT + PLOT * n // 6
        yield tag("path", d=f"M{x} {y}v5", class_="tick")
        yield _text(x, y + 18, duration((end - start) * n / 6) if n else "0", "end" if n == 6 else "middle")


def _text(x: float, y: float, text: str, style: str = "") -> Markup:
    return tag("text", text, x=x, y=y, class_=style)


def _svg(label: str, height: int, parts: Sequence[Markup]) -> Markup:
    chart = tag("svg", *parts, viewBox=f"0 0 {WIDTH} {height}", role="img", aria_label=label, class_="chart")
    return tag("div", chart, class_="scroll")
