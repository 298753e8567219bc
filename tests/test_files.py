import errno
import os
import subprocess
import sys
from unittest import mock

import pytest

from shardwright import files
from shardwright.checkpoint import staging


def test_a_file_keeps_its_link_and_mode_and_outlives_a_failure(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    link.symlink_to("file")
    files.write_text(link, "first")
    file.chmod(0o640)
    files.write_text(link, "second")
    with pytest.raises(OSError, match="disk full"), files.writing(link) as stream:
        stream.write(b"third")
        raise OSError("disk full")
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("second", 0o640)
    assert link.is_symlink() and set(tmp_path.iterdir()) == {file, link}


def test_standard_output_is_written_to_be_it_a_pipe_or_a_file(tmp_path):
    script = f"import runpy; runpy.run_path({files.__file__!r})['write_text']('/dev/stdout', 'page')"
    assert subprocess.check_output([sys.executable, "-c", script]) == b"page"
    with (tmp_path / "out").open("w+") as out:
        subprocess.check_call([sys.executable, "-c", script], stdout=out)
        assert out.read() == "page"


@pytest.mark.parametrize("lacking", ["link", "symlink"])
def test_weights_are_replaced_on_a_file_system_without_links(tmp_path, lacking):
    kept = {"model.fp16.safetensors": "old", "tokenizer.json": "old"}
    for name in (*kept, "model.safetensors", "config.json"):
        (tmp_path / name).write_text("old")
    new = dict.fromkeys(["model-00001-of-00002.safetensors", "model.safetensors.index.json", "config.json"], "new")
    with (
        mock.patch.object(os, lacking, side_effect=OSError(errno.ENOTSUP, "not supported")),
        mock.patch.object(staging, "job_name", return_value="0" * 32),
        staging.staged(tmp_path) as folder,
    ):
        for name, text in new.items():
            (folder / name).write_text(text)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == kept | new
