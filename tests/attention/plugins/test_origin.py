"""Which files make up a plugin, what its digest follows, and plugins that meet in one process."""

import sys
from pathlib import Path

import pytest

from attention import ConfigError, Origin, load_plugin, origin_of, resolve
from lightning_modules.migrations.plugins import earlier_digests
from tests.runs import forget_plugins

MAIN = """
import torch
from attention import register
from warmth_base import Base

@register("{name}")
class Warm(Base):
    def late(self):
        import warmth_parts.late as late
        return late.VALUE
"""
BASE = """
from attention import register
from attention.variants.gqa import GroupedQueryAttention
import warmth

{decorator}
class Base(GroupedQueryAttention):
    temperature = warmth.TEMPERATURE
"""


@pytest.fixture(autouse=True)
def _forget_helpers():
    yield
    for name in [name for name in sys.modules if name.startswith("warmth")]:
        del sys.modules[name]


def write(folder: Path, name="warm", value=1, decorator="") -> Path:
    (folder / "warmth_parts").mkdir(parents=True)
    (folder / "main.py").write_text(MAIN.format(name=name))
    (folder / "warmth_base.py").write_text(BASE.format(decorator=decorator))
    (folder / "warmth.py").write_text(f"TEMPERATURE = {value}\n")
    (folder / "warmth_parts/late.py").write_text(f"VALUE = {value}\n")
    (folder / "unused.py").write_text("raise SystemExit\n")
    return folder / "main.py"


def digest_of(file: Path) -> str:
    forget_plugins()
    load_plugin(file)
    return origin_of("warm").digest


def test_the_copy_has_every_file_that_is_imported_and_no_library(tmp_path):
    load_plugin(write(tmp_path))
    first, *others = origin_of("warm").files
    assert (first, sorted(others)) == ("main.py", ["warmth.py", "warmth_base.py", "warmth_parts/late.py"])


@pytest.mark.parametrize(
    ("file", "old", "new", "same"),
    [
        ("warmth.py", "= 1", "= 2", False),
        ("warmth_parts/late.py", "= 1", "= 2", False),
        ("warmth_base.py", "= warmth", "= -warmth", False),
        ("warmth.py", "TEMPERATURE = 1", '"""New."""\nTEMPERATURE = (1)  # Why.\n"""Its use."""', True),
        ("main.py", "(self):", '(self):\n        """New."""', True),
        ("unused.py", "SystemExit", "KeyError", True),
    ],
)
def test_the_digest_follows_the_code_alone(tmp_path, file, old, new, same):
    before = digest_of(write(tmp_path))
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    assert origin_of("warm").digest == before  # The code that runs is still the old.
    assert (digest_of(tmp_path / "main.py") == before) == same


def test_the_digest_does_not_follow_the_place(tmp_path):
    moved = write(tmp_path / "b").rename(tmp_path / "b/attention.py")
    assert digest_of(write(tmp_path / "a")) == digest_of(moved)


def test_two_folders_keep_their_own_helpers(tmp_path):
    for name, value in (("first", 1), ("second", 2)):
        assert load_plugin(write(tmp_path / name, name, value)) == [name]
    for name, value in (("second", 2), ("first", 1)):
        variant = resolve(name)[1]
        assert (variant.temperature, variant.late(None)) == (value, value)
        assert origin_of(name).files["warmth.py"] == f"TEMPERATURE = {value}\n"
        assert origin_of(name).source == str(tmp_path / name / "main.py")


@pytest.mark.parametrize("order", [1, -1])
def test_a_plugin_may_import_another(tmp_path, order):
    write(tmp_path, decorator='@register("base")')
    for file, name in [("main.py", "warm"), ("warmth_base.py", "base")][::order] * 2:
        assert load_plugin(tmp_path / file) == [name]
    assert sorted(origin_of("base").files) == ["warmth.py", "warmth_base.py"]


def test_one_name_cannot_have_two_codes(tmp_path):
    load_plugin(write(tmp_path / "a"))
    with pytest.raises(ConfigError) as error:
        load_plugin(write(tmp_path / "b", value=2))
    assert "is taken" in str(error.value.__cause__)
    assert resolve("warm")[1].temperature == 1


def test_the_digest_of_the_first_release_is_recognised(tmp_path):
    (tmp_path / "plain.py").write_text(
        '"""Added since."""\nfrom attention import Attention, register\n'
        '@register("plain")\nclass Plain(Attention):\n    scale = 1.0\n'
    )
    load_plugin(tmp_path / "plain.py")
    # What that release gives for this file, with its docstring and without.
    assert earlier_digests("plain")[1:] == ["1d5d1d4039cda0f0", "4ac7d6d53c690f71"]


@pytest.mark.parametrize("path", ["../out.py", "/out.py", "notes.txt"])
def test_a_stored_copy_stays_in_its_folder(path):
    with pytest.raises(ConfigError, match="outside its folder"):
        Origin("x.py", files={path: ""}).encoded_files()
