"""The README and every page of docs/: their Python runs, and their links lead somewhere."""

import multiprocessing
import os
import re
import runpy
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support.pool import GRACE_SECONDS, TIMEOUT_SECONDS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\S*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def script_of(page: Path) -> str:
    """The page's Python blocks, each on its own line numbers so that a traceback points into the page."""
    text, script = page.read_text(encoding="utf-8"), ""
    for block in FENCED.finditer(text):
        if block[1] == "python":
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script


def broken_links(page: Path) -> list[str]:
    def resolves(link: str) -> bool:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not (target.is_file() and anchor and target.suffix == ".md"):
            return target.exists()
        headings = re.findall(r"^#+ (.*)", FENCED.sub("", target.read_text(encoding="utf-8")), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text(encoding="utf-8")))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in link and not resolves(link)]


def run_on_two_ranks(page: Path, folder: Path) -> list[int | None]:
    """The ranks' exit codes. They get torchrun's environment, but fork from the pool's server to skip the imports.

    The pool's own ranks won't do: their process group is already started, and one page's rules would reach the next.
    """
    script, empty = folder / f"{page.stem}_page.py", folder / "empty"
    script.write_text(script_of(page), encoding="utf-8")
    empty.mkdir()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    environment = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    context = multiprocessing.get_context("forkserver")
    processes = [context.Process(target=_as_rank, args=(rank, script, empty, environment)) for rank in range(2)]
    deadline = time.monotonic() + TIMEOUT_SECONDS
    try:
        for process in processes:
            process.start()
        while any(process.is_alive() for process in processes) and time.monotonic() < deadline:
            if any(process.exitcode for process in processes):
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            time.sleep(0.05)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _as_rank(rank: int, script: Path, folder: Path, environment: dict[str, str]) -> None:
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    torch.set_num_threads(1)
    os.chdir(folder)
    with script.with_suffix(f".rank{rank}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    runpy.run_path(str(script), run_name="__main__")


def logs(folder: Path) -> str:
    return "\n".join(f"{log.name}:\n{log.read_text()}" for log in sorted(folder.glob("*.log")))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=lambda page: page.name)
def test_the_python_runs(page, tmp_path):
    assert run_on_two_ranks(page, tmp_path) == [0, 0], logs(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_resolve(page):
    assert broken_links(page) == []


@pytest.mark.slow
def test_a_failure_on_one_rank_is_noticed_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nimport os\n```\n```text\nprose\n```\n```python\nassert os.getenv('RANK') == '0'\n```\n")
    assert run_on_two_ranks(page, tmp_path) == [0, 1]
    assert "line 8" in logs(tmp_path)


def test_broken_links_are_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `title`\n[a](page.md#a-title) [b](#other) [c](gone.md) `f[0](x)`\n")
    assert broken_links(page) == ["#other", "gone.md"]
