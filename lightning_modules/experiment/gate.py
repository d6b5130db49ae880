"""Runs the checks that an experiment's result depends on, before its work begins."""

from decoder.check.gate import BATCHED_DECODING, BATCHES, PACKING, TRAINING, find_fault, require_checks
from decoder.check.policies import require_policies
from decoder.construction import is_plugin
from lightning_modules.experiment.experiment import Experiment
from lightning_modules.question_answering import QuestionAnswering
from lightning_modules.records.caveats import unchecked


def check_plugin(experiment: Experiment, precision: str) -> str:
    """Raise a `ConfigError` if the result cannot be trusted. Returns why samples cannot be, or ""."""
    model, run = experiment.model, experiment.run
    policy = model.cache_policy if isinstance(model, QuestionAnswering) else None
    has_plugin = is_plugin(model.architecture) or bool(policy and policy.plugin_digests)
    model.caveats |= unchecked(run.skip_check and has_plugin)
    require_policies(model.architecture, [policy] if policy else [], run.skip_check)
    if model.distillation and experiment.command == "fit":
        model.caveats |= model.distillation.check(model.tokenizer, model.context, run.skip_check)
    if run.skip_check:
        return ""
    if precision not in experiment.checked:
        conditions = (model.context, precision)
        checks = BATCHES + TRAINING + (PACKING if model.document_mask else ())
        require_checks(model.architecture, checks, *conditions)
        if run.qa or isinstance(model, QuestionAnswering):
            require_checks(model.architecture, BATCHED_DECODING, *conditions)
        samples = experiment.command == "fit" and run.sample_tokens
        fault = find_fault(model.architecture, BATCHED_DECODING, *conditions) if samples else ""
        experiment.checked[precision] = fault
    return experiment.checked[precision]
