"""Read the text files that users write."""

import json
from pathlib import Path


def read_text(path: Path) -> str:
    """Read a file in any Unicode encoding, with any line endings."""
    with path.open("rb") as file:
        return path.read_text(json.detect_encoding(file.read(4)))
