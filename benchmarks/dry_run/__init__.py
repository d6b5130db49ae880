"""Runs, builds and lowers the code for a GPU on a machine that has none."""
