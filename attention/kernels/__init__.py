"""Attention kernels behind one interface, each beside the eager reference that it is tested against."""

from attention.kernels.interface import Backend, LogitChange, Parts, ScoreMod, Task, Updates
from attention.kernels.kernel import Kernel
from attention.kernels.mask import Mask
from attention.kernels.registry import BACKENDS, register_kernel
from attention.kernels.selection import KernelChoice, choose_kernel

__all__ = [
    "BACKENDS",
    "Backend",
    "Kernel",
    "KernelChoice",
    "LogitChange",
    "Mask",
    "Parts",
    "ScoreMod",
    "Task",
    "Updates",
    "choose_kernel",
    "register_kernel",
]
