"""The sections of `report.html`, in the order of a paper's experiments."""

from collections.abc import Iterator, Sequence

from studies.page import Section, Table
from studies.report import tables
from studies.report.evidence import Evidence
from studies.report.figures import curves, points, rates, recall, sizes
from studies.report.outcome import ACCURACY
from studies.report.prose.setup import method, plugin_sources, setup
from studies.report.results import SweepResults
from studies.report.scaling import Scaling

RANGES = (
    "Markers are means over the seeds, and bars span the lowest to the highest seed. Markers that would "
    "cover each other are set a little to the side."
)
BANDS = "Lines are means over the seeds, and bands are Student's 95% intervals, which are not corrected."
ANSWER = (
    "Each row below an attention compares it with one rival. A verdict holds at 95% confidence, and "
    '"within" rules out any larger difference. Sizes and speeds are multiples of the rival\'s.'
)


def sections(evidence: Evidence, problems: Table, note: str, measured: Sequence[Section]) -> list[Section]:
    """Draws the figures. A titled section without a figure, a table or a listing is left out."""
    results = evidence.results
    found = []
    for section in _sections(evidence, problems, note, measured):
        shown = [table for table in section.tables if table.rows]
        if section.figures or shown or section.listings or not section.title:
            found.append(Section(section.title, section.text, section.figures, shown, section.listings))
    # The answer comes first, and then how it came about.
    answer = [Section("", tables=[evidence.answer.table]), Section("", [ANSWER])] if evidence.answer else []
    return [*answer, *found[:1], *([Section("Setup", text)] if (text := setup(results)) else []), *found[1:]]


def _sections(
    evidence: Evidence, problems: Table, note: str, measured: Sequence[Section]
) -> Iterator[Section]:
    results, scaling = evidence.results, evidence.scaling
    ticks = "In the figure, the ticks below each interval are the single seeds."
    figures = results.drawn("differences", points.draw_differences, results)
    text = [method(results), ticks if figures else "", note]
    yield Section(
        "Results",
        list(filter(None, text)),
        figures,
        [tables.results_table(results), tables.rivals_table(results)],
    )
    warning = "A run without a result is left out of the means, which may flatter its point."
    yield Section("Runs with a problem", [warning], tables=[problems])
    power = (
        "For the comparisons that ended within a bound. These figures are rough, and are for a chance of 80% "
        "to get a verdict. They size a new study: adding seeds to this one until a verdict comes makes "
        "false verdicts likelier than 5%."
    )
    yield Section("What the seeds could have shown", [power], tables=[tables.power_table(results)])
    if evidence.trials:
        tuned = (
            "Each panel shows one point's tuning runs, with the baseline's in grey and a dotted line at the "
            "chosen factor. They have their own seed and validation data, so their values are not those of "
            "the results."
        )
        figures = results.drawn("learning_rates", rates.draw_learning_rates, results, evidence.trials)
        yield Section("Learning rates", [tuned], figures, [tables.rates_table(results, evidence.trials)])
    only_best = ["Each arm's best point is drawn."] if len(results.finished) > curves.MAX_CURVES else []
    yield Section(
        "Training curves", [BANDS, *only_best], results.drawn("loss_curves", curves.draw_loss_curves, results)
    )
    if results.quantity == ACCURACY:
        yield recall_section(results, [], [])
    else:
        yield Section("Along the axes", [RANGES], results.drawn("axes", points.draw_axes, results))
    increases = "Each curve shows the loss above its own best point, corrected for differences in size."
    yield Section(
        "Shape at a fixed size", [increases], results.drawn("shape", sizes.draw_shape, results, scaling)
    )
    yield Section(
        "Loss against size",
        _about_scaling(scaling),
        results.drawn("size_law", sizes.draw_size_law, results, scaling),
    )
    yield _compute(evidence)
    yield _scores(evidence)
    figures = (
        []
        if results.quantity == ACCURACY
        else results.drawn("quality_against_cache", points.draw_quality_against_cache, results)
    )
    speeds = (
        "The bytes are those of one sequence, at the precision of the runs. FLOPs count only the pairs of "
        "tokens that the masks leave. The speeds of runs compare only if nothing else ran on the machine."
    )
    yield Section("Size and cache", [*[RANGES] * len(figures), speeds], figures, [tables.cost_table(results)])
    yield from measured
    same = (
        "All else that a result depends on is the same, but the seed. Texts are told apart by their content."
    )
    yield Section("Settings that differ", [same], tables=[tables.settings_table(results, evidence.settings)])
    yield Section("Source of the plugins", listings=plugin_sources(results))


def recall_section(results: SweepResults, text: list[str], shown: list[Table]) -> Section:
    plateau = (
        "Dashes are single seeds. A model first learns to answer with any value of the sequence, and only "
        "after a sudden jump with the right one. A run near the dotted line has not made that jump, and "
        "with more steps it might."
    )
    figures = results.drawn("recall", recall.draw_recall, results)
    return Section("Recall", [*text, plateau], figures, [tables.seeds_table(results), *shown])


def _compute(evidence: Evidence) -> Section:
    text = (
        "Each arm's loss is fitted by a power law. The compute multiplier is the training FLOPs that the "
        "baseline needs to reach the arm's loss, over the arm's own, so above 1 favours the arm. It is the "
        "mean gap in log loss over the sizes and seeds, divided by the slope of the baseline's law, with "
        "Fieller's interval. It holds within these sizes and token budgets, and is not corrected for the "
        "number of arms."
    )
    results, ladders = evidence.results, evidence.ladders
    figures = results.drawn("compute", sizes.draw_compute, results, ladders)
    return Section("Loss against compute", [text], figures, [tables.compute_table(results, ladders)])


def _scores(evidence: Evidence) -> Section:
    tests = sum(gap.p_value is not None for one in evidence.scores.tests.values() for gap in one.values())
    text = (
        f"Scores are paired by seed as the losses are, and corrected as a family of their own, of {tests} "
        "comparisons. The intervals are over the seeds, on fixed examples. Scores on different examples "
        "are not paired."
    )
    return Section("Scores", [text], tables=[tables.scores_table(evidence.results, evidence.scores)])


def _about_scaling(scaling: Scaling | None) -> list[str]:
    if scaling is None:
        return []
    source = "fitted on the lower envelope of these runs"
    if scaling.compute_law is None:
        source = "Kaplan et al.'s, since fitting one takes several token budgets"
    return [
        f"{scaling.compute_for_one_percent:.0%} more compute makes up for 1% of loss, at a compute "
        f"exponent of {scaling.compute_exponent:.3f}. That exponent is {source}."
    ]
