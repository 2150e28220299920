"""Rewrite the tables of ``docs/pacs.md`` with the collector, from the figures in ``results/``."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "pacs.md"
MARKER = "<!-- `make docs` writes the rest of this page. -->\n"
SECTIONS = {
    "Frozen DINOv2-small": "pacs_dinov2.runs.jsonl --selection swad",
    "ResNet-18": "pacs_resnet18.runs.jsonl --selection eoa",
    "The open choices": "pacs_choices.runs.jsonl --selection eoa --metric val",
}


def page() -> str:
    text = PAGE.read_text("utf-8").partition(MARKER)[0] + MARKER
    for heading, words in SECTIONS.items():
        command = f"collect_results.py --input_dir results/{words} --format markdown"
        tables = subprocess.check_output(
            [sys.executable, "-X", "utf8", *command.split()], cwd=ROOT, encoding="utf-8"
        )
        text += f"\n## {heading}\n\n```sh\npython {command}\n```\n\n{tables}"
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
