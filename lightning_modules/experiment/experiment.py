"""An experiment: resolved settings, and the module and the DataModule that they describe."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import seed_everything
from lightning.pytorch.cli import instantiate_class
from torch.optim.lr_scheduler import ReduceLROnPlateau

from attention import ConfigError, LayerSpec, require
from datamodules.interface import TokenData
from lightning_modules.checkpoints.arguments import GROUPS, as_group
from lightning_modules.checkpoints.plugin_copy import allowing_changed_code
from lightning_modules.checkpoints.settings import Conflict
from lightning_modules.decoder_module import DecoderModule
from lightning_modules.experiment.run_folder import RunFolder
from lightning_modules.models import open_model
from lightning_modules.optim.optimizer import apply_settings
from lightning_modules.question_answering import QuestionAnswering
from lightning_modules.records.record import INIT
from lightning_modules.settings.assignments import Assignment, assignments_of, last_values, read_assignments
from lightning_modules.settings.config import Config
from lightning_modules.settings.config_files import dump_yaml
from lightning_modules.settings.inheritance import branch_point
from lightning_modules.settings.plain import nest
from lightning_modules.settings.resolve import resolve_settings
from lightning_modules.settings.values import typed
from lightning_modules.trainer import precision_of


class Experiment:
    """No text is read and no weight is made yet.

    Args:
        arguments: Flags, as on the command line.
        command: The command that they belong to.
        overrides: Settings that come after the flags, nested or dotted, or a list of such layers.

    Attributes:
        config: The typed settings.
        settings: A copy of them as nested plain data, as in `config.yaml`.
        trainer_settings: The Trainer's arguments, with its callbacks and loggers built.
        precision: The one that the Trainer will take.
        checked: What `check_plugin` found at each precision, which a sweep passes on to its runs.
    """

    def __init__(
        self,
        arguments: Sequence[str] = (),
        command: str = "fit",
        overrides: Mapping[str, Any] | Sequence[Mapping[str, Any]] = (),
    ) -> None:
        given = read_assignments(arguments, command)
        for layer in [overrides] if isinstance(overrides, Mapping) else overrides:
            given += assignments_of(layer, "the settings", command)
        self.command, self.checked = command, dict[str, str]()
        allowed = [typed(one, [bool]) for one in given if one.key == "allow_changed_code"]
        with allowing_changed_code(any(allowed[-1:])):
            settings = [one for one in given if one.key != "print_config"]
            self.config = resolve_settings(
                [*(_as_begun(given) if command == "fit" else ()), *settings], command
            )
            self.run, self.settings = self.config.run, self.config.nested()
            for one in given:
                if one.key == "print_config":
                    _print_config(self.config, one.value or "")
            try:
                self._build()
            except Conflict as conflict:
                raise Conflict(*conflict.parts, self.config.origins) from None

    def _build(self) -> None:
        config = self.config
        require(
            self.command not in ("test", "predict") or issubclass(config.model_class, QuestionAnswering),
            f"`{self.command}` runs on questions: add --config qa/popqa, qa/triviaqa, qa/hotpotqa, qa/nq or "
            "qa/questions. `validate` scores text.",
        )
        if self.run.seed_everything is not False:
            seed_everything(self.run.seed_everything, workers=True, verbose=False)
        built = config.arguments()
        self.attention: str = config["model.attention.name"]
        self.precision = precision_of(config["trainer.precision"], config["trainer.accelerator"])
        self.trainer_settings: dict[str, Any] = built["trainer"]
        self.datamodule: Any = config.data_class(**built.get("data", {}))
        _require_token_data(self.datamodule)
        groups = {
            name: as_group(kind, built["model"][name])
            for name, kind in GROUPS.items()
            if name in built["model"]
        }
        init = built["model"].pop("init")
        self.model = config.model_class(**built["model"] | groups)
        self.model.architecture = replace(self.model.architecture, init=init or self.model.architecture.init)
        self.model.config = config.nested()
        if self.run.branch_from and self.command == "fit":
            parent, point = self.run.branch_from, branch_point(self.run.branch_from, self.run.run_dir)
            self.model.branch(open_model(point), parent, begun=point != parent)
        self.model.bind(cast(TokenData, self.datamodule))
        if self.model.distillation and self.command == "fit":
            self.model.caveats |= self.model.distillation.stored.caveats
        if config["optimizer"] or config["lr_scheduler"]:
            own = partial(_optimizers, self.model, self.model.configure_optimizers, config)
            self.model.configure_optimizers = own  # type: ignore[method-assign]


def _as_begun(given: Sequence[Assignment]) -> list[Assignment]:
    """A run goes on under the rule for first weights that it began with, if that is not the default."""
    named = last_values(given).get("run_dir")
    folder = RunFolder(Path(str(named)).expanduser())
    earlier = folder.read_config() if named and folder.holds_training() else None
    rule = (earlier or {}).get("model", {}).get("init", LayerSpec.init)
    return [] if rule == LayerSpec.init else [Assignment(INIT, rule, str(folder.config), stored=True)]


def _print_config(config: Config, options: str) -> None:
    """jsonargparse's options `skip_null` and `skip_default` shorten it."""
    kept = {
        key: value
        for key, value in config.explicit.items()
        if not ("skip_null" in options and value is None)
        and not ("skip_default" in options and value == config.parser.default_values.get(key))
    }
    print(dump_yaml(config.nested() if kept == config.explicit else nest(kept)), end="")
    sys.exit(0)


def _require_token_data(data: Any) -> None:
    needed = [name for name in (*TokenData.__annotations__, *vars(TokenData)) if not name.startswith("_")]
    # `tokenizer` may come with `setup`.
    missing = [name for name in needed if name != "tokenizer" and not hasattr(data, name)]
    require(
        not missing,
        f"The DataModule {type(data).__name__} lacks {', '.join(missing)}. "
        "A run folder needs all of `datamodules.interface.TokenData`.",
    )


def _optimizers(module: DecoderModule, default: Any, config: Config) -> Any:
    """`--optimizer` and `--lr_scheduler`, as in LightningCLI. Runs have no epochs, so each step counts."""
    try:
        if config["optimizer"]:
            optimizer = instantiate_class(module.parameters(), config["optimizer"])
            apply_settings(optimizer, module)
        else:
            optimizer = default()
        scheduler = config["lr_scheduler"] and instantiate_class(optimizer, config["lr_scheduler"])
    except (TypeError, ValueError) as error:
        raise ConfigError(f"`optimizer` or `lr_scheduler` cannot work: {error}") from error
    require(
        not isinstance(scheduler, ReduceLROnPlateau), "ReduceLROnPlateau needs epochs, and a run has none."
    )
    if not scheduler:
        return optimizer
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
