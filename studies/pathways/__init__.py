"""Where a model's sense of being right comes from (after Luo et al., arXiv 2601.07422)."""

from studies.pathways.settings import EXPERIMENTS, Settings
from studies.pathways.study import run_pathways

__all__ = ["EXPERIMENTS", "Settings", "run_pathways"]
