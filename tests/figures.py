"""Rendering a run's figures takes longer than a tiny run, so tests leave them empty unless they ask."""

import re
from pathlib import Path

from matplotlib.figure import Figure

UNRENDERED = "loss|layer_errors"
_savefig = Figure.savefig


def savefig(figure, path, **options):
    if isinstance(path, Path) and re.fullmatch(UNRENDERED, path.stem):
        path.touch()
    else:
        _savefig(figure, path, **options)


Figure.savefig = savefig
