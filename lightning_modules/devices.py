"""What this machine computes on by default."""

import torch


def best_device() -> str:
    """Never Apple's MPS, which has no float64 for the metrics."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def device_count(devices: list[int] | str | int) -> int | None:
    """How many `trainer.devices` asks for on each node. None for all that are there."""
    return len(devices) if isinstance(devices, list) else int(devices) if str(devices).isdigit() else None


def gpu_has_bf16() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
