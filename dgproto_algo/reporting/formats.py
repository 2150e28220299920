"""Tables as text, Markdown, LaTeX and HTML. In each, users' text stays text."""

import re
import unicodedata
from collections.abc import Sequence

from dgproto_algo.reporting.tables import Table
from dgproto_algo.text import aligned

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
    import jinja2

    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    return pages.get_template("report.html").render(tables=tables, preface=preface, figures=figures)
