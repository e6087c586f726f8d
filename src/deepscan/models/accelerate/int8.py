"""Static post-training quantization of a fused network to 8-bit integers.

Activation ranges are calibrated on synthetic images, so a window's result depends only on the
weights and on that window. They calibrate as well as a sample of the real imagery does.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepscan.models.accelerate import onednn
from deepscan.models.accelerate.fusion import FusedConv
from deepscan.models.accelerate.tensor_formats import to_preferred_memory_format
from deepscan.models.preprocessing import apply_binomial_blur


@dataclass
class _ActivationStatistics:
    """The values that one `FusedConv` received and returned during calibration."""

    #: The minimum and maximum of its "input", "residual" and "output", widened to include 0.
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    #: The sum of each input channel over `cell_count` cells.
    input_sum: Tensor = field(default_factory=lambda: torch.zeros(()))
    cell_count: int = 0

    def record_inputs(self, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        """Record the arguments, as a pre-hook: the layer may overwrite its residual."""
        for role, values in zip(("input", "residual"), inputs, strict=False):
            if values is not None:
                self._update_range(role, values)
        cells = inputs[0].permute(0, 2, 3, 1).flatten(0, 2)
        self.input_sum = self.input_sum + cells.sum(dim=0)
        self.cell_count += len(cells)

    def record_output(self, _layer: nn.Module, _inputs: object, output: Tensor) -> None:
        """Record the result, as a forward hook."""
        self._update_range("output", output)

    def _update_range(self, role: str, values: Tensor) -> None:
        low, high = self.ranges.get(role, (0.0, 0.0))
        minimum, maximum = values.permute(0, 2, 3, 1).aminmax()
        self.ranges[role] = min(low, float(minimum)), max(high, float(maximum))


@torch.no_grad()
def quantize_network(
    network: nn.Module,
    quantize_output: Mapping[nn.Module, bool],
    shared_range: Sequence[tuple[nn.Module, str]] = (),
) -> None:
    """Calibrate `network`, and replace `FusedConv` layers with `Int8Conv` layers in place.

    Args:
        network: A fused float32 network on the CPU that takes N x 3 x H x W images in 0 to 1. Any
            `nn.MaxPool2d` in it must be that of a ResNet's stem.
        quantize_output: The layers to replace. The value is true if the layer is to return uint8,
            which every consumer of its output must then accept, and false for float32.
        shared_range: Pairs of a layer and "input" or "output", which all get one quantization.
    """
    statistics = _calibrate(network)
    # A uint8 tensor passes between consecutive layers without requantization.
    for module in network.modules():
        if isinstance(module, nn.Sequential):
            for producer, consumer in pairwise(module):
                if producer in statistics and consumer in statistics:
                    statistics[consumer].ranges["input"] = statistics[producer].ranges["output"]
    limits = [limit for conv, role in shared_range for limit in statistics[conv].ranges[role]]
    for conv, role in shared_range:
        statistics[conv].ranges[role] = min(limits), max(limits)

    for name, layer in list(network.named_modules()):
        if layer in statistics and layer in quantize_output:
            network.set_submodule(name, Int8Conv(layer, statistics[layer], quantize_output[layer]))
        elif isinstance(layer, nn.MaxPool2d):
            network.set_submodule(name, _Uint8MaxPool())


def _calibrate(network: nn.Module) -> dict[nn.Module, _ActivationStatistics]:
    """Run `network` on the calibration images. Return statistics for each `FusedConv` that ran."""
    statistics: dict[nn.Module, _ActivationStatistics] = {}
    hooks = []
    for layer in network.modules():
        if isinstance(layer, FusedConv):
            statistics[layer] = _ActivationStatistics()
            hooks.append(layer.register_forward_pre_hook(statistics[layer].record_inputs))
            hooks.append(layer.register_forward_hook(statistics[layer].record_output))
    network(_generate_calibration_images())
    for hook in hooks:
        hook.remove()
    return {layer: recorded for layer, recorded in statistics.items() if recorded.cell_count}


def _generate_calibration_images(image_count: int = 6, size: int = 96) -> Tensor:
    """Return `image_count` x 3 x `size` x `size` deterministic images in 0 to 1.

    They show overlapping discs of many sizes with shadows (a dead leaves model), which have the
    edges and contrasts of aerial imagery. Each image has more noise than the previous one.
    """
    rng = np.random.default_rng(0)
    y, x = np.indices((size, size))
    images = []
    for index in range(image_count):
        brightness = rng.uniform(0.15, 0.75)
        image = np.full((3, size, size), brightness)
        for radius in np.sort(1.5 / rng.uniform(0.04, 1, 120))[::-1]:
            center_x, center_y = rng.uniform(0, size, 2)
            color = brightness * np.exp(rng.normal(0, 0.45) + rng.normal(0, 0.14, 3))
            shadow = np.hypot(x - center_x - radius / 2, y - center_y - radius / 2) < radius
            disc = np.hypot(x - center_x, y - center_y) < radius
            image[:, shadow] *= 0.6
            image[:, disc] = color.clip(0, 1)[:, None]
        noise = np.exp(rng.normal(0, 0.3 * index / image_count, (size, size)))
        images.append(image * noise)
    return apply_binomial_blur(torch.from_numpy(np.array(images, np.float32))).clamp_(0, 1)


class _Uint8MaxPool(nn.Module):
    """ResNet's 3 x 3 max pooling with stride 2, which torch does not implement for uint8."""

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        x = x[:, :-2:2].maximum(x[:, 1:-1:2]).maximum(x[:, 2::2])
        x = x[:, :, :-2:2].maximum(x[:, :, 1:-1:2]).maximum(x[:, :, 2::2])
        return x.permute(0, 3, 1, 2)


class Int8Conv(nn.Module):
    """A `FusedConv` with symmetric per-filter int8 weights and uint8 activations.

    It takes floats, or uint8 values that are quantized to its calibrated input range. It returns
    uint8 if `quantize_output` is true, and otherwise float32.
    """

    def __init__(
        self, conv: FusedConv, statistics: _ActivationStatistics, quantize_output: bool
    ) -> None:
        super().__init__()
        self.quantization = {
            role: _compute_quantization_params(low, high)
            for role, (low, high) in statistics.ranges.items()
        }
        weight = conv.weight.float()
        max_magnitudes = weight.abs().amax(dim=(1, 2, 3)).clamp(min=1e-12)
        self.weight_scales = max_magnitudes / onednn.probe_max_int8_weight()
        filter_scales = self.weight_scales.view(-1, 1, 1, 1)
        self.weight = (weight / filter_scales).round().to(torch.int8)
        # Bias correction: rounding the weights shifts each output channel's mean, which is most of
        # the quantization error.
        rounding_error = weight - self.weight * filter_scales
        input_mean = statistics.input_sum / statistics.cell_count
        self.bias = conv.bias.float() + rounding_error.sum(dim=(2, 3)) @ input_mean
        self.geometry = conv.geometry
        self.activation = conv.activation
        self.output_params = self.quantization["output"] if quantize_output else None
        self._packed_weights = onednn.PackedWeightCache()

    def convert_input(self, x: Tensor) -> Tensor:
        """Quantize `x` to uint8, unless it already is."""
        if x.dtype == torch.uint8:
            return x
        scale, zero_point = self.quantization["input"]
        # `byte` truncates, so adding 0.5 rounds to the nearest integer.
        shifted = torch.add(torch.tensor(zero_point + 0.5), x.float(), alpha=1 / scale)
        return shifted.clamp_(0, 255).byte()

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Convolve the N x C x H x W tensor `x`. A float `residual` is added after the kernel."""
        x = to_preferred_memory_format(self.convert_input(x))
        input_params, scales = self.quantization["input"], self.weight_scales
        pack = partial(
            onednn.pack_int8_weight, self.weight, scales, self.geometry, x.shape, input_params
        )
        weight = self._packed_weights.get_or_pack(x.shape, pack), scales
        operands = (x, input_params), weight, self.bias, self.geometry, self.activation
        if residual is not None and residual.dtype == torch.uint8:
            quantized_residual = residual, self.quantization["residual"]
            return onednn.apply_int8_conv(*operands, quantized_residual, self.output_params)
        y = onednn.apply_int8_conv(*operands, None, self.output_params)
        return y if residual is None else y.add_(residual)


def _compute_quantization_params(low: float, high: float) -> onednn.QuantizationParams:
    """Return the quantization that maps the range from `low` to `high` onto 0 to 255."""
    scale = max(high - low, 1e-6) / 255
    return onednn.QuantizationParams(scale, zero_point=round(-low / scale))
