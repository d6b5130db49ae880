"""Muon (Jordan et al., 2024) for the matrices inside blocks, and AdamW for the rest, as one optimizer."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from attention import Attention, require
from attention.training import ParameterSettings
from lightning_modules.distributed.owners import by_owners
from lightning_modules.distributed.shards import local

# Matrices of one shape are orthogonalised together, up to this many values at once.
BATCH_VALUES = 2**25
# AdamW's learning rate, for each choice of optimizer.
DEFAULT_LR = {"muon": 0.015, "adamw": 0.004}


@dataclass(frozen=True)
class OptimizerSettings:
    """The optimizer.

    Args:
        name: `muon` gives the blocks' matrices to Muon and the rest to AdamW. `adamw` gives it everything.
        lr: AdamW's peak learning rate. By default 0.015 beside Muon, and 0.004 alone.
        muon_lr: Muon's peak learning rate.
        weight_decay: Decoupled weight decay, on the blocks' matrices only.
        betas: AdamW's two decay rates.
        momentum: Muon's momentum.
    """

    name: Literal["muon", "adamw"] = "muon"
    lr: float | None = None
    muon_lr: float = 0.02
    weight_decay: float = 0.01
    betas: tuple[float, float] = (0.9, 0.95)
    momentum: float = 0.9

    def __post_init__(self) -> None:
        require(self.name in ("muon", "adamw"), f"Unknown optimizer {self.name!r}. Choose muon or adamw.")
        for name in ("lr", "muon_lr", "weight_decay"):
            value = getattr(self, name) or 0
            require(0 <= value < math.inf, f"`model.optimizer.{name}` must be 0 or more, not {value}.")
        require(
            all(0 <= rate < 1 for rate in (*self.betas, self.momentum)),
            "`model.optimizer.betas` and `model.optimizer.momentum` must be at least 0 and below 1.",
        )
        object.__setattr__(self, "betas", tuple(self.betas))  # A config has a list.

    @property
    def adamw_lr(self) -> float:
        """`lr`, or its default."""
        return DEFAULT_LR[self.name] if self.lr is None else self.lr

    @property
    def has_default_rates(self) -> bool:
        """Whether any rate in use is still the one for a small model trained from scratch."""
        muon = self.name == "muon" and self.muon_lr == OptimizerSettings.muon_lr
        return muon or self.adamw_lr == DEFAULT_LR[self.name]


def matrices_of(network: nn.Module) -> set[Tensor]:
    """The weights of `nn.Linear` layers, and the stacks of matrices that attentions declare."""
    found: set[Tensor] = set()
    for module in network.modules():
        if isinstance(module, nn.Linear):
            found.add(module.weight)
        elif isinstance(module, Attention):
            found.update(p for name, p in module.named_parameters() if name in module.matrix_stacks)
    return found


def settings_of(network: nn.Module) -> dict[Tensor, ParameterSettings]:
    """The parameters for which an attention has asked for other settings than the usual ones."""
    return {
        module.get_parameter(name): settings
        for module in network.modules()
        if isinstance(module, Attention)
        for name, settings in module.parameter_settings.items()
        if settings != ParameterSettings()
    }


def apply_settings(
    optimizer: torch.optim.Optimizer, network: nn.Module, adamw_lr: float | None = None
) -> None:
    """Move the parameters that have settings of their own to further groups of any new optimizer.

    Args:
        adamw_lr: The rate of a matrix that is kept from Muon.
    """
    chosen = settings_of(network)
    for group in list(optimizer.param_groups):
        moving = defaultdict(list)
        for p in group["params"]:
            moving[chosen.get(p)].append(p)
        group["params"] = moving.pop(None, [])
        for settings, parameters in moving.items():
            assert settings is not None
            own = {key: value for key, value in group.items() if key != "peak_lr"}
            if own.get("muon") and not settings.muon:
                own.update(muon=False, lr=adamw_lr)
            if not settings.weight_decay:
                own["weight_decay"] = 0.0
            optimizer.add_param_group(own | {"params": parameters, "lr": own["lr"] * settings.lr_factor})


class MuonAdamW(torch.optim.Optimizer):
    """A group for the matrices and one for the rest, each in the network's order on any number of devices.

    torch's own Muon takes neither stacks nor shards, and works in bf16, which is slow on most CPUs.
    Parameters that an attention has configured follow in groups of their own.

    Args:
        others: Parameters outside the network, such as a subclass's own. They form the last group, for AdamW.
        ranks: The processes that take each step together, with the same gradients or shards of them. Each
            matrix is orthogonalised by one of them.
    """

    ranks = 1  # A copy of an optimizer keeps only torch's own attributes.

    def __init__(
        self, network: nn.Module, settings: OptimizerSettings, others: Iterable[Tensor] = (), ranks: int = 1
    ) -> None:
        self.ranks = ranks
        matrices, muon = matrices_of(network), settings.name == "muon"
        trained = [p for p in network.parameters() if p.requires_grad and p.numel()]
        groups: list[dict[str, Any]] = [
            {
                "params": [p for p in trained if p in matrices],
                "muon": muon,
                "lr": settings.muon_lr if muon else settings.adamw_lr,
                "weight_decay": settings.weight_decay,
            },
            {"params": [p for p in trained if p not in matrices]},
        ]
        defaults = {"muon": False, "lr": settings.adamw_lr, "weight_decay": 0.0}
        super().__init__(groups, defaults | {"betas": settings.betas, "momentum": settings.momentum})
        apply_settings(self, network, settings.adamw_lr)
        if others := [p for p in others if p.requires_grad]:
            self.add_param_group({"params": others})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Parameters that are in a group already move to the new one."""
        given = param_group["params"]
        moved = [given] if isinstance(given, Tensor) else list(given)
        leaving = set(moved)
        for group in self.param_groups:
            group["params"] = [p for p in group["params"] if p not in leaving]
        rate = param_group.get("lr", self.defaults["lr"])
        super().add_param_group({"peak_lr": rate, "lr_factor": 1.0} | param_group | {"params": moved})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A group that the checkpoint lacks starts anew."""
        stored = state_dict["param_groups"]
        added = self.state_dict()["param_groups"][len(stored) :]
        super().load_state_dict(state_dict | {"param_groups": [*stored, *added]})

    def set_rates(self, factor: float) -> None:
        """Set each learning rate to this share of its peak.

        As with torch's chainable schedulers, a rate that was changed from outside moves the peak with it.
        """
        for group in self.param_groups:
            if (earlier := group.get("lr_factor")) and group["lr"] != earlier * group["peak_lr"]:
                group["peak_lr"] = group["lr"] / earlier
            group.update(lr=factor * group["peak_lr"], lr_factor=factor)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                if parameters := [p for p in group["params"] if p.grad is not None]:
                    (self._muon if group["muon"] else self._adamw)(parameters, group)
        return loss

    def _adamw(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        for p in parameters:
            state = self.state[p]
            if not state:
                state.update(
                    step=torch.zeros(()), exp_avg=torch.zeros_like(p), exp_avg_sq=torch.zeros_like(p)
                )
            # The fused kernel counts on the device, where a loaded checkpoint does not put the count.
            state["step"] = state["step"].to(p.device, torch.float32)
        adamw(
            [local(p) for p in parameters],
            gradients(parameters),
            self._local_state(parameters, "exp_avg"),
            self._local_state(parameters, "exp_avg_sq"),
            [],
            self._local_state(parameters, "step"),
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )

    def _muon(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        by_shape, done = defaultdict(list), 0
        for p in parameters:
            by_shape[p.shape, isinstance(p, DTensor)].append(p)
        for (shape, sharded), alike in by_shape.items():
            # A shard's singular vectors are not the matrix's, so its owner needs the whole.
            shared, count = sharded or self.ranks > 1, max(BATCH_VALUES // shape.numel(), 1) * self.ranks
            rate = group["lr"] * max(1, shape[-2] / shape[-1]) ** 0.5
            for start in range(0, len(alike), count):
                batch = alike[start : start + count]
                directions = [self._nesterov(p, group["momentum"]) for p in batch]
                updates = (
                    by_owners(orthogonalize, directions, done)
                    if shared
                    else orthogonalize(torch.stack(directions))
                )
                done += len(batch)
                for p, update in zip(batch, updates, strict=True):
                    local(p).mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=rate)

    def _nesterov(self, parameter: Tensor, momentum: float) -> Tensor:
        state, gradient = self.state[parameter], parameter.grad
        assert gradient is not None
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        return gradient.lerp(state["momentum_buffer"].lerp_(gradient, 1 - momentum), momentum)

    def _local_state(self, parameters: list[Tensor], key: str) -> list[Tensor]:
        return [local(self.state[p][key]) for p in parameters]


def gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    """This rank's part of each gradient that exists."""
    return [local(p.grad) for p in parameters if p.grad is not None]


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each `[..., rows, columns]` near 1, by five Newton-Schulz steps."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.flatten(0, -3)
    x = x.mT if tall else x
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return (x.mT if tall else x).to(matrices.dtype).reshape(matrices.shape)
