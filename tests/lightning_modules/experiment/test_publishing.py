import json

import pytest

from lightning_modules.experiment.publishing import WRITTEN, publishing


def publish(folder, **files):
    with publishing(folder, keep_earlier=False) as draft:
        for name, text in files.items():
            (draft.path / name).write_text(text)


def texts(folder):
    return sorted(path.read_text() for path in folder.glob("[!.]*"))


def test_only_its_own_files_are_replaced_or_removed(tmp_path):
    (tmp_path / "a").write_text("mine, in the way")
    (tmp_path / "z").write_text("mine")
    publish(tmp_path, a="1", b="2", c="3", d="4")
    (tmp_path / "c").write_text("edited")
    (tmp_path / "d").write_text("edited, in the way")
    publish(tmp_path, a="5", d="6")
    assert texts(tmp_path) == ["5", "6", "edited", "edited, in the way", "mine", "mine, in the way"]


def test_a_command_that_fails_leaves_the_earlier_files(tmp_path):
    publish(tmp_path, a="1", b="2")
    with pytest.raises(TypeError):
        publish(tmp_path, a="3", b=None)
    with publishing(tmp_path, keep_earlier=False) as draft, draft.drawing("b"):
        raise ValueError
    assert texts(tmp_path) == ["1", "2"]


def test_a_strangers_list_removes_nothing_outside_the_folder(tmp_path):
    publish(tmp_path, outside="1")
    listed = json.loads((tmp_path / WRITTEN).read_text())
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / WRITTEN).write_text(json.dumps({"../outside": listed["outside"]}))
    publish(tmp_path / "in", a="2")
    assert (tmp_path / "outside").read_text() == "1"


def test_nothing_is_written_through_a_link_to_another_folder(tmp_path):
    for name in ("in", "out"):
        (tmp_path / name).mkdir()
    (tmp_path / "in/tables").symlink_to(tmp_path / "out")
    with publishing(tmp_path / "in") as draft:
        (draft.path / "tables").mkdir()
        (draft.path / "tables/a").write_text("1")
    assert texts(tmp_path / "out") == []
