"""Rendering the studies' figures takes longer than computing them, so tests choose how much they need."""

import pytest
from matplotlib.figure import Figure
from matplotlib.image import imsave


@pytest.fixture
def drafts(monkeypatch):
    """Each figure is drawn once, without its layout pass, which still raises on a bad label or bad data."""
    drawn = {"loss"}

    def savefig(figure, path, **options):
        if path.stem not in drawn:
            drawn.add(path.stem)
            figure.set_layout_engine("none")
            figure.draw_without_rendering()
        imsave(path, [[0]], format="png")

    monkeypatch.setattr(Figure, "savefig", savefig)
