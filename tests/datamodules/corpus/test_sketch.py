import pytest

from datamodules.corpus import sketch
from datamodules.corpus.sketch import Sketch
from tests.fixtures.store import text


@pytest.mark.parametrize("kept", [2**16, 2**12])
@pytest.mark.parametrize("seen", [0, 10, 50, 100])
def test_the_share_that_was_seen_is_found_from_below(prepared, write, monkeypatch, kept, seen):
    monkeypatch.setattr(sketch, "KEPT_PHRASES", kept)
    known = prepared(write("train.txt", text(0, 400)), validation=write("valid.txt", text(9, 2)))
    asked = prepared(
        write("other.txt", text(8, 2)), validation=write("asked.txt", text(0, seen) + text(1, 100 - seen))
    )
    found = Sketch().including(known.prepared.train)
    assert len(found.hashes) <= kept
    assert 0.5 * seen <= 100 * found.share_of(asked.prepared.validation) <= 1.15 * seen
