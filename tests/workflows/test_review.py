"""``review.html`` in a real browser, from disk."""

import shutil

import pytest

import dgproto_algo as dg
from tests.support import read_csv, train, write_folders
from tests.workflows.test_audit import SMALL

pytestmark = pytest.mark.slow

ODD_CLASS, ODD_FILE = '=1+1,"<b>x', "<img src=x onerror=alert(1)><!--<script> é, 猫.png"
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    root = tmp_path_factory.mktemp("review")
    data = write_folders(root / "data", per_class=15)
    for domain in data.iterdir():
        (domain / "fox").rename(domain / ODD_CLASS)
        (domain / "cat/00.png").rename(domain / "dog" / ODD_FILE)
        (domain / ODD_CLASS / "00.png").rename(domain / "cat/fox.png")
    dg.audit(data_dir=data, output_dir=root / "out", hparams=SMALL)
    return data, root / "out"


@pytest.fixture
def page(browser, audited):
    page, faults = browser.new_context(offline=True).new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on(
        "request", lambda request: request.url[:5] in "file:data:" or faults.append(request.url)
    )
    page.goto((audited[1] / "review.html").as_uri())
    yield page
    assert not faults


def current(page):
    return page.locator(".current .path").first.text_content()


def exported(page, file):
    with page.expect_download() as download:
        page.click("#export")
    download.value.save_as(file)
    return {row["path"]: row["label"] for row in read_csv(file)}


def test_decisions_survive_a_reload_and_come_back_as_fixes(page, audited, tmp_path, capsys):
    page.select_option("#kind", "label")
    page.select_option("#class", label="dog")
    paths = []
    for key in "akd":
        paths.append(current(page))
        page.keyboard.press(key)
    page.select_option("#class", label="cat")
    for keys in (["a"], ["d", "u", "c", *"DO", "Enter"]):
        paths.append(current(page))
        for key in keys:
            page.keyboard.press(key)
    page.reload()
    assert "5 decided" in page.text_content("#progress")
    labels = ["cat", "dog", "", f"'{ODD_CLASS}", "dog"]
    assert exported(page, tmp_path / "fixes.csv") == dict(zip(paths, labels, strict=True))
    page.keyboard.press("u")
    assert current(page) == paths[-1] and len(exported(page, tmp_path / "fewer.csv")) == 4

    options = {"data_dir": audited[0], "fixes": tmp_path / "fixes.csv"}
    train(tmp_path / "run", dataset="Folders", steps=1, **options)
    assert "Fixes: 3 relabelled, 1 dropped" in capsys.readouterr().out
    dg.audit(output_dir=tmp_path / "again", hparams=SMALL, **options)
    page.goto((tmp_path / "again/review.html").as_uri())
    assert exported(page, tmp_path / "all.csv") == dict(zip(paths, labels, strict=True))


def test_suspects_come_first_with_their_neighbours_and_names_stay_text(page):
    rows = page.locator("article")
    assert all("wrong label" in text for text in rows.all_text_contents()[:6])
    assert ODD_FILE in page.inner_text("main") and page.locator("b, img[src=x]").count() == 0
    assert rows.first.locator("figcaption.differs").count() == 4
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    page.select_option("#kind", "label")
    page.select_option("#domain", label="photo")
    assert rows.count() == 2 and current(page).startswith("photo/")


def test_only_a_page_of_thousands_of_suspects_is_drawn(page):
    page.evaluate("items.push(...Array(5000).fill(items[0])); filter()")
    page.keyboard.press("PageDown")
    assert page.locator("article").count() == 25
    assert page.text_content("#progress").startswith("26 of 5")
