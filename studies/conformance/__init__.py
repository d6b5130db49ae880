"""Tests an attention against the plugin contract."""

from studies.conformance.report import Facts, Report, Result
from studies.conformance.suite import SHAPE, check_attention

__all__ = ["SHAPE", "Facts", "Report", "Result", "check_attention"]
