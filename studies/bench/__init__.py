"""Speed and memory of attentions on this machine."""

from studies.bench.instruments import peak_bytes, seconds
from studies.bench.study import Bench, run_bench

__all__ = ["Bench", "peak_bytes", "run_bench", "seconds"]
