"""Made-up text, and readers of a run folder."""

import csv
import json
import random
import shutil
import sys
from pathlib import Path

import torch

from attention.kernels import BACKENDS
from attention.plugins import registry
from attention.plugins.policies import POLICIES

ROOT = Path(__file__).parents[1]
LIGHTNING = str(Path(sys.executable).with_name("lightning"))


def stories(count: int, seed: int) -> str:
    """Documents of unequal length from a small grammar, which a tiny model can learn."""
    generator = random.Random(seed)
    who, did = ["the cat", "a naïve dog", "my aunt", "the pilot"], ["saw", "fed", "painted", "followed"]

    def sentence():
        return f"{generator.choice(who)} {generator.choice(did)} {generator.choice(who)}.\n"

    texts = ("".join(sentence() for _ in range(generator.randint(1, 5))) for _ in range(count))
    return "".join(f"Story {seed}-{number}\n{text}<|endoftext|>\n" for number, text in enumerate(texts))


def forget_plugins():
    """Put the registry back as a new process has it."""
    registry._entry_points.cache_clear()
    for entry in registry.registered():
        if not entry.variant.__module__.startswith("attention."):
            registry.unregister(entry.name)
    for name in [name for name, one in BACKENDS.items() if not type(one).__module__.startswith("attention.")]:
        del BACKENDS[name]
    for name in [name for name, one in POLICIES.items() if not one.__module__.startswith("attention.")]:
        del POLICIES[name]
    for name in [name for name in sys.modules if name.startswith("attnlab_plugin_")]:
        del sys.modules[name]


def summary(folder) -> dict:
    return json.loads(Path(folder, "summary.json").read_text())


def metrics(folder) -> list[dict[str, float]]:
    with Path(folder, "metrics.csv").open() as file:
        return [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(file)]


def checkpoint(folder) -> dict:
    return torch.load(Path(folder, "checkpoints/last.ckpt"), weights_only=True)


def relabel_as_format_1(folder, **entries) -> None:
    """Rewrites the checkpoint without the setting that format 1 did not have."""
    stored = checkpoint(folder)
    stored["attnlab"] |= {"format": 1, **entries}
    del stored["attnlab"]["config"]["keep_every"]
    torch.save(stored, Path(folder, "checkpoints/last.ckpt"))


def weights(folder) -> dict[str, torch.Tensor]:
    return checkpoint(folder)["state_dict"]


def damaged_in_turn(whole: Path, copy: Path, seed: int):
    """For each file of a folder, a fresh copy of the folder in which that file is cut or emptied."""
    generator = random.Random(seed)
    for path in sorted(path for path in whole.rglob("*") if path.is_file() and path.stat().st_size):
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(whole, copy)
        content, target = path.read_bytes(), copy / path.relative_to(whole)
        target.write_bytes(content[: generator.choice([0, generator.randrange(len(content) * 3 // 4)])])
        yield target
