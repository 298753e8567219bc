import html
import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from torch import nn

import shardwright as sw
from shardwright.formatting import duration, size
from shardwright.lowering.tasks import Task
from shardwright.prediction.simulator import Span
from shardwright.report.charts import LANE, LEFT, PLOT, memory_chart, mesh_chart, timeline_chart
from tests.support.compare import compute_bound

pytestmark = pytest.mark.slow
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
ODD_NAME, ODD_AXIS = '<img src=x id="odd">&amp;', "</title><b>"
SECTIONS = ["comparison", "mesh", "block", "timeline", "memory"]
MEGATRON = {"mesh": sw.Mesh(dp=2, tp=2), "recipe": {"fsdp": "dp", "tensor": "tp"}}


class Block(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.add_module(name, nn.Linear(16, 64, bias=False))
        self.down = nn.Linear(64, 16, bias=False)

    def forward(self, x):
        up, down = self.children()
        return x + down(up(x).relu())


def plan_of(layers=2, rows=8, name="up", ranks=4, **options):
    model = nn.Sequential(*(Block(name) for _ in range(layers)))
    return sw.plan(model, (torch.randn(rows, 16),), cluster=compute_bound(ranks), **options)


def page_of(plan, folder):
    plan.html(folder / "plan.html")
    return (folder / "plan.html").read_text(encoding="utf-8")


def rows_of(page, section):
    body = re.search(rf'<section id="{section}">.*?<tbody>(.*?)</tbody>', page, re.DOTALL)[1]
    return [" ".join(html.unescape(re.sub("<.*?>", " ", row)).split()) for row in body.split("</tr>")[:-1]]


def test_the_recipes_have_the_figures_that_planning_them_gives(tmp_path):
    plans = [plan_of(pins={"*.up.weight": ("tp", None)}), plan_of(recipe={"fsdp": "dp"}), plan_of(**MEGATRON)]
    for row, plan in zip(rows_of(page_of(plans[0], tmp_path), "comparison"), plans, strict=True):
        assert f"{plan.mesh} {duration(plan.step_seconds)}" in row and size(plan.peak_bytes) in row


def test_a_recipe_that_does_not_apply_or_fit_says_so(tmp_path):
    _, fsdp, mixed = rows_of(page_of(plan_of(rows=1, ranks=2), tmp_path), "comparison")
    assert "finds nothing to split" in fsdp and "Doesn't apply" in mixed
    tight = plan_of(memory=21_000, recipe={"tensor": "tp"})  # too little to gather the weights
    assert "No plan fits" in rows_of(page_of(tight, tmp_path), "comparison")[1]


def test_a_block_shows_its_layouts_and_collectives(tmp_path):
    rows = rows_of(page_of(plan_of(**MEGATRON), tmp_path), "block")
    up, down = (next(row for row in rows if row.startswith(name)) for name in ("up", "down"))
    assert "[8 dp , 64 tp ]" in up and "all_gather over dp (weight)" in up and "reduce_scatter over dp (weight)" in up
    assert "to be summed over tp" in down and re.search("(all_reduce|reduce_scatter) over tp", rows[-1])


def test_a_loaded_plan_gives_what_it_can_and_says_what_it_lacks(tmp_path):
    plan = plan_of(**MEGATRON)
    plan.save(tmp_path / "plan.json")
    page = page_of(sw.Plan.load(tmp_path / "plan.json"), tmp_path)
    assert re.findall(r'<section id="(\w+)"', page) == ["mesh"]
    assert "lacks the comparison" in page and duration(plan.step_seconds) in page and "Collectives" in page
    with pytest.raises(sw.ShardwrightError, match="Can't write the report"):
        plan.html(tmp_path)


def test_one_rank_and_no_blocks(tmp_path):
    page = page_of(sw.plan(nn.Linear(4, 4), (torch.randn(2, 4),), cluster=compute_bound(1)), tmp_path)
    assert re.findall(r'<section id="(\w+)"', page) == SECTIONS


def test_charts_put_things_where_they_happen():
    half = [Span("forward", Task("heavy", [], [], ""), (), 1.0, 2.0)]
    assert f'd="M{LEFT + PLOT // 2} 0h{PLOT // 2}v{LANE}h' in timeline_chart(half, sw.Mesh(x=1), 0.0, 2.0)
    # A peak far shorter than a pixel still reaches the top.
    assert f"M{LEFT + PLOT // 2} 20h2v" in memory_chart([(0.0, 20), (1.0, 100), (1.00001, 20)], 2.0, 10, 100, 1000)


def test_charts_stay_small_for_any_depth_and_cluster():
    spans = [Span("forward", Task("heavy", [], [], ""), (), n, n + n % 7 / 7) for n in range(50_000)]
    assert len(timeline_chart(spans, sw.Mesh(x=2), 0, 50_000)) < 20_000
    assert len(mesh_chart(sw.Mesh(x=128, y=16, z=8), 8)) < 40_000


# The report allows no script, so this page looks at it through a frame.
INSPECTOR = """<iframe src="plan.html" width="%d" height="900" onload="inspect(this.contentWindow)"></iframe><pre></pre>
<script>function inspect(view) {
  const page = view.document, all = selector => [...page.querySelectorAll(selector)];
  document.querySelector("pre").textContent = JSON.stringify({
    sections: all("section[id]").filter(section => section.offsetHeight > 60).map(section => section.id),
    foreign: all("script, img, link, [src], [href], #odd").length,
    title: page.title,
    block: page.querySelector("#block").innerText,
    drawn: all(".chart path[data-kind]").filter(path => path.getBBox().width > 0).map(path => path.dataset.kind),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    paper: view.getComputedStyle(page.body).backgroundColor,
  });
}</script>"""


@pytest.mark.skipif(not BROWSER, reason="needs Chromium on PATH")
@pytest.mark.parametrize(("width", "dark"), [(1200, False), (400, True)])
def test_in_a_browser(tmp_path, width, dark):
    mesh = sw.Mesh(**{"dp": 2, ODD_AXIS: 2})
    page_of(plan_of(name=ODD_NAME, mesh=mesh, recipe={"fsdp": "dp", "tensor": ODD_AXIS}), tmp_path)
    (tmp_path / "inspector.html").write_text(INSPECTOR % width)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom" + " force-dark-mode" * dark
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run(
        [*command, (tmp_path / "inspector.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    seen = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom.stdout, re.DOTALL)[1]))
    assert seen["sections"] == SECTIONS and seen["overflow"] == 0
    assert seen["foreign"] == 0 and ODD_NAME in seen["block"] and seen["title"] == f"Plan for {mesh}"
    assert {"forward", "backward", "activations"} <= set(seen["drawn"])
    assert (seen["paper"] == "rgb(255, 255, 255)") != dark
