"""Ordinary data that once gave a wrong figure: it is read as it was meant, or it is refused."""

import json
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
from openpyxl import load_workbook
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder

import dgproto_algo as dg
from dgproto_algo.cli.main import main
from dgproto_algo.data.load import load_dataset, read_table
from dgproto_algo.data.table import TEST, TRAIN, VAL
from dgproto_algo.spec.flags import SourceFlags
from tests.data.test_folders import rearrange
from tests.support import TINY, contents, listed, read_csv, train, write_folders

SMALL = {"backbone": "digits_cnn", "image_size": 16}
DOMAINS, CLASSES = ["art", "photo", "sketch"], ["cat", "dog", "fox"]


def read(root, *frames, **flags):
    """Read the folders, or manifests of these frames, which may come as (name, frame)."""
    named = [each if isinstance(each, tuple) else ("labels.csv", each) for each in frames]
    for name, frame in named:
        frame.to_csv(root / name, index=False)
    source = SourceFlags(manifest=[root / name for name, _ in named], **flags)
    return read_table("Manifest" if frames else "Folders", str(root), source)


def late(frame):
    return frame.path.str[-6:-4].astype(int) >= 6


def marked(table, split):
    return sorted(
        {p[-6:] for p, own in zip(table.paths, table.splits, strict=True) if own == split}
    )


LATE = ["06.png", "07.png", "08.png", "09.png"]


@pytest.mark.parametrize(
    "pattern",
    [
        "{split}/{domain}/{name}/{file}",
        "{domain}/{split}/{name}/{file}",
        "{domain}/{name}/{split}/{file}",
        "export/{split}_images/{domain}/{name}/{file}",
        "{domain}/images/{split}/{split}/{name}/{file}",
    ],
)
def test_folders_of_splits_hold_unless_they_are_pooled_on_request(folders, pattern):
    rearrange(pattern)(folders)
    table = read(folders)
    assert (table.domains, table.classes, marked(table, VAL)) == (DOMAINS, CLASSES, LATE)
    assert read(folders, split_column="none").splits is None


@pytest.mark.parametrize(
    ("heading", "values", "split"),
    [
        ("subset", ("training", "Testing"), TEST),
        ("whatever", ("train", "hold-out"), TEST),
        ("is_valid", (False, True), VAL),
        ("Test?", ("no", "yes"), TEST),
        ("is_training_image", (1, 0), TEST),
        ("isTest", (0, 1), TEST),
        ("held_out", (0, 1), TEST),
        ("whatever", ("seg_training", "seg_testing"), TEST),
    ],
)
def test_a_column_of_splits_holds_under_any_heading(folders, heading, values, split):
    frame = listed(folders)
    frame[heading] = late(frame).map(dict(zip((False, True), values, strict=True)))
    assert marked(read(folders, frame), split) == LATE
    assert read(folders, frame, split_column="none").splits is None


@pytest.mark.parametrize(
    "name", ["holdout.csv", "held-out.csv", "myTestList.csv", "labels.test.csv"]
)
def test_a_manifest_named_for_testing_is_not_trained_on(folders, name):
    frame = listed(folders)
    table = read(folders, ("labels.csv", frame[~late(frame)]), (name, frame[late(frame)]))
    assert marked(table, TEST) == LATE and len(marked(table, TRAIN)) == 6


@pytest.mark.parametrize("heading", ["pcr_test", "valid_consent", "Test result", "latest"])
def test_a_splits_word_in_its_everyday_sense_marks_no_split(folders, heading):
    frame = listed(folders).assign(**{heading: late})
    assert read(folders, frame).splits is None
    assert marked(read(folders, frame.assign(is_valid=~late(frame))), TRAIN) == LATE


@pytest.mark.parametrize(
    ("heading", "values", "split"),
    [
        ("kaggle_test", (0, 1), TEST),
        ("valid", (False, True), VAL),
        ("is_valid_image", ("no", "yes"), VAL),
        ("test1", (0, 1), TEST),
        ("activity", ("strength training", "stress test"), TEST),
    ],
)
def test_a_column_that_may_be_the_split_is_refused_until_a_flag_says(
    folders, heading, values, split
):
    frame = listed(folders)
    frame[heading] = np.where(late(frame), values[1], values[0])
    with pytest.raises(dg.UserError, match=f"--split_column {heading};.*--split_column none"):
        read(folders, frame)
    assert marked(read(folders, frame, split_column=heading), split) == LATE
    assert read(folders, frame, split_column="none").splits is None


def test_a_column_that_may_be_the_split_yields_to_a_clear_test_set(folders):
    frame = listed(folders).assign(skin_test=[0, 1] * 45)
    assert marked(read(folders, frame.assign(is_test=late)), TEST) == LATE
    first, second = frame[~late(frame)], frame[late(frame)]
    assert marked(read(folders, ("train.csv", first), ("test.csv", second)), TEST) == LATE
    with pytest.raises(dg.UserError, match="--split_column skin_test"):
        read(folders, ("train.csv", first), ("val.csv", second))


def test_a_manifest_whose_name_may_be_a_split_is_refused_until_a_flag_says(folders):
    frame = listed(folders)
    first, second = frame[~late(frame)], ("pcr_test_2024.csv", frame[late(frame)])
    with pytest.raises(dg.UserError, match=r"does pcr_test_2024 name a split.*--given_splits"):
        read(folders, first, second)
    assert marked(read(folders, first, second, given_splits=True), TEST) == LATE
    assert read(folders, first, second, split_column="none").splits is None
    for companion in ("art_train.csv", "training.csv", "pcr_training_2024.csv"):
        assert marked(read(folders, (companion, first), second), TEST) == LATE


def test_folders_and_keys_that_may_be_splits_are_refused_until_a_flag_says(tmp_path):
    root = write_folders(tmp_path, names := ["driving_test", "pilot_training"])
    frame, parts = listed(root).drop(columns="domain"), {n: ImageFolder(root / n) for n in names}

    def mapping(**flags):
        return load_dataset("InMemory", image_size=16, objects=parts, flags=SourceFlags(**flags))

    for source in (partial(read, root), partial(read, root, frame), mapping):
        with pytest.raises(dg.UserError, match="does driving_test name a split"):
            source()
        assert np.bincount(source(given_splits=True).splits).tolist() == [30, 0, 30]
    for table in (read(root, layout="domain/class"), mapping(split_column="none")):
        assert (table.domains, table.splits) == (names, None)


def test_a_folder_within_a_class_is_no_test_set_for_its_last_word(folders):
    (folders / "art/cat/blood_test").mkdir()
    (folders / "art/cat/00.png").rename(folders / "art/cat/blood_test/00.png")
    with pytest.raises(dg.UserError, match="does blood_test name a split"):
        read(folders)
    table = read(folders, split_column="none")
    assert (table.domains, table.splits, len(table.paths)) == (DOMAINS, None, 90)


def test_a_folder_that_ends_in_full_does_not_join_the_training_split(tmp_path):
    with pytest.raises(dg.UserError, match="half_full lies beside folders of splits"):
        read(write_folders(tmp_path, ["train", "test", "half_full"]))


def test_splits_that_cannot_be_told_are_refused(folders):
    frame = listed(folders)
    with pytest.raises(dg.UserError, match=r"which split is final\.csv"):
        read(folders, ("train.csv", frame[~late(frame)]), ("final.csv", frame[late(frame)]))
    with pytest.raises(dg.UserError, match="splits in is_val, subset; choose one"):
        read(folders, frame.assign(is_val=late(frame), subset=["train", "test"] * 45))
    with pytest.raises(dg.UserError, match=r"none of train, val, test .*extra.*--split_column"):
        read(folders, frame.assign(part=["train", "test", "extra"] * 30))
    with pytest.raises(dg.UserError, match="--given_splits has no effect"):
        read(folders, frame, given_splits=True)
    for domain, name in zip(DOMAINS, ("train", "test", "extra"), strict=True):
        (folders / domain).rename(folders / name)
    with pytest.raises(dg.UserError, match=r"extra lies beside folders of splits.*--layout"):
        read(folders)
    with pytest.raises(dg.UserError, match="but not those in extra/cat"):
        read(folders, listed(folders).drop(columns="domain"))
    assert read(folders, layout="domain/class").domains == ["extra", "test", "train"]


def test_a_mapping_of_splits_and_something_else_is_refused(folders):
    parts = {
        k: ImageFolder(folders / d)
        for k, d in zip(("train", "test", "extra"), DOMAINS, strict=True)
    }
    with pytest.raises(dg.UserError, match="extra is no split"):
        load_dataset("InMemory", image_size=16, objects=parts)
    flags = SourceFlags(split_column="none")
    assert load_dataset("InMemory", image_size=16, objects=parts, flags=flags).domains == [*parts]


def test_a_class_called_train_or_test_is_a_class(tmp_path):
    root = write_folders(tmp_path, ["a", "b"])
    for domain in "ab":
        (root / domain / "cat").rename(root / domain / "train")
        (root / domain / "dog").rename(root / domain / "test")
    for table in (read(root), read(root, listed(root))):
        assert (table.classes, table.splits) == (["fox", "test", "train"], None)


def test_merged_cells_are_one_group_and_their_remains_are_refused(folders):
    frame = listed(folders).assign(group=[f"p{n // 3}" if n % 3 == 0 else "" for n in range(90)])
    with pytest.raises(dg.UserError, match="as if cells had been merged"):
        read(folders, frame)
    frame.to_excel(file := folders / "labels.xlsx", index=False)
    book = load_workbook(file)
    for top in range(2, 92, 3):
        book.active.merge_cells(f"D{top}:D{top + 2}")
    book.save(file)
    groups = read_table("Manifest", None, SourceFlags(manifest=[file])).groups
    assert groups.tolist() == [n // 3 for n in range(90)]


@pytest.mark.parametrize(
    "spellings",
    [
        ("patient_2", "Patient 2", "patient-2"),
        ("P007", "p7", "P\N{EN DASH}07"),
        ("'007", "#7", "7.0"),
        ("0", "00", "000"),
        ("O'Hara, J", "O\N{RIGHT SINGLE QUOTATION MARK}Hara J.", "ohara_j"),
    ],
)
def test_the_spellings_of_a_group_stay_in_one_split(spellings, folders):
    others = ["x_-1", "x_1", "1_12", "11_2", "70", "700", "0.7", "0.07", "#", ",", "राम", "रम"]
    frame = listed(folders).assign(group=np.resize([*spellings, *others], 90))
    assert read(folders, frame).groups.tolist() == [0, 0, *range(13)] * 6
    frame["split"] = np.where(frame.group == spellings[0], "test", "train")
    with pytest.raises(dg.UserError, match=r"a group is in two splits.* are one group"):
        read(folders, frame)


def test_a_whole_number_is_one_name_however_it_is_written(folders):
    spelt = [f"{n // 30}{('', '.0', '.00')[n % 3]}" for n in range(90)]
    table = read(folders, listed(folders).assign(label=spelt, group=spelt, domain=spelt[::-1]))
    assert table.classes == table.domains == ["0", "1", "2"] and len(set(table.groups)) == 3


@pytest.mark.parametrize("column", ["true_label", "label"])
def test_a_label_found_only_in_the_held_out_domain_changes_no_weight(column, folders, tmp_path):
    frame = listed(folders).assign(true_label=lambda f: f.label)
    for name in ("plain", "odd"):
        frame.to_csv(folders / "labels.csv", index=False)
        summary = train(tmp_path / name, TINY, manifest=folders / "labels.csv", test_envs="art")
        frame.loc[:9, list({column, "true_label"})] = "Unsure"
    assert summary["classes"] == CLASSES
    assert len({contents(tmp_path / n)["selected.safetensors"] for n in ("plain", "odd")}) == 1
    assert [row["path"] for row in read_csv(tmp_path / "odd/left_out.csv")] == [*frame.path[:10]]
    assert "cat" not in summary["selections"]["iid"]["ood_by_class"]
    assert any("no training image has" in said["text"] for said in summary["caveats"])


@pytest.mark.parametrize("rows", [(10, 60), (10, 11)])
def test_stray_quotes_swallow_no_row(folders, rows):
    frame = listed(folders).assign(note="fine")
    frame.loc[3, "note"] = "one line,\nand another"
    assert len(read(folders, frame).paths) == 90
    lines = listed(folders).assign(note="fine").to_csv(index=False).splitlines()
    lines[rows[0]], lines[rows[1]] = lines[rows[0]].replace("fine", '"big'), lines[rows[1]] + '"'
    (folders / "quoted.csv").write_text("\n".join(lines))
    with pytest.raises(dg.UserError, match=f"row 11, swallows the next {rows[1] - rows[0]} rows"):
        read_table("Manifest", None, SourceFlags(manifest=[folders / "quoted.csv"]))


def test_minus_one_is_unlabelled_unless_it_is_one_of_two_classes(folders):
    table = read(folders, listed(folders).assign(label=[-1, 0, 1] * 30))
    assert table.classes == ["0", "1"] and [*table.left_out.values()] == ["unlabelled"] * 30
    assert read(folders, listed(folders).assign(label=[-1, 1] * 45)).classes == ["-1", "1"]
    tree = ImageFolder(folders / "art")
    tree.samples[0] = tree.samples[0][0], -1
    assert load_dataset("InMemory", image_size=16, objects={"art": tree}).left_out == {
        "art[0]": "unlabelled"
    }


def test_a_domain_that_lacks_a_class_gets_its_caveat_from_a_manifest_too(folders, capsys):
    read(folders, listed(folders)[10:])
    assert "domain art has no images of cat" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("pattern", "layout", "domains"),
    [
        ("{name}/{name}_{domain}/{file}", "class", ["all"]),
        ("{name}/shoot{number}/{file}", "class", ["all"]),
        ("{name}/2024-05-0{number}/{file}", "class", ["all"]),
        ("{name}/{split}/{domain}{file}", "class/split", ["all"]),
        ("{split}x/{number}/{name}/{file}", "any/domain/class", ["0", "1", "2"]),
    ],
)
def test_a_tree_that_reads_two_ways_is_refused_until_its_layout_is_named(
    folders, pattern, layout, domains
):
    rearrange(pattern.replace("{number}", "N{domain}"))(folders)
    for folder in sorted(folders.glob("*/*")):
        for number, domain in enumerate(DOMAINS):
            if f"N{domain}" in folder.name:
                folder.rename(folder.with_name(folder.name.replace(f"N{domain}", str(number))))
    with pytest.raises(dg.UserError, match="--layout"):
        read(folders)
    table = read(folders, layout=layout)
    assert (table.classes, table.domains, len(table.paths)) == (CLASSES, domains, 90)


@pytest.mark.parametrize("layout", ["domain", "class/class", "site/class", "any/any/any/class"])
def test_a_wrong_layout_is_refused(folders, layout, capsys):
    assert main(["check", "--data_dir", str(folders), "--layout", layout]) == 2
    assert "--layout" in capsys.readouterr().err


def test_numbered_sites_are_domains(tmp_path):
    table = read(write_folders(tmp_path, ["1", "2", "3"]))
    assert (table.domains, table.classes) == (["1", "2", "3"], CLASSES)


def test_a_missing_file_is_not_replaced_by_a_namesake(folders):
    frame = listed(folders)
    (folders / "art/cat/00.png").unlink()
    for paths in (frame.path, "/their/data/" + frame.path):
        with pytest.raises(dg.UserError, match=r"files are missing .* row 2 \(.*art/cat/00"):
            read(folders, frame.assign(path=paths))
    with pytest.raises(dg.UserError, match="do not match one to one"):
        read(folders, frame.assign(path=frame.path.str[-6:]))


def test_a_fix_to_a_name_with_a_sign_is_not_a_fix_to_another_class(folders):
    listed(folders).assign(label=["A", "B"] * 45).to_csv(folders / "labels.csv", index=False)
    (folders / "fixes.csv").write_text("path,label\nart/cat/01.png,A-\n")
    flags = SourceFlags(manifest=[folders / "labels.csv"], fixes=folders / "fixes.csv")
    with pytest.raises(dg.UserError, match=r"is nearly a class .*A-"):
        load_dataset("Manifest", image_size=16, flags=flags)


def test_twelve_bits_in_sixteen_fill_the_range_in_training_and_prediction(tmp_path):
    random = np.random.default_rng(0)
    for index in range(20):
        (folder := tmp_path / "data" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        values = random.integers(2000 * (1 + index % 2), size=(16, 16), dtype=np.uint16)
        Image.fromarray(values).save(file := folder / f"{index}.png")
    options = {"dataset": "Folders", "data_dir": tmp_path / "data"}
    found = train(tmp_path / "found", **options)
    stated = train(tmp_path / "stated", {"pixel_range": [0, 4095]}, **options)
    assert found["selections"] == stated["selections"] and found["input"] == stated["input"]
    pixels = dg.load_model(tmp_path / "found").pixels(file)
    assert np.abs(pixels[..., 0] - values / 4095 * 255).max() <= 0.5


def test_an_audit_overwrites_no_input_and_mixes_no_files(folders, tmp_path, monkeypatch):
    dg.audit(data_dir=folders, output_dir=(output := tmp_path / "audit"), hparams=SMALL)
    first = contents(output)
    for given in ({"manifest": output / "issues.csv"}, {"fixes": output / "." / "issues.csv"}):
        with pytest.raises(dg.UserError, match="would overwrite"):
            dg.audit(data_dir=folders, output_dir=output, hparams=SMALL, **given)
    shutil.rmtree(folders / "art")
    monkeypatch.setattr("dgproto_algo.workflows.audit.review_page", None)
    with pytest.raises(TypeError):
        dg.audit(data_dir=folders, output_dir=output, hparams=SMALL)
    assert contents(output) == first and not [p for p in output.iterdir() if p.is_dir()]


@pytest.mark.parametrize("command", ["check", "train", "audit"])
def test_each_command_says_how_it_read_the_data(command, folders, tmp_path, capsys):
    rearrange("{domain}/{split}/{name}/{file}")(folders)
    shutil.copy(folders / "art/train/cat/00.png", folders / "art/cover.png")
    more = ["--output_dir", str(tmp_path / "out"), "--hparams", json.dumps(SMALL)]
    more = {"check": [], "train": [*more, "--steps", "1"], "audit": more}[command]
    assert main([command, "--dataset", "Folders", "--data_dir", str(folders), *more]) == 0
    output = capsys.readouterr().out
    assert "Domains (3): art (30" in output and "Classes (3): cat, dog, fox\n" in output
    assert "Splits: as given (54 train, 36 val)\n" in output
    assert "Left out, outside a <domain>/<class> folder (1): art/cover.png\n" in output


def in_memory(objects, root):
    return load_dataset("InMemory", str(root), image_size=16, objects=objects)


def test_a_dataframes_index_gives_its_splits_groups_and_domains(folders):
    frame = listed(folders).assign(group=np.arange(90) // 2)
    joined = pd.concat({"train": frame[~late(frame)], "test": frame[late(frame)]})
    data = in_memory(joined.set_index(["group", "domain"], append=True), folders)
    assert data.domains == DOMAINS and (data.splits == TEST).sum() == 36
    assert len(set(data.groups)) == 45


@pytest.mark.parametrize("names", [("PublicTest", "PrivateTest"), ("testA", "testB")])
def test_several_tests_are_all_kept_from_training(folders, names):
    frame = listed(folders)
    frame["Usage"] = np.where(late(frame), names * 45, "Training")
    assert marked(read(folders, frame), TEST) == LATE


@pytest.mark.parametrize(
    "column", [{"partition": [0, 1, 2] * 30}, {"use": ["train", "query", "gallery"] * 30}], ids=str
)
def test_splits_by_unknown_names_are_refused(folders, column):
    with pytest.raises(dg.UserError, match="write those names"):
        read(folders, listed(folders).assign(**column))


def test_names_of_a_domain_and_a_split_at_once_are_refused_until_they_are_nested(folders):
    rearrange("{domain}_{split}/{name}/{file}")(folders)
    with pytest.raises(dg.UserError, match="seem to name domains and splits"):
        read(folders)
    flat = {folder.name: ImageFolder(folder) for folder in sorted(folders.iterdir())}
    with pytest.raises(dg.UserError, match="nest them"):
        in_memory(flat, folders)
    data = in_memory({d: {s: flat[f"{d}_{s}"] for s in ("train", "val")} for d in DOMAINS}, folders)
    assert data.domains == DOMAINS and (data.splits == VAL).sum() == 36


def test_a_mappings_split_and_a_columns_must_agree(folders):
    frame = listed(folders).assign(path=lambda f: f"{folders}/" + f.path, split="train")
    with pytest.raises(dg.UserError, match="test has a column split that contradicts its key"):
        in_memory({"train": frame[~late(frame)], "test": frame[late(frame)]}, folders)


def test_joined_datasets_keep_their_own_class_names(folders):
    shutil.rmtree(folders / "photo/dog")
    joined = ConcatDataset([ImageFolder(folders / "art"), ImageFolder(folders / "photo")])
    data = in_memory(Subset(joined, range(5, 50)), folders)
    assert data.classes == CLASSES and np.bincount(data.labels).tolist() == [15, 10, 20]


def test_columns_of_marks_are_the_classes_only_if_nothing_else_may_be(folders):
    frame = listed(folders)
    marks = pd.get_dummies(frame.label.replace("dog", "train")).astype(int)
    table = read(folders, frame[["path"]].join(marks))
    assert (table.classes, table.splits) == (["cat", "fox", "train"], None)
    frame = frame.rename(columns={"label": "diagnosis"}).assign(
        male=[0, 1] * 45, female=[1, 0] * 45
    )
    with pytest.raises(dg.UserError, match="choose one with --label_column"):
        read(folders, frame)


def test_a_first_row_of_data_is_not_taken_for_headings(folders):
    listed(folders).to_csv(file := folders / "labels.csv", index=False, header=False)
    flags = SourceFlags(manifest=[file], path_column="art/cat/00.png", label_column="cat")
    with pytest.raises(dg.UserError, match="has no headings"):
        read_table("Manifest", None, flags)


def test_ids_that_restart_are_found_in_the_folder_of_their_split(folders):
    frame, files = listed(folders), []
    for split, rows in {"train": frame[~late(frame)], "test": frame[late(frame)]}.items():
        (folders / split).mkdir()
        for number, path in enumerate(rows.path):
            (folders / path).rename(folders / split / f"{number}.png")
        files.append((f"{split}.csv", rows.assign(path=range(len(rows)))))
    table = read(folders, *files)
    assert [path.startswith("test/") for path in table.paths] == [s == TEST for s in table.splits]
