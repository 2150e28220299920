import shutil

from PIL import Image

from dgproto_algo.cli.main import main
from dgproto_algo.data.splits import split_domain
from dgproto_algo.hparams.spec import seed_hash
from tests.support import train, write_folders


def check(root, capsys):
    code = main(["check", "--data_dir", str(root), "--image_size", "16"])
    return code, capsys.readouterr().out


def test_it_counts_and_gives_the_runs_fingerprint(folders, tmp_path, capsys):
    code, report = check(folders, capsys)
    assert code == 0 and ["all", "30", "30", "30", "90"] in map(str.split, report.splitlines())
    assert report.count(": 0\n") == 5
    assert train(tmp_path / "run", dataset="Folders", data_dir=folders)["fingerprint"] in report


def test_it_finds_unreadable_and_identical_images(folders, capsys):
    Image.open(folders / "art/cat/00.png").save(folders / "sketch/cat/copy.bmp")
    photos, parts = sorted(folders.glob("photo/*/*")), split_domain(30, seed_hash(0, 1), False, 0.2)
    shutil.copy(photos[parts["in"][0]], photos[parts["id"][0]])
    (folders / "art/dog/empty.jpg").touch()
    code, report = check(folders, capsys)
    assert code == 1 and "art/dog/empty.jpg: empty file" in report
    assert "across domains: 1\n  art/cat/00.png" in report and "sketch/cat/copy.bmp" in report
    assert "across splits of a domain: 0" in report and "within one split: 1" in report


def test_an_incomplete_benchmark_is_named_from_check_to_table(tmp_path, capsys):
    write_folders(tmp_path / "data/PACS", ["art_painting", "cartoon", "photo", "sketch"])
    difference = "photo has 30 images, not 1,670"
    assert difference in check(tmp_path / "data", capsys)[1]
    small = {"backbone": "digits_cnn", "image_size": 16}
    train(tmp_path / "run", small, dataset="PACS", data_dir=tmp_path / "data")
    assert difference in capsys.readouterr().err
    main(["collect", "--input_dir", str(tmp_path / "run")])
    assert difference in capsys.readouterr().out
