import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from dgproto_algo import UserError
from dgproto_algo.data import cache
from dgproto_algo.data.load import load_dataset


@pytest.fixture
def builds(monkeypatch):
    calls, original = [], cache._build
    monkeypatch.setattr(cache, "_build", lambda *args: calls.append(1) or original(*args))
    return calls


def load(folders, side=16, cached=True):
    home = folders.parent / "cache" if cached else None
    return load_dataset("Folders", str(folders), image_size=side, cache=home)


def assert_current(data, folders):
    fresh = load(folders, cached=False)
    assert np.array_equal(data.pixels, fresh.pixels[np.arange(sum(fresh.sizes))])
    assert data.fingerprint == fresh.fingerprint


def test_parallel_jobs_decode_once_and_share_a_memory_map(folders, builds):
    before = sorted(folders.rglob("*"))
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(load, [folders] * 4))
    assert len(builds) == 1 and sorted(folders.rglob("*")) == before
    for data in loaded:
        assert isinstance(data.pixels, np.memmap)
        assert_current(data, folders)
    assert load(folders, side=20).pixels.shape == (90, 20, 20, 3)


def change_in_disguise(path):
    """Other pixels, with the same name, size and modification time."""
    status = path.stat()
    Image.new("RGB", (24, 20), "white").save(path)
    os.truncate(path, status.st_size)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        change_in_disguise,
        lambda path: shutil.copy(path, path.with_stem("new")),
        lambda path: path.unlink(),
        lambda path: path.rename(path.parent.parent / "fox" / "moved.png"),
    ],
)
def test_any_change_of_the_files_replaces_the_entry(folders, change):
    before = load(folders).fingerprint
    change(folders / "photo" / "dog" / "03.png")
    after = load(folders)
    assert after.fingerprint != before
    assert_current(after, folders)
    assert len(list(folders.parent.glob("cache/images/*.u8"))) == 1


def test_entries_go_when_long_unused_but_not_while_in_use(folders):
    in_use = load(folders, side=17)
    load(folders, side=18)
    for path in folders.parent.glob("cache/images/*.u8"):
        os.utime(path, (0, 0))
    load(folders, side=19)
    sizes = {path.stat().st_size for path in folders.parent.glob("cache/images/*.u8")}
    assert sizes == {in_use.pixels.size, 90 * 19 * 19 * 3}


@pytest.mark.parametrize("suffix", ["u8", "json"])
@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 100), os.unlink])
def test_a_half_written_entry_is_rebuilt(folders, builds, suffix, damage):
    load(folders)
    damage(next(folders.parent.glob(f"cache/images/*.{suffix}")))
    assert_current(load(folders), folders)
    assert len(builds) == 2


def test_the_fingerprint_does_not_depend_on_place_or_size(folders, tmp_path):
    copy = shutil.copytree(folders, tmp_path / "else where")
    assert load(copy, side=20).fingerprint == load(folders).fingerprint


def test_a_cache_inside_the_data_is_refused(folders):
    with pytest.raises(UserError, match="outside --data_dir"):
        load_dataset("Folders", str(folders), image_size=16, cache=folders / "cache")


def test_too_small_a_disk_is_reported_before_decoding(folders, monkeypatch):
    monkeypatch.setattr(cache, "free_bytes", lambda path: 1000)
    monkeypatch.setattr(cache, "_survey", None)
    with pytest.raises(UserError, match=r"needs 69\.1 kB but .* 1\.0 kB free.*--no_cache"):
        load(folders)
