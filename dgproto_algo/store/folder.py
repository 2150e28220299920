"""The files of a run's folder: their names, its lock, and how they are written and read."""

import contextlib
import gzip
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dgproto_algo.errors import DgprotoError, UserError
from dgproto_algo.text import read_text, write_csv

FORMAT = 1
NOISE_COLUMNS = ("domain", "index", "path", "label", "noisy_label")
CURVE_BOOKKEEPING = ("step", "epoch", "step_time", "seconds", "mem_gb")  # no loss or accuracy
_GAP = re.compile(r"[\s\ufeff]*")  # between records

Record = dict[str, Any]


class WriteError(DgprotoError):
    """A file could not be written. Its earlier version, if there was one, is untouched."""


class DamagedError(UserError):
    """A file does not hold what was written to it, as after a copy that was cut short."""


def check_format(document: Record, path: Path) -> Record:
    """Return the document, or raise ``UserError`` if its ``format`` is not the supported one."""
    version = document.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise UserError(f"{path} has format {version}, from a newer dgproto; upgrade to read it")
    if version != FORMAT:
        raise UserError(f"{path} is not one of dgproto's run files: its format is {version!r}")
    return document


class RunFolder:
    """The paths of the files in a run's folder, and the means to write them atomically."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        # DomainBed's files
        self.records = self.path / "results.jsonl"
        self.model = self.path / "model.pkl"
        self.out = self.path / "out.txt"
        self.err = self.path / "err.txt"
        self.done = self.path / "done"
        # ours
        self.settings = self.path / "run.json"
        self.summary = self.path / "summary.json"
        self.curve = self.path / "curve.jsonl"
        self.noise = self.path / "noise.csv"
        self.fixes = self.path / "applied_fixes.csv"
        self.left_out = self.path / "left_out.csv"
        self.logits = self.path / "logits.safetensors"
        self.label_flags = self.path / "verdict.safetensors"
        self.seen = self.path / "seen.safetensors"
        self.known = self.path / "known.safetensors"
        self.as_new = self.path / "as_new.json"
        self.suspects = self.path / "suspects.csv"
        self.contact_sheet = self.path / "suspects.png"
        self.resume = self.path / "resume.safetensors"
        self.previous_resume = self.path / "resume.previous.safetensors"
        self.tensorboard = self.path / "tensorboard"
        # a sweep's
        self.failure = self.path / "failure.txt"
        self.slurm_job = self.path / "slurm_job.txt"
        self._lock = self.path / ".lock"
        self._scratch = self.path / ".partial"

    def weights(self, selection: str) -> Path:
        """Return the path of a selection's weights file. That of ``iid`` is named ``selected``."""
        return self.path / f"{'selected' if selection == 'iid' else selection}.safetensors"

    def model_at(self, step: int) -> Path:
        """Return the path of the model file of one checkpoint, ``model_step<step>.pkl``."""
        return self.path / f"model_step{step}.pkl"

    def saves(self) -> list[Path]:
        """Return the paths of the existing saves for resuming, the latest first."""
        return [path for path in (self.resume, self.previous_resume) if path.exists()]

    def delete_saves(self) -> None:
        """Delete the files from which the run would resume."""
        for path in self.saves():
            path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder, and hold its lock within the block. Refuse if another process has it.

        Half-written files are removed. The system frees the lock however the process ends.
        """
        from filelock import FileLock, Timeout

        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self._lock)
            lock.acquire(timeout=1)  # is_locked() holds it for an instant
        except Timeout:
            raise UserError(
                f"another process is writing {self.path}; wait for it, or choose another "
                "--output_dir"
            ) from None
        except OSError as error:
            raise UserError(f"cannot write to {self.path}: {error.strerror}") from error
        try:
            shutil.rmtree(self._scratch, ignore_errors=True)  # what a killed writer left
            yield
        finally:
            lock.release()

    def is_locked(self) -> bool:
        """Say whether a writer holds the folder's lock now."""
        from filelock import FileLock, Timeout

        if not self._lock.exists():
            return False
        try:
            with FileLock(self._lock, timeout=0):
                return False
        except OSError as error:
            return isinstance(error, Timeout)

    @contextlib.contextmanager
    def replacing(self, target: Path) -> Iterator[Path]:
        """Yield a temporary path to write, which then replaces ``target`` atomically.

        An ``OSError`` becomes a ``WriteError``, and leaves ``target`` as it was.
        """
        partial = self._scratch / target.name
        try:
            self._scratch.mkdir(exist_ok=True)
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(target)
        except OSError as error:
            raise WriteError(f"cannot write {target}: {error.strerror or error}") from error
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def write_text(self, target: Path, text: str) -> None:
        """Replace ``target`` atomically by this text, in UTF-8."""
        with self.replacing(target) as partial:
            partial.write_text(text, "utf-8")

    def write_json(self, target: Path, document: Record) -> None:
        """Replace ``target`` atomically by the document as JSON, with the format version added."""
        self.write_text(target, json.dumps({"format": FORMAT, **document}, indent=1) + "\n")

    def write_lines(self, target: Path, records: Iterable[Record]) -> None:
        """Replace ``target`` atomically by one line of JSON for each record."""
        self.write_text(target, "".join(map(_json_line, records)))

    def append_line(self, target: Path, record: Record) -> None:
        """Append the record to ``target`` as one line of JSON, or raise ``WriteError``."""
        try:
            with target.open("a") as file:
                file.write(_json_line(record))
        except OSError as error:
            raise WriteError(f"cannot write {target}: {error.strerror}") from error

    def write_noise(self, rows: Iterable[Sequence[object]]) -> None:
        """Write ``noise.csv``: each changed image's domain, index, path, label and noisy label."""
        self.write_csv(self.noise, NOISE_COLUMNS, rows)

    def write_csv(
        self, target: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]
    ) -> None:
        """Replace ``target`` atomically by a CSV file with this header and these rows."""
        with (
            self.replacing(target) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            write_csv(file, columns, rows)


def _json_line(record: Record) -> str:
    """Return the record as JSON with sorted keys, and a newline."""
    return json.dumps(record, sort_keys=True) + "\n"


def read_json(path: Path) -> Record:
    """Return a run's JSON file; raise ``UserError`` if it is unreadable or of another format."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise DamagedError(f"{path} is damaged: {error}") from error
    return check_format(document if isinstance(document, dict) else {}, path)


def is_gzip(path: Path) -> bool:
    """Say whether the file's name ends in ``.gz``, in any case."""
    return path.suffix.lower() == ".gz"


def read_lines(path: Path) -> tuple[list[Record], bool]:
    """Return the records of a JSON-lines file, and whether a cut-off last line was left out.

    The file may be gzipped. Damage anywhere else raises ``UserError``.
    """
    try:
        text = gzip.decompress(path.read_bytes()).decode() if is_gzip(path) else read_text(path)
    except (OSError, UnicodeError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot read {path}: {cause}") from error
    decode = json.JSONDecoder().raw_decode
    records: list[Record] = []
    position = _GAP.match(text).end()  # type: ignore[union-attr]
    while position < len(text):
        try:
            record, position = decode(text, position)
        except (ValueError, RecursionError):
            if "\n" not in text[position:].rstrip():
                return records, True
            record = None
        batch = record if isinstance(record, list) else [record]  # as after `jq --slurp`
        if not all(isinstance(member, dict) for member in batch):
            line = text.count("\n", 0, position) + 1
            raise UserError(f"{path} is damaged at line {line}")
        records += batch
        position = _GAP.match(text, position).end()  # type: ignore[union-attr]
    return records, False
