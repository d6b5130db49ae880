"""What a report opens with: each highlighted point against each rival, in a table and in a sentence."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from studies.page import Table
from studies.report.outcome import ACCURACY, PointResults, Tests
from studies.report.prose.wording import listed
from studies.report.results import SweepResults
from studies.report.tables import in_bytes, verdict_of
from studies.statistics import Interval
from studies.verdicts import HIGHER, LOWER, Difference

# Costs that are closer than this count as equal.
NOTABLE = 0.1
# With more, the results table says it better.
MOST_POINTS = 3


@dataclass(frozen=True)
class Measure:
    """A column of the answer. A quality has `tests`, and a cost is compared by its ratio.

    Attributes:
        words: For less of it and for more, as in "a smaller cache".
        ranges: Of a cost that is timed. Two that overlap count as equal.
        caveat: A sentence that must stand beside it, without its full stop.
    """

    title: str
    words: tuple[str, str]
    values: Mapping[PointResults, float | None]
    higher_is_better: bool = False
    shown: Callable[[float], str] = "{:.3f}".format
    tests: Tests | None = None
    ranges: Mapping[PointResults, Interval] = field(default_factory=dict)
    caveat: str = ""

    def cell(self, one: PointResults, rival: PointResults) -> str:
        if self.tests is None:
            return "" if (ratio := self.ratio(one, rival)) is None else f"{_times(ratio)}x"
        if (gap := self.tests.get((one, rival))) is None:
            return ""
        return verdict_of(gap) + (f" ({gap.mean:+.3f})" if gap.bound is None else "")

    def ratio(self, one: PointResults, rival: PointResults) -> float | None:
        ours, theirs = self.values.get(one), self.values.get(rival)
        return ours / theirs if ours and theirs else None

    def clause(self, more: bool, one: PointResults, rivals: Sequence[PointResults]) -> str:
        """With its size, since a verdict may be on a difference that is too small to matter."""
        sizes = [abs(self.tests[one, r].mean) if self.tests else self.ratio(one, r) or 1 for r in rivals]
        span = " to ".join(dict.fromkeys(_two_digits(size) for size in (min(sizes), max(sizes))))
        return f"{self.words[more]} ({f'by {span}' if self.tests else f'{span}x'})"

    def is_more(self, one: PointResults, rival: PointResults) -> bool | None:
        """None where no difference is established."""
        if self.tests is not None:
            gap = self.tests.get((one, rival))
            return gap.mean > 0 if gap and gap.verdict in (LOWER, HIGHER) else None
        ratio, ours, theirs = self.ratio(one, rival) or 1, self.ranges.get(one), self.ranges.get(rival)
        overlap = ours and theirs and max(ours[0], theirs[0]) <= min(ours[1], theirs[1])
        return None if overlap or max(ratio, 1 / ratio) < 1 + NOTABLE else ratio > 1


@dataclass(frozen=True)
class Answer:
    """`measures` begins with the quantity that the sweep compares by."""

    rivals: dict[PointResults, list[PointResults]]
    measures: list[Measure]

    @classmethod
    def of(cls, results: SweepResults, measured: Sequence[Measure]) -> "Answer | None":
        rivals = defaultdict(list)
        for (one, rival), gap in results.tests.items():
            if one in results.highlighted and not gap.comparison.tainted:
                rivals[one].append(rival)
        if not 0 < len(rivals) <= MOST_POINTS:
            return None
        quantity, points = results.quantity, results.points
        means = {one: one.mean(quantity.key) for one in points}
        words = f"lower {quantity.name}", f"higher {quantity.name}"
        cache = {one: one.cache_bytes for one in points}
        parameters = {one: one.point.sizes["params_total"] for one in points}
        measures = [
            Measure(quantity.label, words, means, quantity == ACCURACY, tests=results.tests),
            *(one for one in measured if one.tests is not None),
            Measure(
                f"cache at {results.context}", ("a smaller cache", "a larger cache"), cache, shown=in_bytes
            ),
            Measure("parameters", ("fewer parameters", "more parameters"), parameters, shown="{:,}".format),
            *(one for one in measured if one.tests is None),
        ]
        return cls(
            dict(rivals), [m for m in measures if any(m.values.get(one) is not None for one in rivals)]
        )

    @property
    def table(self) -> Table:
        rows = []
        for one, rivals in self.rivals.items():
            own = [m.shown(value) if (value := m.values.get(one)) is not None else "" for m in self.measures]
            rows.append([one.point.label, *own])
            rows += [[f"against {r.point.label}", *(m.cell(one, r) for m in self.measures)] for r in rivals]
        labels = [one.point.label for one in self.rivals]
        return Table(["", *(measure.title for measure in self.measures)], rows, "answer", labels)

    @property
    def trade_off(self) -> str:
        """A sentence for each point, without its last full stop."""
        said = [self._trade_off(one, rivals) for one, rivals in self.rivals.items()]
        return ". ".join([*said, *(measure.caveat for measure in self.measures if measure.caveat)])

    def _trade_off(self, one: PointResults, rivals: list[PointResults]) -> str:
        def named(some: Sequence[PointResults]) -> str:
            return "each rival" if len(some) == len(rivals) > 1 else listed([r.point.label for r in some])

        def side(better: bool) -> str:
            """Measures that hold against the same rivals share one clause."""
            clauses = defaultdict(list)
            for m in self.measures:
                more = better == m.higher_is_better
                if some := tuple(rival for rival in rivals if m.is_more(one, rival) is more):
                    clauses[some].append(m.clause(more, one, some))
            return ", and ".join(f"{listed(words)} than {named(some)}" for some, words in clauses.items())

        gains, costs, main = side(True), side(False), self.measures[0]
        said = [f"has {', but '.join(filter(None, [gains, costs]))}"] if gains or costs else []
        undecided = {
            r: gap
            for r in rivals
            if main.is_more(one, r) is None and (gap := (main.tests or {}).get((one, r)))
        }
        quantity = main.words[0].removeprefix("lower ")
        if bounded := {rival: gap for rival, gap in undecided.items() if gap.bound is not None}:
            widest: Difference = max(bounded.values(), key=lambda gap: gap.bound or 0)
            said.append(f"is {verdict_of(widest)} of {named(list(bounded))} in {quantity}")
        if untested := [rival for rival in undecided if rival not in bounded]:
            said.append(
                f"has no verdict in {quantity} against {named(untested)}, since one seed gives no interval"
            )
        return f"{one.point.label} {'; it '.join(said)}"


def _times(ratio: float) -> str:
    return f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.2f}" if ratio >= 0.1 else f"{ratio:.2g}"


def _two_digits(value: float) -> str:
    return f"{float(f'{value:.2g}'):,g}"
