"""What the runs so far add to a plan: further tuning runs, and seeds for the comparisons that are open."""

from dataclasses import replace
from pathlib import Path

from studies.report.outcome import Outcome
from studies.sweep.known_runs import with_seed
from studies.sweep.plan import Plan, Point
from studies.sweep.tuning import tuned


def advance(plan: Plan, folder: Path | None) -> Plan:
    parts = {name: advance(part, folder and folder / name) for name, part in plan.parts.items()}
    plan = tuned(replace(plan, parts=parts), folder)
    if folder is None or plan.looks is None:
        return plan
    outcome = Outcome.of(plan, folder)
    # A look is taken once all its runs have ended.
    if not all(state.is_final for one in outcome.points for state in one.states.values()):
        return plan
    due = plan.looks.further_seeds(outcome.tests)
    return replace(plan, points=[_with_seeds(one.point, due.get(one, [])) for one in outcome.points])


def _with_seeds(point: Point, seeds: list[int]) -> Point:
    known = next(iter(point.runs.values()))
    return replace(point, runs=point.runs | {seed: with_seed(known, seed) for seed in seeds})
