"""Attention kernels behind one interface, each tested against its operation's reference."""

from attention.kernels.interface import Backend, Task
from attention.kernels.kernel import Kernel
from attention.kernels.registry import BACKENDS, register_kernel
from attention.kernels.selection import KernelChoice, choose_kernel
from attention.operations.mask import Mask
from attention.operations.recurrence import Updates
from attention.operations.softmax import LogitChange, Parts, ScoreMod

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
