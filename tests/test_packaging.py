"""Each way of installing gives the bare command, in a folder outside the checkout."""

import shutil
import subprocess
import sysconfig
import venv

import pytest

from tests.support import ROOT, python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source") / "dgproto"
    ignore = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "runs", "build", "dist")
    shutil.copytree(ROOT, copy, ignore=ignore)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        subprocess.run(["git", *words], cwd=copy, check=True, capture_output=True)
    return copy


@pytest.mark.parametrize("how", ["wheel", "git", "editable"])
def test_the_bare_command_trains(how, source, tmp_path):
    venv.create(tmp_path / "env")
    executable = tmp_path / "env" / "bin" / "python"
    site = next(tmp_path.glob("env/lib/*/site-packages"))
    # Lends the dependencies. This environment's own start-up files are not run from there.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    if how == "wheel":  # by way of the source distribution
        python("-m", "build", "--no-isolation", "--outdir", tmp_path, source, cwd=tmp_path)
    target = {
        "wheel": list(tmp_path.glob("*.whl")),
        "git": [f"git+{source.as_uri()}"],
        "editable": ["-e", source],
    }[how]

    def run(*words, check=True):
        return python(*words, cwd=tmp_path, executable=executable, check=check)

    run("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", *target)
    result = run("-m", "domainbed.scripts.train", "--algorithm", "ProtoCollab", "--steps", 2)
    assert "OOD" in result.stdout and (tmp_path / "train_output" / "done").exists()
    location = run("-c", "import domainbed; print(domainbed.__file__)").stdout
    assert location.startswith(str(source if how == "editable" else site))
    run("-m", "pip", "uninstall", "--yes", "dgproto")
    assert not list(site.glob("dgproto_hook.*"))
