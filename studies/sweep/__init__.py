"""Sweeps: a file of arms, axes and seeds, to runs that can be compared fairly."""
