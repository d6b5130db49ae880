"""The typed settings of an experiment, which nothing changes afterwards."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from lightning.pytorch import LightningDataModule

from attention import LayerSpec
from datamodules.corpus.datamodule import DEFAULT_VOCABULARY
from datamodules.io.secrets import reveal
from datamodules.roles import Role, roles_of
from lightning_modules import trainer
from lightning_modules.checkpoints.arguments import GROUPS
from lightning_modules.checkpoints.settings import resolved_network
from lightning_modules.decoder_module import DecoderModule
from lightning_modules.optim.optimizer import DEFAULT_LR
from lightning_modules.records.record import INIT
from lightning_modules.settings.assignments import DERIVED
from lightning_modules.settings.parser import Parser
from lightning_modules.settings.plain import nest
from lightning_modules.settings.schema import RunSettings


@dataclass(frozen=True)
class Config:
    """Every setting by its dotted key. What is read from it is a copy.

    Attributes:
        explicit: What was given, and the defaults. A None here may leave its value to a rule.
        origins: For each setting that was given, where.
        parser: Knows each setting's type and default.
        own_text: The validation text is to be the one that the stored model's run held out.
    """

    explicit: Mapping[str, Any]
    origins: Mapping[str, str]
    model_class: type[DecoderModule]
    data_class: type[LightningDataModule]
    parser: Parser
    own_text: bool = False

    def __getitem__(self, key: str) -> Any:
        return deepcopy(self.derived.get(key, self.explicit[key]))

    @cached_property
    def run(self) -> RunSettings:
        return RunSettings(**{field.name: self[field.name] for field in fields(RunSettings)})

    @cached_property
    def derived(self) -> dict[str, Any]:
        """The value of each None that stands for a rule, such as `model.shape.head_dim`.

        A seed of None stays, since it means `seed_everything`. So do the settings that the machine decides.
        """
        given = self.explicit
        rules = resolved_network(nest(given)["model"]) | {"model.document_mask": True, INIT: LayerSpec.init}
        rules["model.optimizer.lr"] = DEFAULT_LR.get(given.get("model.optimizer.name", ""))
        tokenizers = ("data.tokenizer", "model.pretrained", "model.teacher", "model.source")
        if not any(map(given.get, ("data.class_path", *tokenizers))):
            rules["data.vocab_size"] = DEFAULT_VOCABULARY
        return {
            key: one for key, one in rules.items() if one is not None and given.get(key, "absent") is None
        }

    def nested(self, derived: bool = True) -> dict[str, Any]:
        """As in `config.yaml`, or with None for each derived value."""
        if not derived:
            return nest(deepcopy(dict(self.explicit)))
        return nest({key: self[key] for key in self.explicit}) | {DERIVED: dict(self.derived)}

    def with_role(self, role: Role) -> dict[str, Any]:
        return {
            key: self[key] for key in self.explicit if role_of(key, self.model_class, self.data_class) is role
        }

    def arguments(self) -> dict[str, Any]:
        """Nested as the constructors take them, with an object for each class that is named."""
        values = reveal({key: self[key] for key in self.explicit if not key.endswith(".class_path")})
        attention = {key: values.pop(key) for key in list(values) if key.startswith("model.attention.")}
        return nest(self.parser.build(values) | attention)


def role_of(key: str, model: type, data: type) -> Role:
    """As the argument of the class that takes this setting declares it."""
    section, _, name = key.rpartition(".")
    owners = {"": RunSettings, "model": model, "data": data} | {f"model.{k}": v for k, v in GROUPS.items()}
    roles = trainer.ROLES if section == "trainer" else roles_of(owners.get(section, object))
    return roles.get(name, Role.EXPERIMENT)
