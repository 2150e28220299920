"""Image files as people have them."""

import json

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps, features

from dgproto_algo import UserError, load_model
from dgproto_algo.backbones import build_backbone
from dgproto_algo.cli.main import main
from dgproto_algo.data.decode import Decoding, decode_files
from dgproto_algo.data.load import load_dataset
from dgproto_algo.spec.resolve import resolve
from tests.support import python, train, train_flags

RAMP = np.tile(np.arange(0, 256, 16, dtype=np.uint8), (16, 1))


def seen(image, path, as_seen=True, **options):
    image.save(path, **options)
    (decoded,) = decode_files([path], Decoding(16, as_seen))
    return decoded.pixels.astype(int)


@pytest.mark.parametrize(
    ("array", "suffix"),
    [
        (RAMP.astype(np.uint16) * 257, ".png"),
        (RAMP.astype(np.uint16) * 257, ".tif"),
        (RAMP.astype(np.uint16) * 257, ".pgm"),
        (RAMP.astype(np.int32) * 257, ".tif"),
        (RAMP.astype(np.float32) / 255, ".tif"),
    ],
)
def test_deep_pixels_are_scaled_and_not_clipped(tmp_path, array, suffix):
    assert np.array_equal(seen(Image.fromarray(array), tmp_path / f"a{suffix}")[..., 0], RAMP)


def test_a_dark_or_overshooting_image_keeps_its_scale(tmp_path):
    assert seen(Image.fromarray(RAMP.astype(np.uint16)), tmp_path / "a.pgm").max() == 1
    assert seen(Image.fromarray(RAMP.astype(np.float32) / 230), tmp_path / "a.tif").max() == 255


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_transparency_lies_on_white_but_not_for_benchmarks(tmp_path, mode):
    image = Image.new(mode, (16, 16))
    image.putalpha(Image.fromarray(RAMP))
    assert np.array_equal(seen(image, tmp_path / "a.png")[..., 0], 255 - RAMP)
    assert not seen(image, tmp_path / "a.png", as_seen=False).any()


@pytest.mark.parametrize("suffix", [".gif", ".png"])
def test_a_palettes_transparent_colour_and_the_first_frame(tmp_path, suffix):
    image = Image.fromarray(RAMP).convert("P")
    frames = {"save_all": True, "append_images": [ImageOps.mirror(image)]}
    pixels = seen(image, tmp_path / f"a{suffix}", transparency=0, optimize=False, **frames)
    assert np.array_equal(pixels[..., 0], np.where(RAMP == 0, 255, RAMP))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("tag", [3, 5, 6, 8])
def test_orientation_tags_are_applied(tmp_path, suffix, tag):
    undo = {3: "ROTATE_180", 5: "TRANSPOSE", 6: "ROTATE_90", 8: "ROTATE_270"}[tag]
    upright = Image.fromarray(RAMP).resize((96, 64), Image.Resampling.BILINEAR)
    (exif := Image.Exif())[0x0112] = tag
    pixels = seen(upright.transpose(Image.Transpose[undo]), tmp_path / f"a{suffix}", exif=exif)
    assert np.abs(pixels[..., 0] - RAMP).max() < 8
    assert next(decode_files([tmp_path / f"a{suffix}"], Decoding(16, True))).size == (96, 64)


@pytest.mark.parametrize(("mode", "suffix"), [("CMYK", ".jpeg"), ("L", ".jfif"), ("RGB", ".avif")])
def test_lossy_formats(tmp_path, mode, suffix):
    if suffix == ".avif" and not features.check("avif"):
        pytest.skip("this Pillow has no AVIF")
    pixels = seen(Image.fromarray(RAMP).convert(mode), tmp_path / f"a{suffix}", quality=95)
    assert np.abs(pixels - RAMP[..., None]).max() < 8


COLOUR = np.dstack([RAMP, RAMP.T, 255 - RAMP])
DEEP = COLOUR.astype(np.uint16) * 257


@pytest.mark.parametrize(
    ("array", "options", "expected"),
    [
        (DEEP.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, COLOUR),
        (COLOUR.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, COLOUR),
        (DEEP, {"photometric": "rgb", "byteorder": ">"}, COLOUR),
        (COLOUR / 255, {"photometric": "rgb"}, COLOUR),
        (65535 - DEEP[..., 0], {"photometric": "miniswhite"}, RAMP[..., None]),
        ((RAMP / 255).astype("f4"), {"byteorder": ">", "compression": "zlib"}, RAMP[..., None]),
        (np.rot90(DEEP), {"photometric": "rgb", "extratags": [(0x0112, 3, 1, 6)]}, COLOUR),
        (np.dstack([DEEP, 0 * DEEP[..., 0]]), {"photometric": "rgb"}, 255),
    ],
)
def test_tiff_layouts(tmp_path, array, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", array, **options)
    (decoded,) = decode_files([tmp_path / "a.tif"], Decoding(16, True))
    assert not decoded.fault and (decoded.pixels == expected).all()


def test_a_deep_tiff_in_a_codec_that_only_pillow_has(tmp_path):
    pixels = seen(Image.fromarray(DEEP[..., 0]), tmp_path / "a.tif", compression="tiff_lzw")
    assert np.array_equal(pixels[..., 0], RAMP)


def test_bands_that_are_no_colours_are_refused(tmp_path):
    bands = np.zeros((16, 16, 5), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", bands, photometric="minisblack", planarconfig="contig")
    assert "5 bands" in next(decode_files([tmp_path / "a.tif"], Decoding(16, True))).fault


def test_faulty_or_large_metadata_loses_no_pixels(tmp_path):
    for options in ({"exif": b"Exif\0\0" + bytes(32)}, {"icc_profile": bytes(2**21)}):
        assert np.array_equal(seen(Image.fromarray(COLOUR), tmp_path / "a.png", **options), COLOUR)


def deep_tree(root, low, high, dtype):
    """A bright class and a dim one, which stretching each image would make alike."""
    for name, share in {"bright": 1, "dim": 0.5}.items():
        (root / name).mkdir(parents=True)
        for index in range(10):
            values = low + np.roll(RAMP, index) * share / 255 * (high - low)
            tifffile.imwrite(root / name / f"{index}.tif", values.astype(dtype))
    return root


@pytest.mark.parametrize(
    ("low", "high", "dtype"), [(0, 4095, "u2"), (-1000, 1000, "i2"), (-1, 1, "f4")]
)
def test_one_stated_range_serves_training_and_prediction(tmp_path, low, high, dtype, capsys):
    root = deep_tree(tmp_path / "data", low, high, dtype)
    if dtype == "i2":  # whose dim images fit another guess than the bright ones
        with pytest.raises(UserError, match="pixel_range"):
            load_dataset("Folders", str(root), image_size=16)
    else:
        load_dataset("Folders", str(root), image_size=16)
        assert f'"pixel_range": [{low}, ' in capsys.readouterr().err
    summary = train(
        tmp_path / "run", {"pixel_range": [low, high]}, dataset="Folders", data_dir=root
    )
    assert not summary["caveats"]
    for name, share in {"bright": 1, "dim": 0.5}.items():
        pixels = load_model(tmp_path / "run").pixels(root / name / "0.tif")
        assert np.abs(pixels[..., 0] - RAMP * share).max() <= 1


def test_a_guessed_range_is_the_datasets_in_prediction_too(tmp_path):
    train(tmp_path / "run", dataset="Folders", data_dir=deep_tree(tmp_path / "data", 0, 255, "f4"))
    tifffile.imwrite(tmp_path / "dark.tif", np.ones((16, 16), "f4"))
    pixels = load_model(tmp_path / "run", "last").pixels(tmp_path / "dark.tif")
    assert pixels.max() == 1


@pytest.mark.slow
def test_the_reference_files(shared, tmp_path, capsys):
    python(shared / "odd_files.py", tmp_path, cwd=tmp_path)
    cases = json.loads((tmp_path / "expected.json").read_text())
    clean = load_dataset("Folders", str(tmp_path / "clean"), image_size=16)
    for name, case in cases.items():
        root = tmp_path / name
        capsys.readouterr()
        if case["kind"] == "image":
            odd, twin = decode_files([root / case["file"], root / case["twin"]], Decoding(48, True))
            assert not odd.fault, name
            if np.abs(odd.pixels.astype(int) - twin.pixels).mean() > case["tolerance"]:
                (root / case["file"]).rename(tmp_path / "clean/field/cat" / case["file"])
                load_dataset("Folders", str(tmp_path / "clean"), image_size=16)
                assert case["or_named"] and case["file"] in capsys.readouterr().err, name
                (tmp_path / "clean/field/cat" / case["file"]).unlink()
        elif case["kind"] == "weights":
            hparams = {"backbone": case["backbone"], "weights": str(root / case["file"])}
            loaded = build_backbone(3, resolve("ERM", "PACS", hparams)).network.state_dict()
            plain = torch.load(root / case["plain"])
            assert all(t.equal(plain[k]) for k, t in loaded.items() if t.is_floating_point()), name
        elif case["result"] == "same":
            data = load_dataset("Folders", str(root), image_size=16)
            assert data.fingerprint == clean.fingerprint, name
        elif case["kind"] == "folders":
            code = main(
                ["train", *train_flags(tmp_path / f"{name}.run", dataset="Folders", data_dir=root)]
            )
            error = capsys.readouterr().err
            assert code == (2 if case["result"] == "refused" else 0), name
            assert all(text in error for text in case["names"]), name
    assert len(cases) == 29
