import dataclasses
import hashlib
import http.server
import io
import sys
import tarfile
import threading
import types
import zipfile

import pytest
from PIL import Image

from dgproto_algo.cli.main import main
from dgproto_algo.data.sources import archives, download
from dgproto_algo.spec.catalog import DATASETS

Image.new("RGB", (4, 4)).save(_buffer := io.BytesIO(), "JPEG")
IMAGE = _buffer.getvalue()
PACS = DATASETS["PACS"]
FILES = [f"{domain}/{name}/pic.jpg" for domain in PACS.domains for name in PACS.classes]


@pytest.fixture(autouse=True)
def small_benchmarks(monkeypatch):
    """Make the official counts small, and let no test reach the real sources."""
    monkeypatch.setitem(DATASETS, "PACS", dataclasses.replace(PACS, sizes=(7,) * 4))
    monkeypatch.setitem(DATASETS, "VLCS", dataclasses.replace(DATASETS["VLCS"], sizes=(15,) * 4))
    monkeypatch.setattr(download, "SOURCES", {})


def zipped(names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, IMAGE)
    return buffer.getvalue()


def tarred(names, **attributes):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name in names:
            info = tarfile.TarInfo(name)
            info.size = len(IMAGE)
            for key, value in attributes.items():
                setattr(info, key, value)
            archive.addfile(info, io.BytesIO(IMAGE))
    return buffer.getvalue()


def parquet(names):
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow.parquet import write_table

    rows = [
        {
            "image": {"bytes": IMAGE, "path": file},
            "domain": domain,
            "label": PACS.classes.index(name),
        }
        for domain, name, file in (name.split("/") for name in names)
    ]
    write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


def install(tmp_path, content, *more, dataset="PACS"):
    (tmp_path / "file").write_bytes(content)
    words = ["--data_dir", str(tmp_path / "data"), "--archive", str(tmp_path / "file"), *more]
    return main(["download", dataset, *words])


def files(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "make",
    [
        lambda: zipped([*(f"kfold/{name}" for name in FILES), "__MACOSX/kfold/._photo"]),
        lambda: zipped(
            ["Homework3-master/README.md", *(f"Homework3-master/PACS/{n}" for n in FILES)]
        ),
        lambda: zipped(name.replace("/", "\\") for name in FILES),
        lambda: tarred(f"./PACS/{name}" for name in FILES),
        lambda: parquet(FILES),
    ],
)
def test_each_layout_ends_as_domainbeds(tmp_path, make, capsys):
    assert install(tmp_path, make()) == 0
    assert files(tmp_path / "data") == [f"PACS/{name}" for name in FILES]
    assert install(tmp_path, b"") == 0 and "there already" in capsys.readouterr().out


def test_the_split_copy_of_vlcs_is_pooled_without_repeats(tmp_path):
    splits = {"train": "a", "crossval": "b", "full": "ab", "test": "a"}
    names = [
        f"VLCS/{domain}/{split}/{label}/{file}.jpg"
        for domain in ("CALTECH", "LABELME", "PASCAL", "SUN")
        for split, members in splits.items()
        for label in range(5)
        for file in members
    ]
    assert install(tmp_path, tarred(names), dataset="VLCS") == 0
    assert len(files(tmp_path / "data" / "VLCS" / "VOC2007")) == 15


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n<!DOCTYPE html><title>Quota exceeded</title>", "HTML page"),
        (b"plain words", "not a zip, tar or parquet"),
        (zipped(FILES)[:-50], "damaged"),
        (tarred(FILES * 40)[:-200], "damaged"),
        (zipped([*FILES, "../../../escaped.jpg"]), "outside"),
        (zipped([*FILES, "C:\\escaped.jpg"]), "outside"),
        (tarred([*FILES, "/escaped.jpg"]), "outside"),
        (tarred(["link"], type=tarfile.SYMTYPE, linkname="..", size=0), "link"),
        (zipped(FILES[1:]), "art_painting has 6 images, not 7"),
        (zipped(["notes.jpg"]), "does not hold"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_is_refused_and_leaves_nothing(tmp_path, content, cause, capsys):
    assert install(tmp_path, content) == 2 and cause in capsys.readouterr().err
    assert files(tmp_path) == ["file"] and not list((tmp_path / "data").iterdir())


def test_the_size_limit_is_checked_before_unpacking(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 1000)
    assert install(tmp_path, zipped(FILES)) == 2
    error = capsys.readouterr().err
    assert "limit of 1.0 kB" in error and "Unpacking" not in error


def test_an_incomplete_copy_is_taken_on_request_and_never_overwritten(tmp_path, capsys):
    assert install(tmp_path, zipped(FILES[1:]), "--allow_incomplete") == 0
    assert install(tmp_path, zipped(FILES)) == 2 and "move it away" in capsys.readouterr().err
    assert len(files(tmp_path / "data")) == 27


@pytest.fixture
def server(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):  # as the Hugging Face hub answers
            self.send_response(200)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", "b" * 64)
            self.send_header("Content-Length", str(len(zipped(FILES))))
            self.end_headers()

        def do_GET(self):
            body = b"<html>" if self.path == "/page" else zipped(FILES)
            self.send_response(404 if self.path == "/gone" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:100] if self.path == "/short" else body)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_sources_are_tried_in_turn(server, tmp_path, capsys):
    sources = [download.Source(f"{server}/{path}") for path in ("gone", "page", "short")]
    download.SOURCES["PACS"] = [*sources, download.Source(f"{server}/ok", "0" * 64)]
    words = ["download", "PACS", "--data_dir", str(tmp_path)]
    assert main(words) == 1 and not list(tmp_path.iterdir())
    error = capsys.readouterr().err
    assert all(text in error for text in ("404", "HTML", "incomplete", "checksum", "--archive"))
    download.SOURCES["PACS"].append(download.Source(f"{server}/ok"))
    assert main(words) == 0 and len(files(tmp_path)) == 28


def test_the_hubs_files_go_through_its_client(server, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    url = f"{server}/datasets/someone/pacs/resolve/{'a' * 40}/data/pacs.zip"
    download.SOURCES["PACS"] = [download.Source(url)]
    assert main(["download", "PACS", "--data_dir", str(tmp_path / "data")]) == 0
    assert len(files(tmp_path / "data")) == 28 and list(tmp_path.glob("hub/*someone*"))


def test_a_matching_checksum_passes(tmp_path):
    (tmp_path / "file").write_bytes(content := zipped(FILES))
    source = download.Source((tmp_path / "file").as_uri(), hashlib.sha256(content).hexdigest())
    download.SOURCES["PACS"] = [source]
    assert main(["download", "PACS", "--data_dir", str(tmp_path / "data")]) == 0


def test_drive_files_go_through_gdown(tmp_path, monkeypatch):
    def fetch(id, output):
        (tmp_path / output).write_bytes(zipped(FILES) if id == "abc" else b"")

    monkeypatch.setitem(sys.modules, "gdown", types.SimpleNamespace(download=fetch))
    download.SOURCES["PACS"] = [download.Source(drive_id="abc")]
    assert main(["download", "PACS", "--data_dir", str(tmp_path)]) == 0
