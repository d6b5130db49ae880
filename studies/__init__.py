"""Studies built on trained models."""

from studies.conformance import check_attention

__all__ = ["check_attention"]
