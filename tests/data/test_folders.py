"""Image folders as people have them."""

import json
import os
import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

from dgproto_algo import UserError
from dgproto_algo.cli.main import main
from dgproto_algo.data.load import load_dataset
from dgproto_algo.data.sources.layout import read_layout
from dgproto_algo.spec.flags import SourceFlags
from tests.support import python, train, train_flags, write_folders

DOMAINS = ["art", "photo", "sketch"]
POOLED = SourceFlags(split_column="none")


def load(root, dataset="Folders", **options):
    return load_dataset(dataset, str(root), image_size=16, **options)


def content(data):
    pixels = data.pixels[np.arange(len(data.labels))]
    return data.domains, data.classes, data.sizes, data.labels.tolist(), pixels.tobytes()


def move(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)


def rearrange(pattern):
    """Move every image to where `pattern` says. The first six of a class are the train split."""

    def change(root):
        for path in sorted(root.glob("*/*/*.png")):
            domain, name, file = path.parts[-3:]
            split = "train" if int(path.stem) < 6 else "val"
            move(path, root / pattern.format(domain=domain, name=name, file=file, split=split))
        for folder in sorted(root.rglob("*/"), reverse=True):
            if not any(folder.iterdir()):
                folder.rmdir()

    return change


def litter(root):
    for folder in ("@eaDir/x", "art/__pycache__", "art/cat/.thumbnails", "train_output"):
        (root / folder).mkdir(parents=True)
    for path in (
        "@eaDir/x/a.png",
        "art/cat/.thumbnails/a.png",
        "art/cat/._00.png",
        "art/cover.png",
    ):
        shutil.copy(root / "art/cat/00.png", root / path)
    for path in ("art/cat/desktop.ini", "art/cat/00.xmp", "art/cat/clip.mov", "train_output/done"):
        (root / path).write_text("not an image")


def resave(suffix, **options):
    def change(root):
        for path in list(root.glob("photo/*/*.png")):
            Image.open(path).save(path.with_suffix(suffix), **options)
            path.unlink()

    return change


SAME_DATA = {
    "litter": litter,
    "a run among them": lambda root: [
        shutil.copytree(root / "art/cat", root / "runs/first"),
        [(root / "runs/first" / name).touch() for name in ("run.json", "out.txt")],
    ],
    "bmp": resave(".BMP"),
    "tiff": resave(".tif", compression="tiff_lzw"),
    "webp": resave(".webp", lossless=True),
    "no extension": resave("", format="PNG"),
    "wrong extension": resave(".jpg", format="PNG"),
    "spellings": lambda root: move(root / "photo/dog", root / "photo/DOG "),
    "wrapper": rearrange("export/v2/{domain}/{name}/{file}"),
    "wrapper in each domain": rearrange("{domain}/images/{name}/{file}"),
    "splits in each domain": rearrange("{domain}/{split}/{name}/{file}"),
    "splits on top": rearrange("{split}/{domain}/{name}/{file}"),
    "wrapper around splits": rearrange("export/{split}/{domain}/{name}/{file}"),
    "splits by other names": rearrange("{domain}/seg_{split}2017/{name}/{file}"),
    "an unlabelled test folder": lambda root: [
        rearrange("{domain}/train/{name}/{file}")(root),
        shutil.copytree(root / "art/train/cat", root / "art/test"),
    ],
    "folders in each class": rearrange("{domain}/{name}/{split}/{file}"),
    "a link back up": lambda root: (root / "art/cat/up").symlink_to(root),
    "read-only": lambda root: [path.chmod(0o555) for path in [root, *root.rglob("*")]],
}


@pytest.mark.parametrize("change", SAME_DATA.values(), ids=SAME_DATA)
def test_it_is_the_same_data(folders, change):
    expected = content(load(folders))
    change(folders)
    assert content(load(folders, flags=POOLED)) == expected


def test_names_match_across_unicode_forms_and_separators(folders):
    spellings = ["crème brûlée", unicodedata.normalize("NFD", "crème brûlée"), "Crème_Brûlée"]
    for domain, name in zip(DOMAINS, spellings, strict=True):
        move(folders / domain / "dog", folders / domain / name)
    assert load(folders).classes == ["cat", "crème brûlée", "fox"]


def test_two_spellings_in_one_domain_are_two_classes(folders, capsys):
    for domain in DOMAINS:
        move(folders / domain / "dog", folders / domain / "Cat")
    assert load(folders).classes == ["Cat", "cat", "fox"]
    assert "as different names" in capsys.readouterr().err


@pytest.mark.parametrize("slip", ["cat.", "cat ", "cat\u200b"])
def test_a_folder_with_a_stray_mark_joins_its_twin_in_the_same_domain(folders, slip):
    move(folders / DOMAINS[0] / "dog", folders / DOMAINS[0] / "Cat")
    expected = load(folders)
    (folders / DOMAINS[0] / slip).mkdir()
    last = max((folders / DOMAINS[0] / "cat").iterdir())
    last.rename(folders / DOMAINS[0] / slip / last.name)
    found = load(folders)
    assert found.classes == ["Cat", "cat", "dog", "fox"]
    assert found.labels.tolist() == expected.labels.tolist()


def test_names_of_punctuation_or_of_similar_symbols_stay_apart(folders):
    for domain in DOMAINS:
        for old, new in {"cat": "-", "dog": "-.", "fox": "R"}.items():
            move(folders / domain / old, folders / domain / new)
    (symbol := folders / DOMAINS[0] / "\N{DOUBLE-STRUCK CAPITAL R}").mkdir()
    max((folders / DOMAINS[0] / "R").iterdir()).rename(symbol / "0.png")
    assert load(folders).classes == ["-", "-.", "R", symbol.name]


def test_a_level_that_may_not_be_the_classes_is_refused_until_it_is_named(tmp_path):
    write_folders(tmp_path, ["a/2023", "a/2024", "b/2023", "b/2024"], 1)
    with pytest.raises(UserError, match=r"each holds cat, dog, fox.*--layout"):
        load(tmp_path)
    for layout, first in {"domain/class": "2023", "domain/any/class": "cat"}.items():
        assert load(tmp_path, flags=SourceFlags(layout=layout)).classes[0] == first


def test_domains_with_like_names_stay_apart_across_splits(tmp_path):
    write_folders(tmp_path, [f"{s}/rot_{d}" for s in ("train", "val") for d in (-30, 30)], 1)
    assert load(tmp_path).domains == ["rot_-30", "rot_30"]


@pytest.mark.parametrize("negative", ["rot_-30", "rot -30", "rot--30"])
def test_a_negative_number_is_another_class_than_another_domains_positive(negative, folders):
    for domain, name in zip(DOMAINS, [negative, "rot_30", "rot_30"], strict=True):
        move(folders / domain / "cat", folders / domain / name)
    assert load(folders).classes == ["dog", "fox", negative, "rot_30"]


def test_a_missing_class_shifts_no_label(folders, capsys):
    shutil.rmtree(folders / "photo/cat")
    shutil.rmtree(folders / "photo/dog")
    data = load(folders)
    assert data.sizes == [30, 10, 30] and set(data.labels[30:40]) == {2}
    assert "photo has no images of cat, dog" in capsys.readouterr().err


def test_the_other_copy_of_vlcs_keeps_the_official_order_without_repeats(tmp_path):
    for split, count in {"train": 2, "crossval": 1, "full": 3, "test": 1}.items():
        domains = [f"{name}/{split}" for name in ("CALTECH", "LABELME", "PASCAL", "SUN")]
        write_folders(tmp_path / "VLCS", domains, count)
    data = load(tmp_path, "VLCS")
    assert data.domains == ["Caltech101", "LabelMe", "SUN09", "VOC2007"] and data.sizes == [12] * 4
    assert data.paths[-1].startswith("VLCS/PASCAL/") and "Caltech101 has 12" in data.differences[1]


def test_a_stray_folder_does_not_shift_a_benchmarks_domains(tmp_path):
    write_folders(tmp_path / "PACS", ["art_painting", "backup", "cartoon", "photo", "sketch"], 1)
    assert read_layout("PACS", str(tmp_path)).domains[1] == "cartoon"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (rearrange("{name}{domain}{file}"), "no class folders"),
        (rearrange("{split}/{name}{domain}{file}"), "splits without class folders"),
        (
            lambda root: [path.unlink() for path in root.glob("photo/*/*")],
            "photo has class folders",
        ),
        (lambda root: shutil.copytree(root / "art", root / "art copy"), "art and art copy"),
        (
            lambda root: [
                rearrange("{domain}/train/{name}/{file}")(root),
                shutil.copytree(root / "art/train/cat", root / "art/val/images"),
            ],
            "art/val/images is no class",
        ),
        (lambda root: write_folders(root, ["more/full", "more/test"]), "full may repeat"),
        (rearrange("{domain}/all/{name}{file}"), "only the class all"),
        (lambda root: [shutil.rmtree(folder) for folder in root.iterdir()], "no images"),
        (lambda root: (root / "real").symlink_to(root / "unmounted"), "does not exist"),
    ],
)
def test_an_unusable_tree_is_refused(folders, change, cause):
    change(folders)
    with pytest.raises(UserError, match=cause):
        load(folders)


@pytest.mark.parametrize("pattern", ["{name}/{domain}{file}", "{split}/{name}/{domain}{file}"])
def test_a_tree_without_domains_gives_id_figures(folders, tmp_path, pattern, capsys):
    rearrange(pattern)(folders)
    options = {"dataset": "Folders", "data_dir": folders}
    summary = train(tmp_path / "run", **options)
    assert (summary["domains"], summary["classes"]) == (["all"], ["cat", "dog", "fox"])
    assert summary["selections"]["iid"]["ood_acc"] is None and summary["sizes"] == [90]
    assert main(["train", *train_flags(tmp_path / "coral", algorithm="CORAL", **options)]) == 2
    assert "CORAL works between domains" in capsys.readouterr().err


@pytest.mark.parametrize(
    "pattern", ["{split}/{domain}/{name}/{file}", "{domain}/{split}/{name}/{file}"]
)
def test_folders_give_their_splits(folders, pattern):
    with pytest.raises(UserError, match="in no train, val or test folder"):
        load(folders, flags=SourceFlags(given_splits=True))
    rearrange(pattern)(folders)
    data = load(folders)
    assert data.splits.tolist() == [int("val/" in path) for path in data.paths]
    assert data.fingerprint == load(folders, flags=SourceFlags(given_splits=True)).fingerprint
    assert data.fingerprint != load(folders, flags=POOLED).fingerprint


def test_a_truncated_file_is_read_and_named(folders, capsys):
    path = folders / "art/cat/00.png"
    os.truncate(path, path.stat().st_size - 300)
    assert load(folders).sizes == [30] * 3 and "art/cat/00.png" in capsys.readouterr().err


def test_unreadable_files_are_listed_at_once_and_skipped_on_request(folders, tmp_path, capsys):
    header = b"IHDR" + struct.pack(">2I5B", 50_000, 50_000, 8, 2, 0, 0, 0)
    huge = b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header))
    bad = {"empty.jpg": b"", "phone.heic": b"\0\0\0 ftypheic", "huge.png": huge + b"\0\0\0\0IDAT"}
    for name, data in bad.items():
        (folders / "art/cat" / name).write_bytes(data)
    (folders / "art/cat/gone.jpg").symlink_to("nowhere")
    options = {"dataset": "Folders", "data_dir": folders}
    assert main(["train", *train_flags(tmp_path / "run", **options)]) == 2
    error = capsys.readouterr().err
    assert all(text in error for text in [*bad, "gone.jpg", "--skip_unreadable", "over the limit"])
    summary = train(tmp_path / "run", skip_unreadable=True, **options)
    assert len(summary["skipped_files"]) == 4 and summary["sizes"] == [30] * 3


def test_domains_by_name_and_without_the_cache(tmp_path):
    root = write_folders(tmp_path / "mes données", ["à l'école", "Real World", "x"])
    options = {"dataset": "Folders", "data_dir": root}
    by_name = train(tmp_path / "a b", test_envs="real_world", no_cache=True, **options)
    assert by_name["selections"] == train(tmp_path / "é", test_envs=0, **options)["selections"]
    assert list(by_name["selections"]["iid"]["ood_by_domain"]) == ["Real World"]


def test_training_on_all_domains_gives_id_accuracy_only(folders, tmp_path):
    summary = train(tmp_path / "run", dataset="Folders", data_dir=folders, test_envs="none")
    chosen = summary["selections"]["iid"]
    assert chosen["ood_acc"] is None and list(chosen["id_by_domain"]) == DOMAINS


def test_a_tiny_domain_trains_but_does_not_count_in_validation(folders, tmp_path, capsys):
    write_folders(folders, ["tiny"], per_class=1)
    summary = train(tmp_path / "run", dataset="Folders", data_dir=folders)
    assert list(summary["selections"]["iid"]["val_by_domain"]) == ["photo", "sketch"]
    assert "tiny has too few images" in capsys.readouterr().err


@pytest.mark.slow
def test_the_thirteen_reference_cases(shared, tmp_path, capsys):
    python(shared / "odd_datasets.py", tmp_path / "cases", cwd=tmp_path)
    cases = json.loads((tmp_path / "cases" / "expected.json").read_text("utf-8"))
    summaries = {}
    for name, expected in cases.items():
        options = {"dataset": "Folders", "data_dir": tmp_path / "cases" / name, "test_envs": 0}
        code = main(["train", *train_flags(tmp_path / name, **options)])
        error = capsys.readouterr().err
        assert all(text in error for text in expected.get("names", [])), name
        assert code == (2 if expected["result"] == "refused" else 0), name
        if not code:
            summaries[name] = summary = json.loads((tmp_path / name / "summary.json").read_text())
            if expected["result"] == "same":
                expected = {
                    key: summaries["clean"][key] for key in ("classes", "sizes", "selections")
                }
            assert all(summary[key] == expected[key] for key in expected.keys() & summary), name
    assert len(cases) == 13
