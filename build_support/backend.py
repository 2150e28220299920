"""Setuptools' build backend, plus the start-up files that install the ``domainbed`` hook.

Those files must lie at the top of ``site-packages``. Setuptools has no public way to put a file
there that also holds for an editable install, so they are added to the finished wheel.
"""

import base64
import hashlib
import zipfile
from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

# The name sorts after "__editable__.*.pth", which puts an editable install on the path.
# Python 3.15 reads the .start file (PEP 829) in place of the .pth file's import line.
START_UP_FILES = {
    "dgproto_hook.pth": b"import dgproto_algo.domainbed.hook as _hook; _hook.install()\n",
    "dgproto_hook.start": b"dgproto_algo.domainbed.hook:install\n",
}


def _add_start_up_files(wheel: Path) -> str:
    with zipfile.ZipFile(wheel) as archive:
        members = [(info, archive.read(info)) for info in archive.infolist()]
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        record = ""
        for name, content in START_UP_FILES.items():
            digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
            record += f"{name},sha256={digest.decode()},{len(content)}\n"
            info = zipfile.ZipInfo(name)
            info.external_attr = 0o100644 << 16
            archive.writestr(info, content)
        for info, content in members:
            is_record = info.filename.endswith(".dist-info/RECORD")
            archive.writestr(info, record.encode() + content if is_record else content)
    return wheel.name


def build_wheel(wheel_directory: str, *args: Any, **kwargs: Any) -> str:
    name = build_meta.build_wheel(wheel_directory, *args, **kwargs)
    return _add_start_up_files(Path(wheel_directory, name))


def build_editable(wheel_directory: str, *args: Any, **kwargs: Any) -> str:
    name = build_meta.build_editable(wheel_directory, *args, **kwargs)
    return _add_start_up_files(Path(wheel_directory, name))
