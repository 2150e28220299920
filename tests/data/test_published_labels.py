"""The reference cases of label files and folders, as people publish them."""

import json
import re
import runpy
import shlex

import pytest

from dgproto_algo.cli.main import main
from tests.support import python, read_csv

CASES = """
    ids_without_extension images_in_two_parts lists_with_another_machines_paths
    a_label_file_in_each_split one_hot_columns json_lines json_records csv_without_headings
    parquet_with_the_images_inside split_as_true_or_false given_splits_with_a_manifest
    split_names_run_together doubled_split_folders shard_folders_in_a_list
    domains_without_class_folders lists_that_number_classes_differently
    whole_numbers_written_as_floats numbered_class_folders two_choices_in_one_cell
    accents_on_an_ascii_terminal different_documents turned_and_mirrored_copies
""".split()  # noqa: SIM905
REFUSED = {
    "parquet_with_the_images_inside": "holds images and not paths",
    "lists_that_number_classes_differently": "cat is 0 in Clipart.txt and 2 in Product.txt",
    "two_choices_in_one_cell": "several labels, or a list of them, in export.csv, row 32",
}
NETWORK = json.dumps({"backbone": "digits_cnn", "image_size": 16})  # copies need no features


@pytest.fixture(scope="module")
def writers(shared):
    return {case.__name__: case for case in runpy.run_path(shared / "odd_labels.py")["CASES"]}


def test_no_reference_case_is_left_out(writers):
    assert sorted(writers) == sorted(CASES)


def read_report(text):
    heading, *rows, _ = text[text.index("\nclass ") + 1 : text.index("\n\n")].splitlines()
    counts = re.search(r"(\d+) training, (\d+) validation, (\d+) ID test", text).groups()
    return {
        "classes": {row.split()[0]: int(row.split()[-1]) for row in rows},
        "order": [row.split()[0] for row in rows],
        "domains": re.findall(r"\d+: (\S+)", heading),
        "splits": list(map(int, counts)),
        "fingerprint": text.split()[-1],
    }


@pytest.mark.parametrize("name", CASES)
def test_a_reference_case_gets_its_right_result(name, writers, tmp_path, monkeypatch, capsys):
    case = writers[name](tmp_path)
    monkeypatch.chdir(tmp_path)
    words = shlex.split(case["command"])
    if "env" in case:
        assert r"cr\xeape" in python("-m", "dgproto_algo", *words, cwd=".", env=case["env"]).stdout
    elif case["result"] == "copies":
        assert main([*words, "--hparams", NETWORK]) == 0
        rows = [row for row in read_csv(tmp_path / "audit/issues.csv") if row["duplicate_of"]]
        assert sorted([row["duplicate_of"], row["path"]] for row in rows) == sorted(case["pairs"])
    elif name in REFUSED:
        assert main(words) == 2 and case["result"] == "named"
        assert REFUSED[name] in (error := capsys.readouterr().err) and len(error) < 1000
    else:
        assert main(words) == 0
        found, expected = read_report(capsys.readouterr().out), case.get("or_read", case)
        if case["result"] == "same":
            assert main(shlex.split(case["other"])) == 0
            expected = read_report(capsys.readouterr().out)
        stated = expected.keys() & found.keys()
        assert stated and all(found[key] == expected[key] for key in stated), found
