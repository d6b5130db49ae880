"""A run's copy of its plugin, after the originals have changed or gone."""

import re
import shutil
from pathlib import Path

import pytest

from tests.runs import checkpoint, forget_plugins, summary

pytestmark = pytest.mark.slow

PLUGIN = """
from attention import register
from attention.variants.gqa import GroupedQueryAttention
from sharpness import FACTOR

@register("sharp")
class Sharp(GroupedQueryAttention):
    def query(self, x, tokens):
        return FACTOR * super().query(x, tokens)
"""


@pytest.fixture
def fit(tiny):
    Path("own").mkdir()
    Path("own/sharp.py").write_text(PLUGIN)
    Path("own/sharpness.py").write_text("FACTOR = 3.0\n")
    return ["fit", *tiny, "--plugin=own/sharp.py", "--model.attention=sharp", "--run_dir=run"]


def edit(text):
    forget_plugins()
    Path("own/sharpness.py").write_text(text)


def test_a_run_outlives_its_plugins_files(lightning, fit):
    lightning(*fit)
    Path("run/plugin/sharpness.py").write_text("")
    edit('"""A new docstring."""\nFACTOR = 3.0\n')
    assert "is finished" in lightning(*fit).out
    assert Path("run/plugin/sharpness.py").read_text() == "FACTOR = 3.0\n"

    edit("FACTOR = 0.0\n")
    copy = "--plugin=run/plugin/sharp.py"
    assert copy in lightning(*fit, status=2).err
    assert copy in lightning("export", "run", "--plugin=own/sharp.py", "--out=out", status=2).err
    assert copy in lightning("generate", "run", "--plugin=own/sharp.py", status=2).err
    forget_plugins()
    lightning("validate", "--config=run/config.yaml", copy)
    assert summary("run/validate")["val_loss"] == pytest.approx(summary("run")["val_loss"], abs=1e-6)

    shutil.copy("run/checkpoints/last.ckpt", "alone.ckpt")
    for folder in ("own", "run"):
        shutil.rmtree(folder)
    forget_plugins()
    unpacked = re.findall(r"--plugin=\S+\.py", lightning("export", "alone.ckpt", "--out=out", status=2).err)
    lightning("export", "alone.ckpt", unpacked[-1], "--out=out")
    assert "FACTOR = 3.0" in Path("out/attention_plugin.py").read_text()


def test_a_run_without_checkpoints_knows_its_code(lightning, fit):
    lightning(*fit, "--trainer.enable_checkpointing=false")
    edit("FACTOR = 0.0\n")
    assert "has changed" in lightning(*fit, "--trainer.enable_checkpointing=false", status=2).err


def test_too_much_code_is_not_copied(lightning, fit):
    edit("FACTOR = 3.0\n#" + "x" * 1_000_000)
    with pytest.warns(UserWarning, match="keeps no copy"):
        lightning(*fit)
    assert not Path("run/plugin").exists()
    assert checkpoint("run")["attnlab"]["plugin"]["files"] == {}
