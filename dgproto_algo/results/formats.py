"""Tables as text, Markdown, LaTeX and HTML. In each, users' text stays text."""

import html
import re
import unicodedata
from collections.abc import Sequence

from dgproto_algo.results.tables import Table
from dgproto_algo.results.text import aligned

_LATEX_SIGNS = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    # In braces, so that none is taken for an option of the line break before it, or a ligature.
    **{sign: f"{{{sign}}}" for sign in "[]*-`'"},
}

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 75rem; margin: 2rem auto;
       padding: 0 1rem; }
h2 { font-size: 1.05rem; margin: 2.2rem 0 .5rem; }
.wide { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; border-block: 2px solid; }
th, td { padding: .25rem .7rem; text-align: right; white-space: nowrap; }
th { border-bottom: 1px solid; }
.label { text-align: left; white-space: normal; }
tbody tr:nth-child(even) { background: #f3f5f8; }
p { color: #555; font-size: .9rem; margin: .3rem 0; }
img { max-width: 100%; display: block; margin: 1rem 0; }
"""


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def as_text(tables: Sequence[Table], preface: Sequence[str]) -> str:
    def plain(text: str) -> str:
        return _one_line(text).replace("±", "+/-")

    blocks = ["\n".join(map(plain, preface))]
    for table in tables:
        grid = [list(map(plain, line)) for line in [table.header, *table.body]]
        lines = [f"-------- {plain(table.title)}", aligned(grid, table.left)]
        blocks.append("\n".join([*lines, *map(plain, table.notes)]))
    return "\n\n".join(blocks) + "\n"


def as_markdown(tables: Sequence[Table], preface: Sequence[str]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|~&$#])|^(-) ", r"\\\g<0>", _one_line(text))

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(escaped, cells))} |"

    blocks = list(map(escaped, preface))
    for table in tables:
        rule = "|---" * table.left + "|--:" * (len(table.header) - table.left) + "|"
        grid = "\n".join([line(table.header), rule, *map(line, table.body)])
        blocks += [f"### {escaped(table.title)}", grid, *map(escaped, table.notes)]
    return "\n\n".join(blocks) + "\n"


def _latex(text: str) -> str:
    """Escape text. What pdfLaTeX's standard fonts cannot set appears as its code point."""

    def character(c: str) -> str:
        if c in _LATEX_SIGNS or c.isascii():
            return _LATEX_SIGNS.get(c, c)
        latin = c.isalpha() and ord(c) < 0x17F and c not in "ĦħĸĿŀŉŦŧ"
        return c if latin else f"(U+{ord(c):04X})"

    return "".join(map(character, unicodedata.normalize("NFC", _one_line(text))))


def as_latex(tables: Sequence[Table], preface: Sequence[str]) -> str:
    """Return a whole document. Each ``tabular`` can be copied out, and needs only booktabs."""

    def line(cells: Sequence[str]) -> str:
        return re.sub(r"(?<!\w)\{-\}(?=\d)", "$-$", " & ".join(map(_latex, cells))) + r" \\"

    lines = [
        r"\documentclass{article}",
        r"\usepackage[T1]{fontenc}",
        r"\usepackage[margin=2cm]{geometry}",
        r"\usepackage{booktabs,graphicx}",
        r"\setlength{\parindent}{0pt}",
        r"\begin{document}",
        *(_latex(text) + r"\par" for text in preface),
    ]
    for table in tables:
        lines += [
            "",
            rf"\subsubsection*{{{_latex(table.title)}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * table.left}{'r' * (len(table.header) - table.left)}}}",
            r"\toprule",
            line(table.header),
            r"\midrule",
            *map(line, table.body),
            r"\bottomrule",
            r"\end{tabular}}\par\smallskip",
            *(rf"{{\footnotesize {_latex(note)}\par}}" for note in table.notes),
        ]
    return "\n".join([*lines, r"\end{document}", ""])


def as_html(
    tables: Sequence[Table], preface: Sequence[str], figures: Sequence[tuple[str, str]]
) -> str:
    """Return one page that needs no other file. ``figures`` are descriptions with data URLs."""

    def line(tag: str, cells: Sequence[str], left: int) -> str:
        opening = [f'<{tag} class="label">'] * left + [f"<{tag}>"] * (len(cells) - left)
        pairs = zip(opening, map(html.escape, cells), strict=True)
        return f"<tr>{''.join(f'{start}{text}</{tag}>' for start, text in pairs)}</tr>"

    def paragraphs(texts: Sequence[str]) -> list[str]:
        return [f"<p>{html.escape(text)}</p>" for text in texts]

    lines = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>Results</title>\n<style>{_STYLE}</style>\n<h1>Results</h1>",
        *paragraphs(preface),
        *(f'<img alt="{html.escape(text)}" src="{url}">' for text, url in figures),
    ]
    for table in tables:
        lines += [
            f'<h2>{html.escape(table.title)}</h2>\n<div class="wide"><table>',
            f"<thead>{line('th', table.header, table.left)}</thead>\n<tbody>",
            *(line("td", cells, table.left) for cells in table.body),
            "</tbody></table></div>",
            *paragraphs(table.notes),
        ]
    return "\n".join([*lines, "</html>", ""])
