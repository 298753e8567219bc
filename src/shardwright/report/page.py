"""A plan as one page of HTML that needs no script and no other file."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from shardwright.errors import ShardwrightError
from shardwright.files import write_text
from shardwright.formatting import duration, size
from shardwright.graph.model import block_of
from shardwright.lowering.program import Program
from shardwright.pipeline.schedules import ONCE
from shardwright.prediction.simulator import Simulation
from shardwright.prediction.state import RESTING
from shardwright.report import text
from shardwright.report.block import block_graph, typical_block
from shardwright.report.charts import memory_chart, mesh_chart, schedule_chart, timeline_chart
from shardwright.report.markup import Markup, join, legend, note, row, table, tag
from shardwright.report.rivals import Entry, rivals
from shardwright.search.search import Outcome
from shardwright.search.summary import Summary

HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
WITHOUT_GRAPH = (
    "This plan came from a file, which doesn't hold the model's graph, so the page lacks the comparison with FSDP, "
    "the block, the timeline and the memory curve. For those, call sw.plan(model, ..., plan=loaded).html(path)."
)


def write_page(summary: Summary, outcome: Outcome | None, path: str | os.PathLike[str]) -> None:
    title, sheet = f"Plan for {summary.mesh}", Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    head = tag("head", HEAD, tag("title", title), tag("style", Markup(sheet)))
    body = tag("body", tag("h1", title), *_sections(summary, outcome))
    try:
        write_text(path, f"<!doctype html>\n{tag('html', head, body, lang='en')}\n", "backslashreplace")
    except OSError as error:
        raise ShardwrightError(f"Can't write the report to {path}: {error.strerror}. Choose another path.") from error


def _sections(summary: Summary, outcome: Outcome | None) -> Iterator[Markup]:
    cluster = summary.request.cluster
    yield note(
        f"Every figure is predicted, not measured, for the busiest device over one training step. Hosts: "
        f"{cluster.hosts:,}, each with {cluster.devices_per_host} × {cluster.device.flops / 1e12:.4g} TFLOP/s and "
        f"{size(cluster.device.memory)}. Precision: {summary.request.precision or 'as in the model'}."
    )
    yield _headline(summary)
    if summary.gap:
        yield tag("p", f"The search was {text.gap(summary)}.", id="gap")
    if summary.plain:
        yield tag("p", text.APPROXIMATE, id="approximate")
    if outcome:
        yield _section("comparison", "Beside the usual recipes", _comparison(summary, outcome))
    else:
        yield tag("p", WITHOUT_GRAPH, id="lacks")
    yield _section("mesh", "Mesh", mesh_chart(summary.mesh, cluster.devices_per_host))
    if outcome:
        yield from _from_simulation(outcome.simulation, summary.request.limit)
    for section in text.explain(summary).split("\n\n")[1:]:
        title, _, lines = section.partition("\n")
        yield tag("section", tag("h2", title), tag("pre", lines, class_="scroll"))


def _from_simulation(simulation: Simulation, limit: int) -> Iterator[Markup]:
    program = Program(simulation.solution, 0)
    block = typical_block(program)
    if program.tasks:
        yield _section("block", f"One block: {block}" if block else "The model's graph", block_graph(program, block))
    if not simulation.end:
        return
    runs = [run for runs in simulation.runs for run in runs if run.action.micro_batch != ONCE]
    if sum(run.action.kind == "forward" for run in runs) > 1:  # too many to show their tasks
        remark = "Numbers are micro-batches, and gaps are the bubble. Weights are gathered before, and reduced after."
        yield _section("timeline", "Schedule", schedule_chart(runs, len(simulation.stages)), note(remark))
    else:
        yield _section("timeline", "Timeline", *_timelines(simulation, block))
    yield _section("memory", "Memory over the step", *_memory(simulation, limit))


def _timelines(simulation: Simulation, block: str) -> Iterator[Markup]:
    spans, mesh = simulation.timeline(), simulation.solution.mesh
    yield from (tag("h3", "Forward and backward"), timeline_chart(spans, mesh, 0.0, simulation.end))
    for phase in ("forward", "backward") if block else ():
        own = [s for s in spans if s.phase == phase and s.task.role == "heavy" and block_of(s.task.module) == block]
        if own and own[-1].end > own[0].start:
            yield tag("h3", f"During the {phase} of {block}")
            yield timeline_chart(spans, mesh, own[0].start, own[-1].end)
    yield note(
        "Collectives inside an operator, as in ring attention, count as its time. The optimizer's update follows."
    )


def _memory(simulation: Simulation, limit: int) -> Iterator[Markup]:
    resting, peak = sum(simulation.figures.memory[kind] for kind in RESTING), max(simulation.peaks)
    yield memory_chart(simulation.memory_curve(), simulation.end, resting, peak, limit)
    if len(simulation.stages) > 1:
        rows = [row(str(n), join([size(sum(x.values())), _bar(x, peak)])) for n, x in enumerate(simulation.memories)]
        yield note(f"The curve is that of stage {simulation.fullest}, which holds the most.")
        yield table(["stage", "predicted peak"], rows)


def _section(name: str, title: str, *content: Markup) -> Markup:
    return tag("section", tag("h2", title), *content, id=name)


def _headline(summary: Summary) -> Markup:
    def card(title: str, amounts: Mapping[str, float], unit: Callable[[float], str], remark: str) -> Markup:
        total = sum(amounts.values())
        captions = legend((kind, f"{kind} {unit(amount)}") for kind, amount in amounts.items() if amount)
        return tag("div", tag("h3", title), tag("strong", unit(total)), remark, _bar(amounts, total), captions)

    seconds, memory, collectives, offloaded = summary.figures
    sent = Counter[str]()
    for collective in collectives:
        sent[collective.kind] += collective.bytes
    return tag(
        "div",
        card("Predicted step", seconds, duration, ""),
        card("Predicted peak memory", memory, size, f" of {size(summary.request.limit)}"),
        *[card("Offloaded", offloaded, size, "")] * bool(offloaded),
        card("Predicted traffic", sent, size, f" in {len(collectives):,} collectives"),
        class_="cards",
    )


def _comparison(summary: Summary, outcome: Outcome) -> Markup:
    chosen = Entry(summary.mesh, summary.figures, len(summary.policy.recomputed))
    entries = {"This plan": chosen, **rivals(summary, outcome)}
    figures = [entry.figures for entry in entries.values() if isinstance(entry, Entry)]
    slowest, largest = max(each.step for each in figures), max(each.peak for each in figures)
    rows = []
    for name, entry in entries.items():
        if isinstance(entry, str):
            rows.append(tag("tr", tag("td", tag("b", name)), tag("td", entry, colspan=4, class_="refusal")))
            continue
        seconds, memory, collectives, _ = entry.figures
        step, ours = entry.figures.step, chosen.figures.step
        ratio = f" ({step / ours:.2f}×)" if entry is not chosen and ours else ""
        cells = [
            join([tag("b", name), tag("small", str(entry.mesh))]),
            join([duration(step) + ratio, _bar(seconds, slowest)]),
            join([size(entry.figures.peak), _bar(memory, largest)]),
            size(sum(collective.bytes for collective in collectives)),
            str(entry.recomputed),
        ]
        rows.append(row(*cells))
    remark = note("Each recipe is planned for the same batch, devices, precision and memory limit, without pins.")
    return join([table(["plan", "step", "peak memory", "sent", "blocks recomputed"], rows, "rivals"), remark])


def _bar(amounts: Mapping[str, float], full: float) -> Markup:
    parts = (tag("i", data_kind=k, title=k, style=f"width:{n / full:.2%}") for k, n in amounts.items() if n)
    return tag("div", *parts, class_="bar")
