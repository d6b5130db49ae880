"""Runs the knockout and the other experiments for one model on one QA set."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas
from scipy.special import expit

from datamodules.qa.prompts import Prompt
from datamodules.qa.selection import related_groups
from studies.pathways.model import StagedModel
from studies.pathways.passes import CONFIDENCE
from studies.pathways.probing import detection, effects
from studies.pathways.probing.detection import GatedFold, TooFewSamples
from studies.pathways.probing.probes import assign_folds, auc
from studies.pathways.samples import LabelledAnswer, Replay, patched, with_random_tokens, without_question
from studies.pathways.settings import EXPERIMENTS
from studies.pathways.spans import is_right
from studies.statistics import mean_interval


@dataclass
class Findings:
    """The results of one model on one QA set.

    Attributes:
        summary: The set's entry in `summary.json`.
        samples: Its rows of `samples.parquet`.
        tables: `delta_p`, `probes` and `controls`, unless there were too few samples.
    """

    summary: dict[str, Any]
    samples: pandas.DataFrame
    tables: dict[str, pandas.DataFrame] = field(default_factory=dict)


def analyse(model: StagedModel, prompts: Sequence[Prompt], trained_on: Collection[int]) -> Findings:
    unseen = [prompt for prompt in prompts if prompt.example.digest not in trained_on]
    settings, samples = model.settings, model.answers(unseen)
    altered = {"trained_on": len(prompts) - len(unseen), "shortened": sum(one.shortened for one in unseen)}
    findings = Findings(_counts(samples) | altered, pandas.DataFrame(map(_row, samples)))
    usable = [sample for sample in samples if sample.replay]
    right = np.array([sample.right for sample in usable], dtype=bool)
    related = related_groups([sample.example for sample in usable], settings.seed)
    fold = assign_folds(related, right, settings.folds)
    counts = f"{right.sum()} right and {(~right).sum()} wrong answers"
    if min(right.sum(), (~right).sum()) < settings.min_class:
        findings.summary["refused"] = f"{counts}, and a probe needs {settings.min_class} of each"
    elif any(len(set(right[fold == held])) < 2 for held in range(settings.folds)):
        findings.summary["refused"] = f"{counts}, on too few subjects for each fold to have both"
    else:
        _Study(model, findings, usable, right, fold).run()
    return findings


def _counts(samples: Sequence[LabelledAnswer]) -> dict[str, Any]:
    left_out = Counter((sample.left_out, sample.right) for sample in samples if sample.left_out)
    right = [sample for sample in samples if sample.right]
    return {
        "examples": len(samples),
        "accuracy": len(right) / len(samples),
        "right": len(right),
        "right_with_gold_in_question": sum(is_right(s.example.question, s.example.answers) for s in right),
        "right_with_gold_in_key": sum(
            is_right(s.answer[slice(*s.answer_span)], s.example.answers) for s in right if s.answer_span
        ),
        "cut_off": sum(sample.cut_off for sample in samples),
        "left_out": {
            why: {"right": left_out[why, True], "wrong": left_out[why, False]} for why, _ in left_out
        },
        "best_layer": None,
        "auc": {},
    }


def _row(sample: LabelledAnswer) -> dict[str, Any]:
    example, replay = sample.example, sample.replay
    return {
        **{"id": example.id, "question": example.question, "golds": list(example.answers)},
        **{key: example.metadata.get(key) for key in ("relation", "popularity")},
        **{"answer": sample.answer, "right": sample.right, "left_out": sample.left_out},
        **{"question_spans": sample.question_spans, "answer_span": sample.answer_span},
        "exact_question": [example.question[start:end] for start, end in sample.question_spans],
        "exact_answer": sample.answer_span and sample.answer[slice(*sample.answer_span)],
        **{key: replay and getattr(replay, key) for key in ("ids", "answer_start", "probed", "exact")},
    }


class _Study:
    """Has a method for each of `EXPERIMENTS`, which returns its entry in the summary."""

    def __init__(
        self,
        model: StagedModel,
        findings: Findings,
        samples: list[LabelledAnswer],
        right: np.ndarray,
        fold: np.ndarray,
    ) -> None:
        self.model, self.settings, self.findings = model, model.settings, findings
        self.samples, self.right = samples, right
        self.replays = [sample.replay for sample in samples if sample.replay]
        self.clean, self.knocked = model.clean_and_knocked(self.replays)
        self.probes = model.probes(self.replays, self.clean["activations"], right, fold)
        self.before = self.probes.logits(self.clean["activations"])
        self.after = self.probes.logits(self.knocked["activations"])
        self.anchored = self.probes.at_best_layer(effects.flips(self.before, self.after))
        self.detectors = {"probe": self.probes.at_best_layer(self.before)}
        self.controls: list[pandas.DataFrame] = []

    def run(self) -> None:
        summary, tables = self.findings.summary, self.findings.tables
        probes, settings = self.probes, self.settings
        tables["delta_p"] = effects.knockout_table(
            self.before, self.after, probes.fold, settings.min_group, settings.seed
        )
        aucs = {"auc": auc(self.before.T, self.right), "validation_auc": probes.validation_auc.mean(axis=1)}
        tables["probes"] = pandas.DataFrame(aucs).reset_index(names="layer")
        summary["best_layer"] = int(aucs["validation_auc"].argmax())
        summary["layers_by_fold"] = probes.best_layers.tolist()
        summary["penalties_by_fold"] = probes.penalty[probes.best_layers].diagonal().tolist()
        summary["knockout"] = self._knockout()
        for name in filter(settings.wants, EXPERIMENTS):
            try:
                summary[name] = getattr(self, name)()
            except TooFewSamples as refusal:
                summary[name] = {"refused": str(refusal)}
        if self.controls:
            tables["controls"] = pandas.concat(self.controls)
        self._detection()

    def _knockout(self) -> dict[str, Any]:
        before, after = (self.probes.at_best_layer(logits) for logits in (self.before, self.after))
        nats = [-one["confidence"][:, 0].astype(float) for one in (self.clean, self.knocked)]
        null = effects.null_bands(before, after, self.probes.fold, np.random.default_rng(self.settings.seed))
        found = effects.by_group(before, after, self.anchored, self.settings.min_group)
        for group, members in effects.groups_of(self.anchored).items():
            found[group] |= null[group]
            if members.any():
                interval = mean_interval((nats[1] - nats[0])[members])
                found[group] |= {
                    "answer_ppl_clean": float(np.exp(nats[0][members].mean())),
                    "answer_ppl_knockout": float(np.exp(nats[1][members].mean())),
                    "answer_ppl_ratio_ci95": interval and np.exp(interval).tolist(),
                }
        self._add_columns(fold=self.probes.fold, layer=self.probes.best_layers[self.probes.fold])
        self._add_columns(group=np.where(self.anchored, effects.Q_ANCHORED, effects.A_ANCHORED))
        self._add_columns(p_clean=list(expit(self.before)), p_knockout=list(expit(self.after)))
        self._add_columns(answer_ppl_clean=np.exp(nats[0]), answer_ppl_knockout=np.exp(nats[1]))
        return found

    def _detection(self) -> None:
        summary, kinds = self.findings.summary, [sample.example.metadata for sample in self.samples]
        self.detectors |= dict(zip(CONFIDENCE, self.clean["confidence"].T, strict=True))
        relations = np.array([str(kind.get("relation") or kind.get("type")) for kind in kinds])
        if len(set(relations)) > 1:
            self.detectors["relation_only"] = detection.relation_only(relations, self.right, self.probes.fold)
            within = {name: scores for name, scores in self.detectors.items() if name != "relation_only"}
            summary["auc_within_relations"] = {
                name: detection.auc_within(relations, scores, self.right) for name, scores in within.items()
            }
        no_echo = np.array([not is_right(one.example.question, one.example.answers) for one in self.samples])
        labels = self.right[no_echo]
        summary["auc_without_echoes"] = {
            name: float(auc(scores[no_echo], labels)) if len(set(labels)) > 1 else None
            for name, scores in self.detectors.items()
        }
        summary |= detection.compare_aucs(self.detectors, self.right, self.settings.seed)
        self._add_columns(**{f"score_{name}": scores for name, scores in self.detectors.items()})

    def random(self) -> dict[str, Any]:
        replays = [with_random_tokens(one, str(self.settings.seed)) for one in self.replays]
        return self._control("random", replays, blocked=True)

    def patching(self) -> dict[str, Any]:
        return self._control("patching", patched(self.replays, str(self.settings.seed)))

    def answer_only(self) -> dict[str, Any]:
        return self._control("answer_only", list(map(without_question, self.replays)))

    def _control(self, name: str, replays: Sequence[Replay | None], blocked: bool = False) -> dict[str, Any]:
        """The effect of a control experiment, beside that of the knockout on the same samples."""
        kept = np.flatnonzero([one is not None for one in replays])
        if len(kept) < self.settings.min_group:
            raise TooFewSamples(f"only {len(kept)} of {len(replays)} questions allow it")
        activations = self.model.replay(name, [one for one in replays if one], blocked)["activations"]
        before, after, changed = self.before[kept], self.after[kept], self.probes.logits(activations, kept)
        experiments = {name: changed, f"knockout beside {name}": after}
        self.controls.append(effects.control_table(before, after, experiments))
        before, after, changed = (self.probes.at_best_layer(t, kept) for t in (before, after, changed))
        found = effects.by_group(before, changed, self.anchored[kept], self.settings.min_group)
        return found | {"knockout": effects.effect(before, after), "left_out": len(replays) - len(kept)}

    def saliency(self) -> dict[str, Any]:
        from sklearn.mixture import GaussianMixture

        values = self.model.saliency(self.replays, self.right, self.probes).astype(float)
        self._add_columns(saliency=values)
        logs = np.log10(values[values > 0])[:, None]
        if len(logs) < self.settings.min_group:
            raise TooFewSamples(f"only {len(logs)} samples have any saliency")
        one, two = (GaussianMixture(parts, random_state=0).fit(logs) for parts in (1, 2))
        density = two.score_samples(np.linspace(logs.min(), logs.max(), 512)[:, None])
        peaks = (density[1:-1] > density[:-2]) & (density[1:-1] > density[2:])
        found = {
            "bic_gain_of_two": float(one.bic(logs) - two.bic(logs)),
            "modes_of_two": max(int(peaks.sum()), 1),
        }
        return found | self._by_group(median=(values, np.median))

    def boundary(self) -> dict[str, Any]:
        views = np.array([sample.example.metadata.get("popularity") for sample in self.samples], dtype=float)
        return self._by_group(accuracy=(self.right, np.mean), median_popularity=(views, np.median))

    def self_awareness(self) -> dict[str, Any]:
        gate = detection.held_out(self._gates, [one.gate for one in self._gates])
        self._add_columns(gate=gate)
        # A sample near the threshold flips easily, whatever its pathway.
        methods = {"gate": gate, "nearness_to_threshold": -np.abs(self.detectors["probe"])}
        if len(set(self.anchored)) < 2:
            raise TooFewSamples(f"{self.anchored.sum()} of {len(gate)} held-out samples are Q-anchored")
        return detection.compare_aucs(methods, self.anchored, self.settings.seed)

    def mixture(self) -> dict[str, Any]:
        scores = detection.mixture_of_probes(self._gates, self.right, self.settings.balanced)
        self.detectors["mixture_of_probes"] = scores
        return {"q_anchored_in_training": [int(one.anchored[one.training].sum()) for one in self._gates]}

    def reweighting(self) -> dict[str, Any]:
        folds = self.model.reweighting(self.replays, self.right, self.probes, self._gates)
        logits = [one["logits"].numpy() for one in folds]
        self.detectors["pathway_reweighting"] = detection.held_out(self._gates, logits)
        return {"scalars_by_fold": [one["scalars"].tolist() for one in folds]}

    @cached_property
    def _gates(self) -> list[GatedFold]:
        clean, knocked = self.clean["activations"], self.knocked["activations"]
        return detection.fit_gates(self.probes, clean, knocked, self.settings.min_group)

    def _by_group(self, **columns: tuple[np.ndarray, Any]) -> dict[str, Any]:
        """Each group's size and averages. A column is its values, and the function that averages them."""
        found: dict[str, Any] = {}
        for group, members in effects.groups_of(self.anchored).items():
            found[group] = {"n": int(members.sum())}
            for name, (values, average) in columns.items():
                known = values[members & np.isfinite(values)]
                found[group][name] = float(average(known)) if len(known) else None
        return found

    def _add_columns(self, **columns: Any) -> None:
        """Add columns to the rows of the samples that were not left out."""
        table = self.findings.samples
        for name, values in columns.items():
            table[name] = pandas.Series(values, index=table.index[table["left_out"].isna()])
