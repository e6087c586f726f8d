"""The Muon optimizer, which orthogonalizes the update of each weight matrix.

On small, noisy batches it converges in fewer steps than AdamW. `torch.optim.Muon` accepts only 2-D
parameters, and Lightning's automatic optimization steps only one optimizer.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from deepscan.models.accelerate.tensor_formats import supports_precision

_MOMENTUM = 0.95
#: Keller Jordan's quintic, which brings every singular value close to 1 in five iterations.
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5
#: The root mean square of a typical AdamW update, so that one learning rate suits both optimizers.
_ADAMW_UPDATE_RMS = 0.2
#: Weights with fewer input or output channels than this are updated by AdamW.
_MIN_CHANNELS = 16


class Muon(torch.optim.AdamW):
    """Muon for the layers that mix many channels, and AdamW for the other parameters."""

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    is_matrix = weight.ndim > 1 and min(weight.shape[:2]) >= _MIN_CHANNELS
                    if is_matrix and weight.grad is not None:
                        weight.mul_(1 - group["lr"] * group["weight_decay"])
                        weight.sub_(self._compute_update(weight, weight.grad), alpha=group["lr"])
                        weight.grad = None  # AdamW skips parameters without a gradient.
        super().step()
        return loss

    def _compute_update(self, weight: Tensor, gradient: Tensor) -> Tensor:
        state = self.state[weight]
        if not state:
            # AdamW expects a `step` in every state that it loads.
            state.update(momentum=torch.zeros_like(weight), step=torch.tensor(0.0))
        momentum = state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        matrix = gradient.lerp(momentum, _MOMENTUM).flatten(1)
        scale = _ADAMW_UPDATE_RMS * max(matrix.shape) ** 0.5
        return _compute_polar_factor(matrix).reshape(weight.shape) * scale


def _compute_polar_factor(matrix: Tensor) -> Tensor:
    """Approximate the nearest semi-orthogonal matrix by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return _compute_polar_factor(matrix.T).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    dtype = torch.bfloat16 if supports_precision(matrix.device, "bfloat16") else torch.float32
    x = (matrix / matrix.norm().clamp(min=1e-12)).to(dtype)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.float()
