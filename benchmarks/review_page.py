"""Time the review page in Chromium, on made-up images of which 10,000 are flagged."""

import argparse
import shutil
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from playwright.sync_api import Page, sync_playwright

from dgproto_algo.data.cache import cache_key
from dgproto_algo.data.dataset import DomainData, Indices
from dgproto_algo.workflows.findings import Findings
from dgproto_algo.workflows.review.page import review_page
from noise_protocols import corrupt_labels

CLASSES, NOISE, SIDE = 20, 0.34, 224
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
FRAME = "new Promise((done) => requestAnimationFrame(done))"
FIRST_ROW = "document.querySelector('.current img')?.naturalWidth && performance.now()"
SCROLL = f"""async () => {{
    const times = [];
    for (let frame = 0; frame <= 300; frame++) {{
        times.push(await {FRAME});
        scrollBy(0, 50);
    }}
    return times.slice(1).map((time, frame) => time - times[frame]);
}}"""


@dataclass(frozen=True)
class Textures:
    """Smooth noise with some grain, which takes as many bytes as photographs do in a JPEG."""

    shape: tuple[int, ...]

    def __getitem__(self, indices: Indices) -> np.ndarray:
        return np.stack([self._image(np.random.default_rng(index)) for index in indices])

    def _image(self, random: np.random.Generator) -> np.ndarray:
        coarse = Image.fromarray(random.integers(0, 200, (12, 12, 3), np.uint8))
        grain = Image.fromarray(random.integers(0, 56, (SIDE // 3, SIDE // 3), np.uint8))
        colours, grey = (np.array(each.resize((SIDE, SIDE))) for each in (coarse, grain))
        return colours + grey[..., None]


def write_page(folder: Path, count: int) -> int:
    random = np.random.default_rng(0)
    truth = random.integers(CLASSES, size=count)
    features = random.normal(size=(CLASSES, 64))[truth] + random.normal(size=(count, 64))
    data = DomainData(
        classes=[f"class {number}" for number in range(CLASSES)],
        domains=["photo"],
        sizes=[count],
        labels=corrupt_labels(truth, CLASSES, "symm_exc", NOISE, 0),
        pixels=Textures((count, SIDE, SIDE, 3)),
        fingerprint="",
        digests=[cache_key(image) for image in range(count)],
        copies=np.arange(count).repeat(2).reshape(-1, 2),
    )
    findings = Findings.of(data, np.arange(count), torch.from_numpy(features).float())
    summary = findings.summary()
    (folder / "review.html").write_text(review_page(findings, summary, folder, None), "utf-8")
    return summary["flagged"]


def press(page: Page, *keys: str) -> float:
    """Return the milliseconds until the keys' result is painted."""
    started = time.perf_counter()
    for key in keys:
        page.keyboard.press(key)
    page.evaluate(f"{FRAME}.then(() => {FRAME})")
    return 1000 * (time.perf_counter() - started)


def measure(page: Page, file: Path) -> None:
    page.goto(file.as_uri(), wait_until="commit")
    first = page.wait_for_function(FIRST_ROW).json_value()
    page.wait_for_load_state()
    whole = page.evaluate("performance.getEntriesByType('navigation')[0].loadEventStart")
    print(f"First rows after {first / 1000:.1f} s, and every image after {whole / 1000:.1f} s")
    for view in ("list", "grid"):
        frames = page.evaluate(SCROLL)
        median, slow = np.percentile(frames, [50, 95])
        print(f"A frame of scrolling the {view}: median {median:.0f} ms, 95% within {slow:.0f} ms")
        print(f"To the other view: {press(page, 'g'):.0f} ms")
    took = press(page, "t", *"0.5", "Enter")
    print(f"Accepting all above 0.5 ({page.text_content('#plan')}): {took:.0f} ms")
    press(page, "Home")
    print(f"A decision after that: {statistics.median(press(page, 'd') for _ in range(21)):.0f} ms")
    if page.is_visible("#unsaved"):
        raise SystemExit("the browser did not keep the decisions")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=30_000, help="a third get a wrong label")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        flagged, file = write_page(Path(folder), args.images), Path(folder, "review.html")
        print(f"{flagged:,} flags among {args.images:,} images: {file.stat().st_size / 1e6:.0f} MB")
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        measure(browser.new_page(viewport={"width": 1400, "height": 900}, offline=True), file)


if __name__ == "__main__":
    main()
