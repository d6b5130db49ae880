"""The settings of `fit` and the commands like it, from the signatures of the chosen classes."""

from dataclasses import dataclass, field
from functools import cache
from typing import get_args

from lightning.pytorch import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from attention import require
from attention.plugins.recipe import parameters_of
from attention.spec import Init
from datamodules.roles import Input, Rounding, Shown
from lightning_modules.checkpoints import dtype
from lightning_modules.checkpoints.arguments import GROUPS, as_group
from lightning_modules.settings.parser import Parser
from lightning_modules.settings.plain import plain
from lightning_modules.settings.trainer_help import reword_trainer_help
from lightning_modules.trainer import DEFAULTS

USAGE = "%(prog)s [--config NAME_OR_FILE] [--key=value ...]"
INIT_HELP = (
    "The rule for the first weights. With zero_output, the default, each attention's output starts at zero "
    "and its convolutions' taps small. With fan_in, they start as other matrices do."
)


@dataclass(frozen=True)
class RunSettings:
    """The run.

    Args:
        seed_everything: Seeds the first weights and the order of the batches.
        plugin: A file or module that registers attentions or kernels. May repeat.
        run_dir: Folder of the results. The same command there resumes.
        ckpt_path: A checkpoint or run folder to continue or evaluate.
        branch_from: A checkpoint or run folder to go on from as a new run. Its settings stay, unless given.
        keep_every: Steps between checkpoints that are kept to branch from; 0 for none.
        checkpoint_every: Steps between checkpoints; 0 for only the last.
        sharded_checkpoints: Under FSDP, each rank saves its own part.
        fsdp_reduce_once: Under FSDP, reduce gradients once a step.
        micro_batch_size: The most sequences that a device takes at once. It sets the accumulation.
        sample_prompts: What the model continues at each validation.
        sample_tokens: The length of those samples; 0 for none.
        qa: A QA set to score at each validation: NAME or NAME=FILE. May repeat.
        qa_limit: Questions from each of those.
        wandb: Log to Weights & Biases, offline if there is no key.
        wandb_project: By default $WANDB_PROJECT, else attnlab.
        wandb_group: By default the attention's name.
        skip_check: Go on without checking a plugin, and mark the results.
        allow_changed_code: Run stored weights under code that has changed since, and mark the results.
    """

    seed_everything: bool | int = 0
    plugin: Input[list[str]] = field(default_factory=list)
    run_dir: Shown[str | None] = None
    ckpt_path: Input[str | None] = None
    branch_from: Input[str | None] = None
    keep_every: Shown[int] = 0
    checkpoint_every: Shown[int] = 500
    sharded_checkpoints: Shown[bool] = False
    fsdp_reduce_once: Rounding[bool] = False
    micro_batch_size: Rounding[int | None] = None
    sample_prompts: Shown[list[str]] = field(default_factory=lambda: [""])
    sample_tokens: Shown[int] = 48
    qa: Input[list[str]] = field(default_factory=list)
    qa_limit: Input[int] = 256
    wandb: Shown[bool] = True
    wandb_project: Shown[str | None] = None
    wandb_group: Shown[str | None] = None
    skip_check: Shown[bool] = False
    allow_changed_code: Shown[bool] = False

    def __post_init__(self) -> None:
        least = {
            "seed_everything": 0,
            "checkpoint_every": 0,
            "keep_every": 0,
            "sample_tokens": 0,
            "micro_batch_size": 1,
            "qa_limit": 1,
        }
        for name, smallest in least.items():
            value = getattr(self, name)
            require(value is None or value >= smallest, f"`{name}` must be at least {smallest}, not {value}.")
        require(self.seed_everything < 2**32, "`seed_everything` must be below 4,294,967,296.")


@cache
def experiment_parser(command: str, model: type, data: type, attention: type) -> Parser:
    parser = Parser(command, "Flags and configs apply in order, so the last wins.", usage=USAGE)
    parser.add_argument("--config", "-c", help="A file, or the name of a packaged config. May repeat.")
    parser.add_argument("--print_config", action="store_true", help="Print the resolved settings, and stop.")
    if command in ("validate", "test", "predict"):
        parser.add_argument("--dtype", choices=get_args(dtype.DType), help=dtype.HELP)
    parser.add_class_arguments(RunSettings, instantiate=False)

    defaults = parameters_of(model, skip=0)
    require("attention" in defaults, f"The model class {model.__name__} must take the argument `attention`.")
    options = {"instantiate": False, "fail_untyped": False}
    parser.add_class_arguments(model, "model", skip={"attention", "tokenizer", "init", *GROUPS}, **options)
    # Every run has a rule, whether or not its class passes one on.
    parser.add_argument("--model.init", type=Init | None, help=INIT_HELP)
    for name, kind in GROUPS.items():
        if name in defaults:
            group = plain(as_group(kind, defaults[name])) if isinstance(defaults[name], kind | str) else None
            parser.add_class_arguments(kind, f"model.{name}", default=group, instantiate=False)
    usage = "Or --model.attention=NAME. A list, as in --model.attention=[a,a,a,b], repeats over the layers."
    parser.add_argument("--model.attention.name", type=str, default="mha", help=usage)
    add_attention_arguments(parser, attention)
    parser.add_class_arguments(data, "data", **options)
    parser.add_class_arguments(Trainer, "trainer", default=DEFAULTS, **options)
    reword_trainer_help(parser)
    parser.add_subclass_arguments(Optimizer, "optimizer", skip={"params"}, instantiate=False)
    parser.add_subclass_arguments(LRScheduler, "lr_scheduler", skip={"optimizer"}, instantiate=False)
    return parser


def add_attention_arguments(parser: Parser, attention: type) -> None:
    parser.add_class_arguments(attention, "model.attention", skip={1}, instantiate=False, fail_untyped=False)
