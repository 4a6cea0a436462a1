"""Lays out the chart of score against spend. Every position is a percentage of the chart's box."""

from typing import NamedTuple

from .._record.receipt import Cost
from .._record.record import JobRecord


class Dot(NamedTuple):
    """One candidate."""

    x: float
    y: float
    score: float
    spent: int
    is_best_so_far: bool


class Line(NamedTuple):
    """One segment of the best score so far."""

    x1: float
    y1: float
    x2: float
    y2: float


class Chart:
    """A step chart of a record's milestones, against what the search alone had spent."""

    def __init__(self, record: JobRecord, total: Cost) -> None:
        self.unit = "tokens" if total.tokens else "calls"

        def on_the_search(spent: Cost) -> int:
            amount: int = getattr(spent, self.unit)
            spans = ([getattr(each, self.unit) for each in span] for span in record.spans_of_tests)
            return amount - sum(min(end, amount) - start for start, end in spans if start < amount)

        spends = [on_the_search(spent) for _, spent in record.milestones]
        scores = [score for score, _ in record.milestones]
        # A test that was killed has no span, so the end is then that of the search's last batch.
        ends = [each.spent for each in record.evaluations if each.spent] if record.test else [total]
        self.spent = max(*map(on_the_search, ends), *spends)
        # From 0 to 1, unless that would leave scores out or flatten tiny ones.
        is_tiny = 0 < max(map(abs, scores)) < 0.001
        self._lowest, self._highest = min(0, *scores), max(0 if is_tiny else 1, *scores)
        self.dots: list[Dot] = []
        self._leaders: list[Dot] = []
        for spent, score in zip(spends, scores, strict=True):
            leads = not self._leaders or score > self._leaders[-1].score
            self.dots.append(Dot(self._x(spent), self._y(score), score, spent, leads))
            if leads:
                self._leaders.append(self.dots[-1])

    def steps(self) -> list[Line]:
        """Return the line of the best score so far, which runs on to the end of the spend."""
        last = self._leaders[-1]
        lines = [Line(last.x, last.y, 100, last.y)]
        for old, new in zip(self._leaders, self._leaders[1:], strict=False):
            lines += [Line(old.x, old.y, new.x, old.y), Line(new.x, old.y, new.x, new.y)]
        return lines

    def score_ticks(self) -> list[tuple[float, str]]:
        scores = [self._lowest + (self._highest - self._lowest) * part / 4 for part in range(5)]
        return [(self._y(score), _short(score)) for score in scores]

    @property
    def has_a_gain(self) -> bool:
        return len(self._leaders) > 1

    def caption(self) -> str:
        best = self._leaders[-1]
        if len(self.dots) == 1:
            return "Only the seed has a score."
        if not self.has_a_gain:
            return "Nothing has beaten the seed."
        return f"The last gain came after {best.x:.0f}% of the search's spend."

    def _x(self, spent: int) -> float:
        return round(100 * spent / max(self.spent, 1), 2)

    def _y(self, score: float) -> float:
        return round(100 * (self._highest - score) / (self._highest - self._lowest), 2)


def _short(score: float) -> str:
    """Format a score so that it fits the chart's margin on a phone."""
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if 0.9995 * size <= abs(score) < 999.5 * size:
            return f"{score / size:.3g}{suffix}"
    return f"{score:z.3g}" if 0.01 <= abs(score) < 999.5 else f"{score:z.2g}"
