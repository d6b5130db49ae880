"""Rendering a run's figures takes longer than a tiny run, so tests leave them empty unless they ask."""

from pathlib import Path

from matplotlib.figure import Figure

UNRENDERED = {"loss", "layer_errors"}
_savefig = Figure.savefig


def savefig(figure, path, **options):
    if isinstance(path, Path) and path.stem in UNRENDERED:
        path.touch()
    else:
        _savefig(figure, path, **options)


Figure.savefig = savefig
