"""Which runs are the same experiment, so that a sweep trains none twice and reuses none that is stale.

A run's folder ends in a digest of its resolved settings, defaults too, and of its inputs' content.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from attention import Yarn
from attention.plugins.origin import digests_of
from datamodules.cache import digest
from datamodules.io.atomic import write_text
from datamodules.qa import named_sets
from decoder import Shape
from decoder.construction import depends_on_constructor
from decoder.shape import BEYOND_LLAMA
from lightning_modules.checkpoints.loading import StoredModel
from lightning_modules.checkpoints.settings import flatten
from lightning_modules.experiment import Experiment
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.experiment.state import state_of
from lightning_modules.settings.assignments import DERIVED
from lightning_modules.settings.config import completed
from studies.sweep.plan import RUNS_FOLDER, Point

# These leave a run's result as it is. A plugin counts by its code, and text by its tokens.
INCIDENTAL = (
    *("wandb", "wandb_project", "checkpoint_every", "sharded_checkpoints", "plugin", "skip_check"),
    *("data.source", "data.validation", "data.train", "data.cache_dir", "data.num_workers"),
    "trainer.enable_progress_bar",
)
OF_ONE_RUN = ("seed_everything", "run_dir", "wandb_group")
STEPS = "trainer.max_steps"
PINNED_CODE = "plugin_digest.txt"
RUN_NAME = re.compile(r"(.+)-seed(\d+)-(\w+)")
# What format 1 did not have, with the values that stand for its behaviour.
LATER_SETTINGS: dict[str, list[tuple[str, Any]]] = {
    "attention": [
        *(("softcap", None), ("sinks", False), ("rope_fraction", 1.0)),
        *(("logit_scale", None), ("norm_across_heads", False), ("norm_latent", True)),
    ],
    "shape": [
        ("rope_yarn", False),
        *((f"rope_{key}", value) for key, value in asdict(Yarn()).items()),
        *((key, getattr(Shape, key)) for key in BEYOND_LLAMA),
    ],
}


def inputs_of(experiment: Experiment) -> str:
    """What a result depends on beyond the settings, by content. The text must be set up."""
    pretrained, origin = experiment.model.pretrained, experiment.model.origin
    return _inputs(experiment, origin.digest if origin else None, [pretrained.digest()] if pretrained else [])


def _inputs(experiment: Experiment, code: str | None, weights: list[str]) -> str:
    model, config = experiment.model, experiment.config
    sets = named_sets(config["qa"], limit=config["qa_limit"]).values()
    questions = [digest(repr(one.examples())) for one in sets]
    if not model.pretrained and depends_on_constructor(model.architecture):
        weights = ["constructor"]  # Runs that started from overwritten values are another experiment.
    return json.dumps([code, model.data.fingerprint(), *weights, *questions, *model.teachers()])


class KnownRuns:
    """The runs in one subfolder of a sweep's folder, and those that are planned so far."""

    def __init__(
        self, folder: Path | None, subfolder: str = RUNS_FOLDER, planned: Iterable[str] = ()
    ) -> None:
        self._subfolder = subfolder
        self._names: dict[str, str] = {}
        self._runs: dict[str, dict[int, RunFolder]] = defaultdict(dict)
        self._settings: dict[str, dict[str, Any]] = {}
        for parts in filter(None, (RUN_NAME.fullmatch(Path(run).name) for run in planned)):
            self._names[parts[3]] = parts[1]
        for run in sorted(folder.glob(f"{subfolder}/*")) if folder else ():
            if found := RUN_NAME.fullmatch(run.name):
                name, seed, identity = found.groups()
                self._names[identity] = name
                self._runs[identity][int(seed)] = RunFolder(run)
                if identity not in self._settings and (settings := RunFolder(run).read_config()):
                    self._settings[identity] = settings
        self._decisive = {identity: decisive(settings) for identity, settings in self._settings.items()}

    def place(self, point: Point, experiment: Experiment, seeds: Iterable[int]) -> Point:
        """The point with a folder for each seed. Those that an earlier command finished are kept."""
        name, identity = self.find(experiment, point.inputs, point.folder_name)
        runs = {seed: self.run(name, seed, identity) for seed in (*seeds, *self.final_seeds(identity))}
        shorter = self._shorter(experiment, point.inputs) if point.inputs else []
        earlier = {
            seed: [self.run(self._names[one], seed, one) for one in shorter if seed in self._runs[one]]
            for seed in runs
        }
        return replace(point, runs=runs, shorter={seed: found for seed, found in earlier.items() if found})

    def run(self, name: str, seed: int, identity: str) -> str:
        return f"{self._subfolder}/{name}-seed{seed}-{identity}"

    def _shorter(self, experiment: Experiment, inputs: str) -> list[str]:
        """The same experiment with fewer steps, longest first."""
        steps = {identity: settings[STEPS] for identity, settings in self._decisive.items()}
        fewer = [identity for identity in steps if steps[identity] < experiment.config[STEPS]]
        same = [one for one in fewer if self._is(one, experiment, inputs, {STEPS: steps[one]})]
        return sorted(same, key=lambda identity: -steps[identity])

    def find(self, experiment: Experiment, inputs: str, name: str) -> tuple[str, str]:
        """The name and the digest of this experiment's runs: those of the same one, whatever it is called."""
        # Without inputs, the paths have to tell texts apart.
        identity = _identity(experiment.settings, inputs) if inputs else digest(experiment.settings)[:10]
        if identity not in self._names:
            identity = next((one for one in self._settings if self._is(one, experiment, inputs)), identity)
            self._pin_code(identity, experiment)
        return self._names.setdefault(identity, name), identity

    def _pin_code(self, identity: str, experiment: Experiment) -> None:
        """Earlier runs know one file of their plugin. From now on, a change to the others shows too."""
        origin = experiment.model.origin
        for run in self._runs[identity].values():
            if origin and origin.digest and len(origin.files) > 1 and not _pinned_code(run):
                write_text(run.path / PINNED_CODE, origin.digest)

    def final_seeds(self, identity: str) -> list[int]:
        return sorted(seed for seed, run in self._runs[identity].items() if state_of(run).is_final)

    def _is(
        self, identity: str, experiment: Experiment, inputs: str, changes: Mapping[str, Any] = {}
    ) -> bool:
        """Whether these runs are this experiment after the changes. An earlier release had fewer settings."""
        settings, earlier, wanted = (
            self._settings[identity],
            self._decisive[identity],
            decisive(experiment.settings) | dict(changes),
        )
        if "micro_batch_size" not in earlier and wanted.pop("micro_batch_size"):
            # The `scale` configs once set the accumulation itself.
            wanted["trainer.accumulate_grad_batches"] = earlier["trainer.accumulate_grad_batches"]
        for key, value in wanted.items():
            if value != earlier.get(key, experiment.config.defaults.get(key)):
                return False
        origin = experiment.model.origin
        if {_pinned_code(run) for run in self._runs[identity].values()} - {None, origin and origin.digest}:
            return False
        # Its digest comes out the same only if its inputs are today's.
        if DERIVED in settings:
            return any(
                identity == _identity(settings, one) for one in (inputs, *_one_file_inputs(experiment))
            )
        return any(identity == _released_identity(settings, one) for one in released_inputs_of(experiment))


def _pinned_code(run: RunFolder) -> str | None:
    path = run.path / PINNED_CODE
    text = path.read_text(errors="replace") if path.exists() else ""
    return text if re.fullmatch("[0-9a-f]{16}", text) else None


def decisive(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a result depends on, by dotted key."""
    flat = {key: value for key, value in completed(settings).items() if key not in (*INCIDENTAL, *OF_ONE_RUN)}
    if flat.get("model.layer_groups.size", 0) < 2:
        flat |= {"model.layer_groups.size": 0, "model.layer_groups.share": None}
    return flat


def _identity(settings: Mapping[str, Any], inputs: str) -> str:
    return digest([decisive(settings), inputs])[:10]


def released_inputs_of(experiment: Experiment) -> list[str]:
    """As format 1 may have given them: a plugin by one file, and a pretrained model by its tensors' sums."""
    pretrained = experiment.model.pretrained
    codes: list[str | None] = [*digests_of(experiment.attention)[1:]] or [None]
    return [
        _inputs(experiment, code, [_summed_digest(pretrained, code)] if pretrained else []) for code in codes
    ]


def _one_file_inputs(experiment: Experiment) -> list[str]:
    """Today's inputs, but for the plugin, whose digest once covered only the file of its class."""
    pretrained = experiment.model.pretrained
    return [
        _inputs(experiment, code, [pretrained.digest(code)] if pretrained else [])
        for code in digests_of(experiment.attention)[1:]
    ]


def _summed_digest(model: StoredModel, code: str | None) -> str:
    sums = {name: int(t.float().flatten().view(torch.int32).sum()) for name, t in model.weights().items()}
    settings = model.architecture.to_dict()
    for group, later in LATER_SETTINGS.items():
        settings[group] = {key: value for key, value in settings[group].items() if (key, value) not in later}
    return digest([settings, sums, code])


def _released_identity(settings: Mapping[str, Any], inputs: str) -> str:
    """Format 1 left out each setting that had its default."""
    shape, grouped = Shape(**settings["model"]["shape"]), settings["model"]["layer_groups"]["size"] > 1
    flat = {
        key: value
        for key, value in flatten(settings).items()
        if value != _released_defaults().get(key) and key not in (*INCIDENTAL, *OF_ONE_RUN)
        if grouped or not key.startswith("model.layer_groups")
    }
    flat |= {"model.shape.head_dim": shape.head_size, "model.shape.ffn_width": shape.ffn_size}
    return digest([flat, *json.loads(inputs)])[:10]


@cache
def _released_defaults() -> dict[str, Any]:
    return dict(json.loads(Path(__file__).with_name("format_1_defaults.json").read_bytes()))
