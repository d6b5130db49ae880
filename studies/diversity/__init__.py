"""How much the heads of a layer differ (after O'Neill et al., arXiv 2601.11471)."""

from studies.diversity.callback import HeadDiversity
from studies.diversity.measure import Diversity, activation_grams, diversity_of, weight_grams
from studies.diversity.study import measure_models

__all__ = ["Diversity", "HeadDiversity", "activation_grams", "diversity_of", "measure_models", "weight_grams"]
