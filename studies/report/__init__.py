"""Compares the runs of a sweep, finished or not."""

from studies.report.report import Report, write_report

__all__ = ["Report", "write_report"]
