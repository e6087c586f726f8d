"""Select the precision and the memory format of tensors for a device, and convert to them."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from deepscan.errors import SettingsError
from deepscan.models.accelerate import onednn

logger = logging.getLogger(__name__)

#: Devices on which the channels-last format has produced a wrong result in this process.
channels_last_disabled_devices: set[torch.device] = set()


def get_memory_format(device: torch.device) -> torch.memory_format:
    """Return channels-last, which is the fastest format, unless it is unreliable on `device`.

    On MPS, channels-last crashes and produces wrong convolutions.
    """
    if device.type == "mps" or device in channels_last_disabled_devices:
        return torch.contiguous_format
    return torch.channels_last


def to_preferred_memory_format(x: Tensor) -> Tensor:
    """Return the N x C x H x W tensor `x` in the memory format for its device."""
    return x.contiguous(memory_format=get_memory_format(x.device))


def supports_precision(device: torch.device, precision: str) -> bool:
    """Return whether `device` has native instructions for `precision`.

    An emulated precision is slower than float32, so it counts as unsupported.
    """
    if precision == "float32":
        return True
    if device.type == "cpu":
        if precision == "int8":
            return onednn.probe_max_int8_weight() > 0
        return precision == "bfloat16" and onednn.supports_fused_conv(torch.bfloat16)
    if device.type == "cuda" and precision == "bfloat16":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return precision == "float16"


def resolve_precision(requested: str, device: torch.device, model_precisions: Sequence[str]) -> str:
    """Resolve the `precision` setting, and warn if `device` has to emulate the result.

    Args:
        requested: The value of the setting. "auto" selects the first of `model_precisions` that
            `device` supports, and never int8.
        device: The device that runs the model.
        model_precisions: The precisions that the model can run in, in order of preference.

    Raises:
        SettingsError: `requested` is "int8", and the model or the device does not support it.
    """
    if requested == "auto":
        return next(
            precision
            for precision in model_precisions
            if precision != "int8" and supports_precision(device, precision)
        )
    if requested == "int8" and "int8" not in model_precisions:
        raise SettingsError(
            "precision=int8 is for DeepForest's detectors and crowns-v2. Leave precision unset."
        )
    if supports_precision(device, requested):
        return requested
    if requested == "int8":
        raise SettingsError(
            "precision=int8 needs accelerator=cpu, on an Intel or AMD processor with AVX2. "
            "Leave precision unset."
        )
    logger.warning(
        "The device %s has no instructions for precision=%s, so it will be slow. "
        "Leave precision unset.",
        device,
        requested,
    )
    return requested


class PrecisionWrapper(nn.Module):
    """Casts the inputs of `module` to `dtype`, and its outputs back to float32."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.module = module
        self.dtype = dtype

    def forward(self, inputs: object) -> object:
        outputs = self.module(cast_floats(inputs, self.dtype))
        return cast_floats(outputs, torch.float32)


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    """Cast every floating-point tensor in `value` to `dtype`, recursing into lists and dicts.

    Raises:
        FloatingPointError: A float16 tensor that is cast to another dtype contains inf or NaN.
            The caller can then rerun the batch in a wider precision.
    """
    if isinstance(value, Tensor):
        is_cast_from_float16 = value.dtype == torch.float16 and dtype != torch.float16
        if is_cast_from_float16 and not value.isfinite().all():
            raise FloatingPointError("The network overflowed float16.")
        return value.to(dtype) if value.is_floating_point() else value
    if isinstance(value, dict):
        return {key: cast_floats(item, dtype) for key, item in value.items()}
    if isinstance(value, list):
        return [cast_floats(item, dtype) for item in value]
    return value
