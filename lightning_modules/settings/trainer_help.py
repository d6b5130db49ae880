"""What `--help` says of the Trainer's flags. Lightning's own text would mislead where attnlab differs."""

import re

from lightning_modules.settings.parser import Parser
from lightning_modules.trainer import EPOCH_SETTINGS

OWN_WORDS = {
    "strategy": "auto, ddp, or fsdp for FSDP2.",
    "precision": "By default bf16-mixed on a GPU that has it, and 32-true elsewhere. "
    "auto also takes bf16-mixed on a CPU that has instructions for it.",
    "logger": "Loggers to use beside metrics.csv and W&B.",
    "max_steps": "Optimizer steps to train for.",
    "val_check_interval": "Optimizer steps between validations.",
    **dict.fromkeys(EPOCH_SETTINGS, "Does not apply: training is counted in steps."),
}
# The parser gives the default that holds here, which is often another.
LIGHTNINGS_DEFAULT = re.compile(r"Default: \S+?\.(?=\s|$)")
MARKUP = re.compile(r":\w+:(?=`)|`~?")


def reword_trainer_help(parser: Parser) -> None:
    for action in parser._actions:
        group, _, name = action.dest.partition(".")
        if group == "trainer" and action.help:
            action.help = OWN_WORDS.get(name) or MARKUP.sub("", LIGHTNINGS_DEFAULT.sub("", action.help))
