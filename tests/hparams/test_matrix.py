"""A user's transition matrix, from --hparams to the tables."""

import json

import pytest

from dgproto_algo import UserError
from dgproto_algo.cli.main import main
from dgproto_algo.results import collect
from dgproto_algo.spec.resolve import resolve
from tests.support import read_csv, train, train_flags

MATRIX = [[0.5, 0.5, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("0.5,0.5,0\r\n0,1,0\r\n0,0,1\r\n\r\n", "utf-8-sig"),
        ("# as numpy.savetxt writes\n5e-1 5e-1 0\n0 1 0\n0 0 1", "utf-8"),
        ('"0.5";"0.5";"0"\n0; 1; 0\n0\t0\t1', "utf-16"),
        (",,,,\n,0.5,0.5,0,\n,0,1,0,\n,0,0,1,\n,,,,\n", "utf-8"),
        (json.dumps(MATRIX, indent=1), "utf-8"),
    ],
)
def test_a_file_is_the_same_as_its_numbers(text, encoding, tmp_path):
    (tmp_path / "t").write_text(text, encoding)
    found = resolve("ERM", "PACS", {"noise_matrix": str(tmp_path / "t")})
    assert found == resolve("ERM", "PACS", {"noise_matrix": MATRIX})
    assert (found["noise_type"], found["noise_rate"]) == ("matrix", 1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"noise_matrix": "absent.csv"}, "cannot read absent.csv"),
        ({"noise_matrix": __file__}, "numbers only"),
        ({"noise_matrix": 0.4}, "square of numbers"),
        ({"noise_matrix": MATRIX, "noise_type": "pair"}, "go together"),
        ({"noise_type": "matrix", "noise_rate": 0.4}, "go together"),
    ],
)
def test_mistakes_are_named(given, message):
    with pytest.raises(UserError, match=message):
        resolve("ERM", "PACS", given)


def test_runs_follow_the_matrix_and_tables_keep_matrices_apart(folders, tmp_path, capsys):
    options = {"dataset": "Folders", "data_dir": folders, "steps": 1}
    train(tmp_path / "runs" / "a", {"noise_matrix": MATRIX}, **options)
    changes = {(r["label"], r["noisy_label"]) for r in read_csv(tmp_path / "runs/a/noise.csv")}
    assert changes == {("cat", "dog")}
    train(tmp_path / "runs" / "b", {"noise_matrix": MATRIX[::-1]}, **options)
    assert collect(tmp_path / "runs").noise_matrix.nunique() == 2
    too_small = {"noise_matrix": [[1, 0], [0, 1]]}
    assert main(["train", *train_flags(tmp_path / "c", too_small, **options)]) == 2
    assert "2 rows, but there are 3 classes" in capsys.readouterr().err
