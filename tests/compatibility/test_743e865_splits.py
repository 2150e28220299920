"""What `743e865` began on its own reading of the data goes on with that reading."""

import json
import re
import tarfile
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from dgproto_algo.cli.main import main


@pytest.fixture
def commands(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("743e865_splits.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return [line.split("\t") for line in Path("commands.txt").read_text().splitlines()]


def test_its_run_resumes_on_the_splits_it_began_with(commands, capsys):
    assert main([*commands[0], "--output_dir", "run"]) == 0
    assert "Resuming after step 4" in capsys.readouterr().out
    logits = load_file("run/logits.safetensors")
    assert_close(logits, load_file("expected.safetensors"), atol=1e-4, rtol=1e-4)


def test_its_review_page_keeps_its_decisions(commands):
    def state():
        key = re.search(r"dgproto-review-1-\w+", Path("audit/review.html").read_text("utf-8"))[0]
        return key, json.loads(Path("audit/audit.json").read_text())["fingerprint"]

    key, fingerprint = state()
    assert main([*commands[1], "--output_dir", "audit"]) == 0
    assert state()[0] == key and state()[1] != fingerprint
