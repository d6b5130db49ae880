"""`prepare` and `cache`."""

import time

from attention import require
from cli.parsing import CommandParser, slurm_of
from cli.printing import print_table, print_values
from datamodules import Corpus
from datamodules.cache import cache_at
from datamodules.corpus.tokens.workers import ClusterJobs, Processes
from datamodules.inventory import entries, remove
from lightning_modules.experiment import Experiment


def prepare_command(arguments: list[str]) -> None:
    parser = CommandParser("prepare", "Tokenise a corpus ahead of a run. These flags share out the work.")
    parser.add_cluster("Processes on this machine, or with --slurm jobs at once (by default 16).")
    options, flags = parser.parse_with_settings(arguments, leaving=("--plugin", "--help", "-h"))
    if {"--help", "-h"} & set(flags):
        print(parser.format_help(), "The corpus is that of `fit`'s settings.\n", sep="\n")
    slurm = slurm_of(options)
    data = Experiment(flags, "prepare").datamodule
    if slurm or (options.jobs or 1) > 1:
        require(isinstance(data, Corpus), "--jobs and --slurm prepare a corpus, and this data is none.")
        data.workers = ClusterJobs(slurm, options.jobs or 16) if slurm else Processes(options.jobs)
    data.setup("fit")
    print_values(data.summary())


def cache_command(arguments: list[str]) -> None:
    parser = CommandParser("cache", "List what the token cache holds, or remove entries that are not in use.")
    add = parser.add_argument
    add("--remove", nargs="+", default=[], metavar="ENTRY", help="Names from the list, or their starts.")
    add("--cache_dir", "--data.cache_dir", help="By default $ATTNLAB_CACHE, else ~/.cache/attnlab.")
    options = parser.parse(arguments)
    cache = cache_at(options.cache_dir)
    for entry in remove(cache, options.remove):
        print(f"Removed {entry.name}, which frees {_size(entry.size)}.")
    if options.remove:
        return
    found = entries(cache)
    rows = [
        (e.name, e.kind, _size(e.size), e.tokens, _day(e.made), "yes" * e.in_use(), ", ".join(e.sources))
        for e in found
    ]
    if rows:
        print_table(("entry", "holds", "size", "tokens", "made", "in use", "from"), rows)
    print(f"{_size(sum(entry.size for entry in found))} in {cache.root}")


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.2f} MB"


def _day(seconds: float) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(seconds))
