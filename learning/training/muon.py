"""Muon: momentum, made nearly orthogonal, for the matrices between hidden layers. AdamW steps all else."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from shardfit.configs.training import OptimizerConfig

_WEIGHT_DECAY = 0.1
_MATRIX_RATE_SCALE = 5.0
# Keller Jordan's polynomial, which takes each singular value towards 1.
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ITERATIONS = 3
_LEAST_NORM = 1e-12
_ADAM_EPS = 1e-8
# The root mean square of a typical step of Adam, as a share of its rate.
_ADAM_STEP = 0.2


class Muon(optim.Optimizer):
    """The Muon optimizer. A parameter is a stack of matrices, as many as its group has `members`."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weights in group["params"]:
                if weights.grad is not None:
                    self._step_one(weights, weights.grad, group)

    def _step_one(self, weights: Tensor, gradient: Tensor, group: Mapping[str, Any]) -> None:
        """Decay one parameter, and move it along its Nesterov momentum, made nearly orthogonal.

        The step is scaled to the size of a typical step of Adam, so that both can use the same rate.
        """
        state = self.state[weights]
        if not state:
            state["momentum"] = torch.zeros_like(weights)
        momentum = state["momentum"].lerp_(gradient, 1 - group["momentum"])
        nesterov = gradient.lerp(momentum, group["momentum"]).unflatten(0, (group["members"], -1))
        size = group["lr"] * _ADAM_STEP * max(nesterov.shape[1:]) ** 0.5
        weights.mul_(1 - group["lr"] * group["weight_decay"])
        weights.sub_(orthogonalized(nesterov).flatten(0, 1), alpha=size)


def orthogonalized(matrices: Tensor) -> Tensor:
    """Make matrices nearly orthogonal, by Newton-Schulz iteration.

    So few iterations leave the weakest directions, which are mostly noise, weak.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    first, third, fifth = _COEFFICIENTS
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + _LEAST_NORM)
    for _ in range(_ITERATIONS):
        gram = matrices @ matrices.mT
        higher_terms = torch.baddbmm(gram, gram, gram, beta=third, alpha=fifth)
        matrices = torch.baddbmm(matrices, higher_terms, matrices, beta=first)
    return matrices


def muon_and_adamw(
    parameters: Sequence[Tensor],
    config: OptimizerConfig,
    rate: float,
    scales: Mapping[Tensor, float],
    matrices: Mapping[Tensor, int],
) -> list[optim.Optimizer]:
    """Build Muon for the `matrices`, and AdamW for the other parameters.

    `matrices` counts the matrices that are stacked in each such parameter. `scales` has factors on the `rate`, and a
    parameter whose factor is not 1 does not decay.
    """
    decay = _WEIGHT_DECAY if config.weight_decay is None else config.weight_decay

    def group(own: list[Tensor], scale: float, **options: Any) -> dict[str, Any]:
        """Make a parameter group whose learning rate is `scale` times the scheduled one."""
        return {"params": own, "base_rate": rate, "rate_scale": scale, **options}

    others = {each: scales.get(each, 1.0) for each in parameters if each not in matrices}
    by_adamw = [
        group([each for each in others if others[each] == scale], scale, weight_decay=decay if scale == 1 else 0)
        for scale in sorted(set(others.values()))
    ]
    by_muon = [group([each], _MATRIX_RATE_SCALE, members=matrices[each]) for each in parameters if each in matrices]
    optimizers: list[optim.Optimizer] = []
    if by_adamw:
        optimizers.append(optim.AdamW(by_adamw, rate, config.betas, config.eps or _ADAM_EPS, fused=True))
    if by_muon:
        optimizers.append(Muon(by_muon, {"lr": rate, "momentum": config.betas[0], "weight_decay": decay}))
    return optimizers
