"""A table as text in cells, and how its numbers are written."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from dgproto_algo.errors import unknown
from dgproto_algo.reporting.cells import SPREADS, Cell
from dgproto_algo.reporting.significance import CONFIDENCE, Comparison, Difference

ABSENT = "-"


class Score(str):
    """The text of a cell that may be its column's best, with its ``mean`` as shown."""

    mean: float


@dataclass
class Table:
    """Text in cells. The first ``left`` columns are labels, and only the others break lines.

    Attributes:
        above: if not empty, a further heading over each column.
        groups: for each line, what it shares with those that it competes with.
        marks: notes without which a sign in the table cannot be read.
    """

    title: str
    header: list[str]
    body: list[list[str]]
    notes: list[str]
    left: int = 1
    above: list[str] = field(default_factory=list)
    groups: list[Hashable] = field(default_factory=list)
    marks: list[str] = field(default_factory=list)
    label: str = ""

    def add(self, line: list[str], group: Hashable) -> None:
        self.body.append(line)
        self.groups.append(group)

    def spans(self) -> list[tuple[str, int]]:
        return [(text, len(list(same))) for text, same in itertools.groupby(self.above)]

    def flat_header(self) -> list[str]:
        pairs = itertools.zip_longest(self.above, self.header)
        return [", ".join(filter(None, pair)) for pair in pairs]

    def lines(self) -> Iterator[tuple[bool, list[tuple[str, bool]]]]:
        """Yield whether a line begins another group, and whether each cell is its group's best."""
        groups = self.groups or [None] * len(self.body)
        scores = defaultdict(list)
        for group, line in zip(groups, self.body, strict=True):
            for column, cell in enumerate(line):
                if isinstance(cell, Score):
                    scores[group, column].append(cell.mean)

        def is_best(cell: str, rivals: list[float]) -> bool:
            return isinstance(cell, Score) and len(rivals) > 1 and cell.mean == max(rivals)

        for index, (group, line) in enumerate(zip(groups, self.body, strict=True)):
            cells = [(cell, is_best(cell, scores[group, at])) for at, cell in enumerate(line)]
            yield index > 0 and group != groups[index - 1], cells


@dataclass(frozen=True)
class Style:
    """``trials`` is the number that every cell has, if the legend is to say it once for all."""

    spread: str = "domainbed"
    digits: int = 1
    trials: int | None = None

    def __post_init__(self) -> None:
        if self.spread not in SPREADS:
            raise unknown("spread", self.spread, SPREADS)

    def counting_once(self, cells: Iterable[Cell]) -> "Style":
        counts = {len(cell.trials) for cell in cells if cell.trials}
        return replace(self, trials=counts.pop() if len(counts) == 1 else None)

    @property
    def cells_explained(self) -> str:
        if self.trials == 1:
            return "Accuracy in %, of one trial."
        over = f"over {self.trials} trials" if self.trials else "(n) over n trials"
        return f"Accuracy in %: mean ± spread {over}. The spread is {SPREADS[self.spread]}."

    @property
    def legend(self) -> str:
        return (
            f"{self.cells_explained} Avg is taken within each trial that has all of its columns. "
            f"Differences are paired within trials, with a {CONFIDENCE:.0%} t interval "
            "in brackets. * marks a cell with runs missing."
        )

    def number(self, mean: float | None, spread: float | None = None) -> str:
        text = ABSENT if mean is None else f"{mean:.{self.digits}f}"
        return text if spread is None else f"{text} ± {spread:.{self.digits}f}"

    def _count(self, n: int) -> str:
        return "" if n in (0, self.trials) else f" ({n})"

    def cell(self, cell: Cell | None) -> str:
        if cell is None:
            return ABSENT
        text = self.number(cell.mean, cell.spread(self.spread)) + self._count(len(cell.trials))
        if cell.missing:
            text += "*"
        if cell.mean is None:
            return text
        score = Score(text)
        score.mean = round(cell.mean, self.digits)
        return score

    def signed(self, value: float) -> str:
        return f"{value:+z.{self.digits}f}"

    def difference(self, gap: Difference | None) -> str:
        if gap is None:
            return ABSENT
        text = self.signed(gap.mean)
        if gap.low is not None and gap.high is not None:
            text += f" [{self.signed(gap.low)}, {self.signed(gap.high)}]"
        return text + self._count(gap.n)

    def comparison(self, found: Comparison | None) -> str:
        text = self.difference(found.difference if found else None)
        if found is None or found.p_value is None:
            return text
        return f"{text}\np < 0.001" if found.p_value < 0.001 else f"{text}\np = {found.p_value:.3f}"
