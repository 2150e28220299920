"""Fill ``review.html``: one file, with its images inside it."""

import base64
import hashlib
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch
from PIL import Image

from dgproto_algo.store import migrate
from dgproto_algo.store.folder import Record
from dgproto_algo.text import csv_cell, printable
from dgproto_algo.workflows.findings import Findings

MOST = {"label": 10_000, "outlier": 1000, "duplicate": 2000, "doubtful": 200}  # rows of each kind
NEIGHBOURS = 4
_DOUBTFUL = 0.05  # the least score of a label that is shown although it is not flagged
_SUSPECT_SIDE, _NEIGHBOUR_SIDE = 160, 96


def review_page(findings: Findings, summary: Record, folder: Path) -> str:
    data, table = findings.data, findings.table
    kinds, left_out = _suspects(findings)
    neighbours = _shown_neighbours(findings, list(kinds))
    shown = sorted({*kinds, *(place for places in neighbours.values() for place in places)})
    classes = {name: number for number, name in enumerate(data.classes)}
    domains = {name: number for number, name in enumerate(data.domains)}
    rows = table.loc[shown].to_dict("index")
    images = {
        place: _named(row["path"])
        | {"label": classes[row["label"]], "domain": domains[row["domain"]]}
        | {"src": _jpeg(findings, place, _SUSPECT_SIDE if place in kinds else _NEIGHBOUR_SIDE)}
        for place, row in rows.items()
    }
    items = [
        {
            "image": place,
            "kinds": own,
            "suggested": classes[rows[place]["suggested"]],
            "score": round(rows[place]["score"], 4),
            "neighbours": neighbours[place],
            "original": int(findings.original[place]),
            "exact": bool(findings.exact[place] != place),
            "across": [name for name, marks in findings.crossings.items() if marks[place]],
        }
        for place, own in kinds.items()
    ]
    digest = hashlib.sha256(ascii((data.fingerprint, data.paths)).encode()).hexdigest()
    content = {
        # Another set of fixes, or other data, starts with its own decisions.
        "key": migrate.review_key(folder, table.path, table.label)
        or f"dgproto-review-1-{digest[:16]}",
        "classes": [_named(name) for name in data.classes],
        "domains": list(map(printable, data.domains)),
        "images": images,
        "items": items,
        "earlier": [
            _named(data.name_of(image)) | {"label": label}
            for image, (_, label) in data.fixes.items()
        ],
    }
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    page = pages.get_template("review.html")
    return printable(page.render(content=content, summary=summary, left_out=left_out))


def _named(name: str) -> Record:
    """Return a name as it is shown, and as ``fixes.csv`` must spell it."""
    return {"name": printable(name), "csv": csv_cell(printable(name))}


def _suspects(findings: Findings) -> tuple[dict[int, list[str]], int]:
    """Return the kinds of each image to review, in the page's order, and how many do not fit."""
    table = findings.table
    copies = table[table.duplicate_of != ""].index.to_numpy()
    crossed = sum(marks[copies].astype(int) for marks in findings.crossings.values())
    ranked = {
        "label": table[table.flagged].index,
        "outlier": table[table.outlier > 0.5].sort_values("outlier", ascending=False).index,
        "duplicate": copies[np.lexsort((findings.original.numpy()[copies], -crossed))],
        "doubtful": table[~table.flagged & (table.score > _DOUBTFUL)].index[: MOST["doubtful"]],
    }
    kinds: dict[int, list[str]] = {}
    for kind, places in ranked.items():
        for place in places[: MOST[kind]].tolist():
            kinds.setdefault(place, []).append(kind)
    return kinds, sum(max(len(places) - MOST[kind], 0) for kind, places in ranked.items())


def _shown_neighbours(findings: Findings, places: list[int]) -> dict[int, list[int]]:
    """Show a duplicate's original, and then the nearest images that could score it."""
    index, real = findings.posterior.neighbours.outside(findings.posterior.groups, NEIGHBOURS)
    shown = {}
    for place in places:
        found = torch.cat([findings.original[place, None], index[place][real[place]]]).tolist()
        shown[place] = [other for other in dict.fromkeys(found) if other != place][:NEIGHBOURS]
    return shown


def _jpeg(findings: Findings, place: int, side: int) -> str:
    data, image = findings.data, findings.images[place : place + 1]
    size: Any = (side, side) if data.original_sizes is None else data.original_sizes[image[0]]
    width, height = (max(round(side * int(length) / int(max(size))), 1) for length in size)
    Image.fromarray(data.pixels[image][0]).resize((width, height)).save(
        file := io.BytesIO(), "jpeg", quality=70, optimize=True
    )
    return base64.b64encode(file.getvalue()).decode()
