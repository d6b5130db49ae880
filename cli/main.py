"""Picks the command. It imports nothing heavy, so that `--help` answers at once."""

import difflib
import errno
import os
import select
import sys
import traceback
from collections.abc import Sequence
from contextvars import copy_context
from importlib import import_module, metadata

from cli.flags import with_flags
from cli.process import import_quickly, keep_freed_memory, share_cores
from datamodules.io.secrets import conceal

# The command NAME is the function `NAME_command` of the module named here.
COMMANDS = {
    "fit": ("training", "Train a model, or continue its run folder"),
    "convert": ("training", "Put another attention into a pretrained model, and heal it"),
    "validate": ("training", "Score a model on validation text"),
    "test": ("questions", "Score a model on a QA set"),
    "predict": ("questions", "Write a model's answers to questions"),
    "prepare": ("data", "Tokenise a corpus ahead of a run"),
    "cache": ("data", "List the prepared tokens, or remove some"),
    "describe": ("describe", "Count a model's parameters, cache and FLOPs without building it"),
    "check": ("check", "Test an attention against the plugin contract"),
    "generate": ("generate", "Continue a prompt with a model"),
    "inspect": ("inspect", "Write a page with a model's attention over a prompt"),
    "export": ("export", "Write a model as a Hugging Face folder"),
    "compare": ("sweep", "Compare attentions with baselines, and write a paper's evidence"),
    "evaluate": ("evaluate", "Score models on length, needles, questions and lm-evaluation-harness"),
    "sweep": ("sweep", "Train arms over axes and seeds, at matched sizes"),
    "report": ("sweep", "Compare the runs of a sweep, or runs that were made separately"),
    "diversity": ("diversity", "Measure how much a model's heads differ"),
    "pathways": ("pathways", "Find where a model's sense of being right comes from"),
    "bench": ("bench", "Measure the speed and memory of attentions on this machine"),
    "dashboard": ("dashboard", "Build the W&B workspace that compares attentions"),
    "list": ("describe", "Show the attentions, the kernels usable here and the packaged configs"),
}

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

USAGE = """usage: lightning COMMAND [--config NAME_OR_FILE] [--key=value ...]

attnlab: train and compare attention mechanisms.

commands:
{commands}

Start with `lightning fit --config quickstart`. `lightning COMMAND --help` lists a command's settings."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The status is 2 for a mistake in its input, and 1 for a run that failed."""
    command, *rest = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        print(USAGE.format(commands="\n".join(f"  {name:<11}{text}" for name, (_, text) in COMMANDS.items())))
        return 0
    if command == "--version":
        print(f"attnlab {metadata.version('attnlab')}")
        return 0
    if command not in COMMANDS:
        close = difflib.get_close_matches(command, COMMANDS, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(COMMANDS)}."
        return _fail(f"Unknown command {command!r}. {hint}", 2)
    try:
        # In a context of its own, so that what one command allows ends with it.
        status = copy_context().run(_run, command, rest)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return _fail("Interrupted.", 130)
    except BrokenPipeError:
        if not _reader_has_left():
            raise
        # As after `| head`. Python would otherwise fail once more, flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _run(command: str, arguments: list[str]) -> int:
    if command in ("fit", "convert", "sweep", "compare", "evaluate"):
        keep_freed_memory()
    share_cores()
    import_quickly(module := f"cli.{COMMANDS[command][0]}")

    from attention import ConfigError, PluginError
    from datamodules import DataError
    from lightning_modules.errors import RunError
    from lightning_modules.experiment.runs import quieten_lightning
    from lightning_modules.hardware.memory import is_out_of_memory

    quieten_lightning()
    sys.argv[1:] = conceal(sys.argv[1:])  # W&B stores them.
    try:
        return int(getattr(import_module(module), f"{command}_command")(arguments) or 0)
    except (ConfigError, DataError) as error:
        if isinstance(error, PluginError):
            traceback.print_exception(error.__cause__)
        return _fail(str(error), 2)
    except RunError as error:
        return _fail(str(error), error.status)
    except OSError as error:
        if isinstance(error, BrokenPipeError) or not error.strerror:
            raise
        name = error.filename2 or error.filename or "Cannot read or write a file"
        advice = " Check the disk's free space, your quota and `ulimit -f`." * (error.errno in NO_ROOM)
        return _fail(f"{name}: {error.strerror}.{advice}", 1)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return _fail("Out of memory. Choose a smaller model or context, or set `micro_batch_size`.", 2)


def _reader_has_left() -> bool:
    """Whether the broken pipe is stdout, and not one to a worker."""
    if not hasattr(select, "poll"):
        return False
    watch = select.poll()
    watch.register(sys.stdout, select.POLLERR)
    return bool(watch.poll(0))


def _fail(message: str, status: int) -> int:
    print(f"error: {with_flags(conceal(message))}", file=sys.stderr)
    return status
