"""The cells of ``examples/reproduce.ipynb``, on a few small images."""

import json
import re
import shutil

import pytest

from dgproto_algo.spec.catalog import DATASETS
from tests.support import EXAMPLES, ROOT, TINY, flags, write_folders


@pytest.mark.slow
def test_the_notebook_goes_on_after_its_time_limit_and_shows_the_papers_row(
    tmp_path, monkeypatch, capsys
):
    # pip builds offline, and installs beside the test. To pip, a build isolation of 0 means none.
    pip = {"TARGET": tmp_path / "site", "NO_DEPS": 1, "NO_INDEX": 1, "NO_BUILD_ISOLATION": 0}
    for name, value in pip.items():
        monkeypatch.setenv(f"PIP_{name}", str(value))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.chdir(tmp_path)
    images = write_folders(tmp_path / "images", DATASETS["PACS"].domains)
    archive = shutil.make_archive(tmp_path / "PACS", "zip", images)
    cells = json.loads((EXAMPLES / "reproduce.ipynb").read_text("utf-8"))["cells"]
    settings, install, download, launch, table = (
        "".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"
    )
    ours = {
        "SOURCE": str(ROOT),
        "RUNS": str(tmp_path / "My Drive" / "runs"),
        "DATA": str(tmp_path / "data"),
        "MINUTES": 0.001,
        "DOWNLOAD_FLAGS": flags(archive=archive, allow_incomplete=True),
        "LAUNCH_FLAGS": flags(steps=7, checkpoint_freq=1, device="cpu", hparams=TINY),
    }
    exec(settings, names := {})
    assert ours.keys() <= names.keys()
    assert names["RUNS"].startswith(names["SOURCE"] + "/")  # on Colab, only the clone's place lasts
    names |= ours
    for cell in (install, download, launch, table):
        exec(cell, names)
    output = capsys.readouterr().out
    assert (tmp_path / "site" / "sweeps" / "cli.py").exists()
    assert "4 jobs left; repeat the command to go on" in output and "No run has finished" in output
    names["MINUTES"] = 60
    for cell in (launch, table):
        exec(cell, names)
    output = capsys.readouterr().out
    assert "4 done" in output and re.search(r"^ProtoCollab +[\d.]+ +[\d.]+$", output, re.M)
    assert re.search(r"paper's figures +87.68 .* 97.80 ", output)
