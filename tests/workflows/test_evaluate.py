"""`evaluate` scores every new image and no other, with the training data at hand or without."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw
from safetensors.numpy import load_file

import dgproto_algo as dg
from dgproto_algo.cli.main import main
from tests.data.test_copies import CHANGES, scenes
from tests.support import TINY, train

NETWORK = {"backbone": "digits_cnn", "image_size": 64, "clean_labels": False}
COPY, GROUP = "the run trained or selected on it, or on a copy", "the run has seen its group"


def manifest(root, images, **columns):
    """Write images of two classes in turn, and return their manifest."""
    root.mkdir()
    paths = [f"{index}.png" for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        image.save(root / path)
    labels = np.resize(["cat", "dog"], len(images))
    pd.DataFrame({"path": paths, "label": labels, **columns}).to_csv(root / "all.csv", index=False)
    return root / "all.csv"


def fit(root, images, exact_copies=False, **columns):
    files = [manifest(root / "data", images, **columns)]
    options = {"recipe": "robust", "steps": 0, "hparams": NETWORK, "device": "cpu"}
    options["exact_copies"] = exact_copies
    return dg.train(manifest=files, output_dir=root / "run", **options).output_dir


@pytest.fixture(scope="module", params=["with its data", "without"])
def run(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("evaluate")
    groups = [f"Patient {index // 2}" for index in range(22)] + ["", ""]
    folder = fit(root, scenes(24), group=groups)
    if request.param == "without":
        shutil.rmtree(root / "data")
    return folder


def evaluated(capsys, *words):
    capsys.readouterr()
    assert main(["evaluate", *map(str, words), "--format", "json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_altered_training_images_are_left_out_and_new_ones_are_not(run, tmp_path, capsys):
    trained = scenes(24)
    altered = [change(image) for change, image in zip(CHANGES.values(), trained, strict=False)]
    marked = trained[20].copy()
    marked.paste("white", (80, 50, 120, 90))
    new = manifest(tmp_path / "new", [trained[23], *altered, marked, *scenes(30, seed=1)])
    found = evaluated(capsys, run, new, "--new_groups")
    assert found["left_out"] == {f"{index}.png": COPY for index in range(len(altered) + 1)}
    assert found["images"] == 31
    exact = evaluated(capsys, run, new, "--new_groups", "--exact_copies")
    assert exact["left_out"] == {"0.png": COPY}
    assert evaluated(capsys, run, new, "--assume_new")["left_out"] == {}


def test_a_group_that_was_trained_on_is_left_out(run, tmp_path, capsys):
    images = [*scenes(24, seed=1)[:23], scenes(1)[0]]
    groups = ["patient_3", "Patient 30", "renamed", *["other"] * 19, "", "renamed"]
    new = manifest(tmp_path / "new", images, group=groups)
    assert main(["evaluate", str(run), str(new)]) == 2
    assert "1 of these have none" in capsys.readouterr().err
    found = evaluated(capsys, run, new, "--new_groups")
    assert found["left_out"] == {"0.png": GROUP, "2.png": GROUP, "23.png": COPY}


@pytest.mark.parametrize("columns", [{}, {"group": ""}], ids=["no column", "an empty column"])
def test_images_without_groups_are_refused_if_the_run_had_groups(run, columns, tmp_path, capsys):
    new = manifest(tmp_path / "new", scenes(6, seed=2), **columns)
    check = ["spotcheck", str(run), str(new.parent), "--output_dir", str(tmp_path / "check")]
    for words in (["evaluate", str(run), str(new)], check):
        assert main(words) == 2
        printed = capsys.readouterr()
        assert "pass --new_groups" in printed.err and not printed.out
        assert main([*words, "--new_groups"]) == 0
        assert "6 images" in capsys.readouterr().out


def test_a_folder_of_one_class_is_scored(run, tmp_path, capsys):
    (tmp_path / "dog").mkdir()
    for index, image in enumerate(scenes(6, seed=2)):
        image.save(tmp_path / f"dog/{index}.png")
    found = evaluated(capsys, run, tmp_path, "--new_groups")
    right = dg.load_model(run).predict(tmp_path).label == "dog"
    assert (found["images"], found["accuracy"]) == (6, right.mean())


def test_copies_among_the_new_images_do_not_narrow_the_interval(run, tmp_path, capsys):
    images = scenes(6, seed=2)
    once = evaluated(capsys, run, manifest(tmp_path / "once", images), "--new_groups")
    twice = manifest(tmp_path / "twice", [*images, *map(CHANGES["mirrored"], images)])
    found = evaluated(capsys, run, twice, "--new_groups")
    assert found["images"] == 12 and found["high"] - found["low"] > 0.9 * (
        once["high"] - once["low"]
    )


def test_the_run_stores_no_group_name_and_only_small_thumbnails(run):
    file = run / "seen.safetensors"
    shapes = {key: array.shape for key, array in load_file(file).items()}
    assert shapes.pop("exact_copies") == ()
    assert shapes == {"thumbnails": (24, 16, 16, 3), "digests": (24,), "group_keys": (12,)}
    assert b"patient" not in file.read_bytes().lower()


def test_a_run_that_took_only_exact_copies_is_evaluated_so(tmp_path, capsys):
    run = fit(tmp_path, trained := scenes(12), exact_copies=True)
    new = manifest(tmp_path / "new", [trained[0], *map(CHANGES["mirrored"], trained[1:])])
    assert evaluated(capsys, run, new)["left_out"] == {"0.png": COPY}
    shutil.rmtree(tmp_path / "data")
    assert evaluated(capsys, run, new)["left_out"] == {"0.png": COPY}


def test_averaged_weights_have_seen_what_their_members_saw(folders, tmp_path, capsys):
    runs = [str(tmp_path / name) for name in "ab"]
    for run, rate in zip(runs, (1e-3, 2e-3), strict=True):
        train(Path(run), TINY | {"lr": rate}, dataset="Folders", data_dir=folders, test_envs="art")
    assert main(["ensemble", *runs, "--average_weights", "--output_dir", str(tmp_path / "c")]) == 0
    found = evaluated(capsys, tmp_path / "c", folders)
    assert (
        found["left_out"] and found["left_out"] == evaluated(capsys, runs[0], folders)["left_out"]
    )


def pages(count, seed):
    """Return pages of one form, which differ only in their words."""
    random, found = np.random.default_rng(seed), []
    for _ in range(count):
        draw = ImageDraw.Draw(page := Image.new("RGB", (224, 224), "white"))
        draw.rectangle((8, 8, 216, 40), fill="navy")
        for top in range(55, 210, 22):
            draw.rectangle((8, top - 3, 216, top + 14), outline="black")
            letters = random.choice(list("abcdefghiklmnop  "), random.integers(8, 28))
            draw.text((14, top), "".join(letters), fill="black")
        found.append(page)
    return found


@pytest.mark.slow
def test_images_that_differ_only_in_detail_are_not_taken_for_copies(tmp_path, capsys):
    run, new = fit(tmp_path, pages(24, seed=0)), manifest(tmp_path / "new", pages(6, seed=1))
    assert evaluated(capsys, run, new)["images"] == 6
    shutil.rmtree(tmp_path / "data")
    assert main(["evaluate", str(run), str(new)]) == 2
    assert "only its data can show" in capsys.readouterr().err
    assert evaluated(capsys, run, new, "--exact_copies")["images"] == 6


def test_a_true_label_counts_although_no_given_label_names_its_class(run, tmp_path, capsys):
    random = np.random.default_rng(5)
    images = [Image.fromarray(random.integers(256, size=(64, 64, 3), dtype=np.uint8)) for _ in "ab"]
    new = manifest(tmp_path / "new", images, label="cat", true_label=["dog", ""])
    found = evaluated(capsys, run, new, "--new_groups")
    assert found["left_out"] == {} and list(found["by_class"]) == ["cat", "dog"]


def test_cropped_training_photos_are_left_out_when_the_data_is_gone(pacs_sample, tmp_path, capsys):
    photos = [Image.open(path) for path in sorted(pacs_sample.glob("PACS/photo/dog/*"))]
    run = fit(tmp_path, photos)
    new = manifest(tmp_path / "new", [*(p.crop((7, 7, 220, 220)) for p in photos), *scenes(2)])
    with_data = evaluated(capsys, run, new)["left_out"]
    shutil.rmtree(tmp_path / "data")
    assert (
        len(with_data) >= 24 and with_data.keys() <= evaluated(capsys, run, new)["left_out"].keys()
    )
