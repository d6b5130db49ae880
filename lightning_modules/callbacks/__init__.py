"""Callbacks that log, show and save a run."""
