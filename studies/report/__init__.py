"""Compares the runs of a sweep, finished or not, or runs that were made separately."""
