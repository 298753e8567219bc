import contextlib
import io

import shardwright as sw
from shardwright.cli.main import main


def calibrate(path):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        return main(["calibrate", "--out", path]), out.getvalue()


def test_the_first_rank_writes_what_all_measured(ranks, tmp_path):
    path = tmp_path / "here.toml"
    first, second = ranks(2).run(calibrate, str(path))
    assert first == (0, f"Wrote {path}:\n\n{path.read_text()}\n") and second == (0, "")
    assert sw.Cluster.load(path).size == 2


def test_a_path_that_cannot_be_written_is_refused_before_measuring(shardwright):
    status, _, err = shardwright("calibrate --out gone/here.toml")
    assert status == 1 and "not a file in a folder that exists" in err
