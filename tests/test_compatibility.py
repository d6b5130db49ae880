"""What has been released keeps working: names, flags, and stored runs.

After adding a command, a flag or a public name, record it: `python -m tests.test_compatibility`.
`contract.json` has the first release's names, and `contract_additions.json` all that came later.
"""

import contextlib
import inspect
import io
import json
import pkgutil
import re
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch

from cli.main import COMMANDS, main
from lightning_modules import load_model
from lightning_modules.optim.optimizer import DEFAULT_LR
from studies.sweep.file import read_sweep
from studies.sweep.planning import make_plan
from tests.runs import metrics, stories, summary

FIXTURES = Path(__file__).with_name("fixtures")
CONTRACT = FIXTURES / "contract.json"
ADDITIONS = FIXTURES / "contract_additions.json"
PACKAGES = (
    "attention",
    "datamodules",
    "decoder",
    "lightning_modules",
    "lightning_modules.experiment",
    "studies",
    "studies.diversity",
    "studies.evaluation",
    "studies.pathways",
    "studies.report",
    "studies.sweep",
)


def flags(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main([*arguments, "--help"])
    found = re.findall(r"^  (?:-\w(?: \S+)?, )?(--[\w.]+)", output.getvalue(), re.MULTILINE)
    # The Trainer's are Lightning's to keep.
    return sorted({flag for flag in found if not flag.startswith("--trainer")})


def parameters(value):
    if inspect.isfunction(value) or (inspect.isclass(value) and inspect.isfunction(value.__init__)):
        return list(inspect.signature(value).parameters)
    return []


def contract():
    from attention import available
    from lightning_modules.settings.config_files import packaged_configs

    commands = {name: flags(name, *["--config=qa/nq"] * (name in ("test", "predict"))) for name in COMMANDS}
    for name in available():
        chosen = flags("fit", f"--model.attention={name}")
        commands[f"fit {name}"] = [flag for flag in chosen if flag.startswith("--model.attention.")]
    modules = [import_module(name) for name in PACKAGES]
    imports = {f"{m.__name__}.{name}": parameters(getattr(m, name)) for m in modules for name in m.__all__}
    return {**commands, **imports, "configs": list(packaged_configs())}


def recorded(path):
    return {name: words.split() for name, words in json.loads(path.read_text()).items()}


def additions(current):
    first = recorded(CONTRACT)
    return {name: now for name, now in current.items() if now != first.get(name)}


def test_commands_flags_and_public_imports_are_frozen():
    current = contract()
    for path in (CONTRACT, ADDITIONS):
        for name, had in recorded(path).items():
            assert set(had) <= set(current[name]), name
            if name.partition(".")[0] in PACKAGES:  # Arguments may be passed by position.
                assert [word for word in current[name] if word in had] == had, name
    assert additions(current) == recorded(ADDITIONS), __doc__


@pytest.mark.parametrize(
    "name",
    [
        "decoder.huggingface.modeling.DecoderForCausalLM",
        "lightning_modules.callbacks.progress.ProgressLines",
        "lightning_modules.loggers.WandbLog",
        "lightning_modules.models.open_model",
        "studies.conformance.Report",
        "studies.sweep.worker.Run",
    ],
)
def test_names_that_stored_files_and_docs_use_still_import(name):
    assert callable(pkgutil.resolve_name(name))


def test_a_sweep_of_format_1_keeps_its_runs_for_the_same_settings_and_text(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "format_1_sweep", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    Path("train.txt").write_text(stories(40, seed=0))
    Path("valid.txt").write_text(stories(4, seed=1))

    def kept(*flags):
        points = make_plan(read_sweep("sweep.yaml", flags), Path("sweep")).points
        return [Path("sweep", point.runs[0]).exists() for point in points]

    assert kept() == kept("--model.optimizer.lr=0.015", "--micro_batch_size=2") == [True, True]
    assert kept("--model.optimizer.lr=0.01") == [False, False]
    with monkeypatch.context() as patch:
        patch.setitem(DEFAULT_LR, "muon", 0.01)
        assert kept() == [False, False]
    Path("valid.txt").write_text(stories(5, seed=1))
    assert kept() == [False, False]


def test_a_run_of_format_1_loads_and_resumes(lightning):
    shutil.copytree(FIXTURES / "format_1", "run")
    expected = json.loads(Path("run/expected.json").read_text())
    decoder, tokenizer = load_model("run")
    logits = decoder(torch.tensor([tokenizer.encode("the cat saw")]))[0, -1, :8]
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-4)

    Path("train.txt").write_text(stories(40, seed=0))
    Path("valid.txt").write_text(stories(4, seed=1))
    assert "Resuming at step 4" in lightning("fit", "--config=run/config.yaml").err
    assert [row["step"] for row in metrics("run")] == list(range(1, 9))
    assert summary("run")["val_loss"] == pytest.approx(expected["val_loss_of_the_unbroken_run"], abs=1e-3)


def test_a_run_of_format_1_had_the_defaults_of_later_settings(lightning):
    shutil.copytree(FIXTURES / "format_1", "run")
    Path("train.txt").write_text(stories(40, seed=0))
    Path("valid.txt").write_text(stories(4, seed=1))
    flags = [
        "fit",
        "--config=run/config.yaml",
        "--model.shape.rope_yarn=true",
        "--model.shape.rope_context=8",
    ]
    assert "rope_yarn is true" in lightning(*flags, status=2).err


if __name__ == "__main__":
    added = {name: " ".join(words) for name, words in additions(contract()).items()}
    ADDITIONS.write_text(json.dumps(added, indent=1) + "\n")
