"""What reaches logs, terminals and figures is legible."""

import re
import unicodedata
import warnings

import numpy as np

from dgproto_algo.reporting import drawing, run_plots
from dgproto_algo.text import aligned
from tests.support import train


def test_piped_output_is_whole_plain_lines(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("dgproto_algo.progress._LINE_SECONDS", 0, raising=False)
    train(tmp_path, {"swad": False})  # which finds no valley in six steps, and warns
    errors = capsys.readouterr().err
    assert "\r" not in errors and "\x1b" not in errors and errors.endswith("\n")
    assert all(re.fullmatch(r"Training: \d/6 \[[ -~]*\]", line) for line in errors.splitlines())
    assert "Training: 3/6" in errors


def test_columns_line_up_in_any_script():
    def width(text):
        wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
        return len(text) + wide - sum(bool(unicodedata.combining(c)) for c in text)

    rows = [["class", "写真", "n"], ["고양이", "1", "22"], ["cafe\u0301", "333", "スケッチ"]]
    assert set(map(width, aligned(rows).splitlines())) == {6 + 2 + 4 + 2 + 8}


def test_letters_that_no_font_has_give_one_plain_warning(tmp_path, capsys):
    figure = run_plots.contact_sheet(np.zeros((2, 4, 4, 3), np.uint8), ["猫", "\U00013000"], "写真")
    with warnings.catch_warnings(action="error"):
        drawing.save(figure, tmp_path / "sheet.png")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("warning: the figure's fonts lack") and "\U00013000" in line
