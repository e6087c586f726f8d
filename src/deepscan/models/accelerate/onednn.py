"""Convolutions that use the oneDNN kernels of an x86 CPU.

The fused operators compute a convolution, a residual sum and an activation in one kernel. They are
private to torch, so each one is probed against a reference implementation before it is used.
"""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepscan.cache_keys import CacheKey
from deepscan.errors import get_first_line

logger = logging.getLogger(__name__)

_MAX_INT8_WEIGHT = 127
#: The largest weight for which the sum of two uint8 x int8 products cannot overflow 16 bits.
_MAX_REDUCED_RANGE_WEIGHT = 63
#: The maximum number of packed copies of one layer's weights, for any number of input shapes.
_MAX_PACKED_LAYOUTS = 4
#: The keys are oneDNN's names for its post-operations.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda y: y,
    "relu": Tensor.relu_,
    "gelu": F.gelu,
    "swish": lambda y: F.silu(y, inplace=True),
}


class ConvGeometry(NamedTuple):
    """The arguments of `F.conv2d` that follow `bias`, in the same order."""

    stride: Sequence[int] = (1, 1)
    padding: Sequence[int] = (1, 1)
    dilation: Sequence[int] = (1, 1)
    groups: int = 1


class QuantizationParams(NamedTuple):
    """An affine uint8 quantization: `real_value = scale * (uint8_value - zero_point)`."""

    scale: float
    zero_point: int


#: The convolution on which the operators are probed.
_PROBE_GEOMETRY = ConvGeometry(stride=(2, 2))
_PROBE_INPUT_SHAPE = (1, 16, 8, 8)
_PROBE_WEIGHT_SHAPE = (16, 16, 3, 3)
_PROBE_BIAS_SHAPE = (16,)
_PROBE_OUTPUT_SHAPE = (1, 16, 4, 4)


def has_onednn() -> bool:
    """Return whether torch has oneDNN, and the CPU has the AVX2 or AVX-512 that it needs."""
    capability = torch.backends.cpu.get_cpu_capability()
    return torch.backends.mkldnn.is_available() and capability in ("AVX2", "AVX512")


def apply_reference_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    geometry: ConvGeometry,
    activation: str,
    residual: Tensor | None,
) -> Tensor:
    """Compute `activation(conv2d(x) + residual)` with torch's public operators, on any device.

    Args:
        x: N x C x H x W input.
        weight: The filters, as for `F.conv2d`.
        bias: One value for each output channel.
        geometry: The stride, padding, dilation and groups.
        activation: "relu", "gelu", "swish" or "none".
        residual: A tensor of the output's shape, or `None`.
    """
    y = torch.conv2d(x, weight, bias, *geometry)
    if residual is not None:
        y.add_(residual)
    return _ACTIVATIONS[activation](y)


def pack_weight(weight: Tensor, geometry: ConvGeometry, input_shape: torch.Size) -> Tensor:
    """Reorder `weight` into the layout that oneDNN prefers for inputs of `input_shape`."""
    stride, padding, dilation, groups = geometry
    return torch.ops.mkldnn._reorder_convolution_weight(
        weight, padding, stride, dilation, groups, input_shape
    )


class PackedWeightCache:
    """One layer's packed weights, for each input shape and thread count.

    oneDNN reorders weights of any other layout on every call, which can take forty times as long
    as the convolution.
    """

    def __init__(self) -> None:
        self._by_input: dict[tuple[torch.Size, int], Tensor] = {}
        self._by_layout: dict[bytes, Tensor] = {}

    def get_or_pack(self, input_shape: torch.Size, pack: Callable[[], Tensor]) -> Tensor:
        """Return the packed weights for `input_shape`, calling `pack` on a cache miss.

        Inputs that need the same layout share one copy. Once `_MAX_PACKED_LAYOUTS` layouts are
        stored, an input that needs another gets the first.
        """
        key = input_shape, torch.get_num_threads()
        if key not in self._by_input:
            packed_weight = pack()
            descriptor = torch.ops.mkldnn._get_mkldnn_serialized_md(packed_weight).numpy()
            # Each field takes eight bytes. The upper four of a 32-bit field are uninitialized.
            layout = descriptor.view("u4")[::2].tobytes()
            if len(self._by_layout) < _MAX_PACKED_LAYOUTS:
                self._by_layout.setdefault(layout, packed_weight)
            first_packed_weight = next(iter(self._by_layout.values()))
            self._by_input[key] = self._by_layout.get(layout, first_packed_weight)
        return self._by_input[key]


def apply_fused_conv(
    x: Tensor,
    packed_weight: Tensor,
    bias: Tensor,
    geometry: ConvGeometry,
    activation: str,
    residual: Tensor | None,
) -> Tensor:
    """Compute `apply_reference_conv` in one kernel, with the weights from `pack_weight`.

    If `residual` is given, the result overwrites it, and `activation` must be "relu" or "none".
    """
    stride, padding, dilation, groups = geometry
    operands = x, packed_weight, bias, padding, stride, dilation, groups
    if residual is None:
        algorithm = "none" if activation == "gelu" else ""  # Exact GELU, without approximation.
        return torch.ops.mkldnn._convolution_pointwise(*operands, activation, [], algorithm)
    unary_operation = None if activation == "none" else activation
    return torch.ops.mkldnn._convolution_pointwise_.binary(
        residual, *operands, "add", 1.0, unary_operation, [], ""
    )


def pack_int8_weight(
    weight: Tensor,
    weight_scales: Tensor,
    geometry: ConvGeometry,
    input_shape: torch.Size,
    input_params: QuantizationParams,
) -> Tensor:
    """Reorder an int8 `weight`, with one scale for each filter, for uint8 inputs."""
    return torch.ops.onednn.qconv_prepack(
        weight, weight_scales, *input_params, *geometry, input_shape
    )


def apply_int8_conv(
    x: tuple[Tensor, QuantizationParams],
    weight: tuple[Tensor, Tensor],
    bias: Tensor,
    geometry: ConvGeometry,
    activation: str,
    residual: tuple[Tensor, QuantizationParams] | None = None,
    output_params: QuantizationParams | None = None,
) -> Tensor:
    """Compute `apply_fused_conv` on quantized tensors.

    Args:
        x: The N x C x H x W uint8 input, and its quantization.
        weight: The result of `pack_int8_weight`, and the scale of each filter.
        bias: One float32 value for each output channel.
        geometry: The stride, padding, dilation and groups.
        activation: As for `apply_reference_conv`.
        residual: A uint8 tensor of the output's shape, which is overwritten, and its quantization.
        output_params: The quantization of the uint8 output. `None` returns float32.
    """
    input_values, input_params = x
    weight_zero_points = torch.zeros(len(bias), dtype=torch.long)
    operands = input_values, *input_params, *weight, weight_zero_points
    # The scale, zero point and dtype of the output.
    output_format = (1.0, 0, torch.float32) if output_params is None else (*output_params, None)
    options = bias, *geometry, *output_format
    if residual is None:
        return torch.ops.onednn.qconv_pointwise(*operands, *options, activation, [], "")
    residual_values, residual_params = residual
    return torch.ops.onednn.qconv2d_pointwise.binary(
        *operands, residual_values, *options, *residual_params, "sum", 1.0, activation, [], ""
    )


@cache
def supports_fused_conv(dtype: torch.dtype) -> bool:
    """Return whether this CPU has instructions for `dtype`, and `apply_fused_conv` is correct."""
    if dtype not in (torch.float32, torch.bfloat16):
        return False
    return _run_probe(partial(_probe_fused_conv, dtype), str(dtype).removeprefix("torch."))


@cache
def probe_max_int8_weight() -> int:
    """Return the largest usable int8 weight on this CPU, or 0 if `apply_int8_conv` fails."""
    if not _run_probe(_probe_int8_conv, "int8"):
        return 0
    # Without VNNI, the multiply instruction saturates the sum of each pair of products to 16 bits.
    max_input = _make_probe_tensor(_PROBE_INPUT_SHAPE).fill_(255)
    max_weight = torch.full(_PROBE_WEIGHT_SHAPE, _MAX_INT8_WEIGHT)
    actual, expected = _compute_int8_and_reference(max_input, max_weight, "relu")
    if torch.allclose(actual, expected, rtol=0.01):
        return _MAX_INT8_WEIGHT
    return _MAX_REDUCED_RANGE_WEIGHT


def _run_probe(probe: Callable[[], bool], precision: str) -> bool:
    """Return the result of `probe`, or log a warning and return false if it raises."""
    try:
        with torch.autocast("cpu", enabled=False):
            return has_onednn() and probe()
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        logger.warning(
            "The fused %s kernel does not work in torch %s (%s), so slower layers are used.",
            precision,
            torch.__version__,
            get_first_line(error),
        )
        return False


def _probe_fused_conv(dtype: torch.dtype) -> bool:
    """Return false if the CPU lacks `dtype`. Raise if a kernel fails or its result is wrong."""
    if dtype == torch.bfloat16:
        has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
        if not (has_avx512 and torch.cpu._is_avx512_bf16_supported()):
            return False
    x = _make_probe_tensor(_PROBE_INPUT_SHAPE).to(dtype)
    weight = _make_probe_tensor(_PROBE_WEIGHT_SHAPE).to(dtype)
    bias = _make_probe_tensor(_PROBE_BIAS_SHAPE).to(dtype)
    probe_residual = _make_probe_tensor(_PROBE_OUTPUT_SHAPE).to(dtype)
    # The cache uses a private operator too, so the probe goes through it.
    pack = partial(pack_weight, weight, _PROBE_GEOMETRY, x.shape)
    packed_weight = PackedWeightCache().get_or_pack(x.shape, pack)
    for activation, residual in (
        ("gelu", None),
        ("swish", None),
        ("relu", None),
        ("none", probe_residual),
        ("relu", probe_residual),
    ):
        expected = apply_reference_conv(x, weight, bias, _PROBE_GEOMETRY, activation, residual)
        residual_copy = None if residual is None else residual.clone()
        actual = apply_fused_conv(
            x, packed_weight, bias, _PROBE_GEOMETRY, activation, residual_copy
        )
        _require_close(actual, expected)
    return True


def _probe_int8_conv() -> bool:
    """Return true, or raise if a kernel fails or its result is wrong."""
    x = _make_probe_tensor(_PROBE_INPUT_SHAPE).abs() * 255
    weight = _make_probe_tensor(_PROBE_WEIGHT_SHAPE) * _MAX_REDUCED_RANGE_WEIGHT
    probe_residual = (_make_probe_tensor(_PROBE_OUTPUT_SHAPE).abs() * 255).floor()
    for activation, residual in (("relu", None), ("relu", probe_residual), ("swish", None)):
        _require_close(*_compute_int8_and_reference(x, weight, activation, residual))
    return True


def _compute_int8_and_reference(
    x: Tensor, weight: Tensor, activation: str, residual: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the dequantized result of `apply_int8_conv`, and the float32 reference result.

    `x` and `residual` have values in the range of uint8, and `weight` in the range of int8.
    """
    input_params = QuantizationParams(0.01, 0)
    residual_params = QuantizationParams(0.1, 0)
    output_params = QuantizationParams(0.2, 0)
    weight_scale = 0.001
    x, weight = x.byte(), weight.char()
    bias = _make_probe_tensor(_PROBE_BIAS_SHAPE)

    real_x, real_weight = x * input_params.scale, weight * weight_scale
    real_residual = None if residual is None else residual * residual_params.scale
    expected = apply_reference_conv(
        real_x, real_weight, bias, _PROBE_GEOMETRY, activation, real_residual
    )

    weight_scales = torch.full(_PROBE_BIAS_SHAPE, weight_scale)
    pack = partial(pack_int8_weight, weight, weight_scales, _PROBE_GEOMETRY, x.shape, input_params)
    packed_weight = PackedWeightCache().get_or_pack(x.shape, pack)
    operands = (x, input_params), (packed_weight, weight_scales), bias, _PROBE_GEOMETRY, activation
    if residual is None:
        return apply_int8_conv(*operands), expected
    quantized = apply_int8_conv(*operands, (residual.byte(), residual_params), output_params)
    return quantized * output_params.scale, expected


def _make_probe_tensor(shape: tuple[int, ...]) -> Tensor:
    """Return deterministic values in [-1, 1), channels-last if `shape` has four dimensions."""
    values = torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return values.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else values


def _require_close(actual: Tensor, expected: Tensor) -> None:
    # The negated comparison also rejects NaN.
    if actual.shape != expected.shape or not (actual - expected).norm() <= 0.03 * expected.norm():
        raise ValueError("its result differs from that of torch.conv2d")


class DepthwiseConv(nn.Conv2d):
    """A size-preserving depthwise convolution with a faster backward pass on a CPU.

    oneDNN has no optimized kernel for the gradient of 7 x 7 depthwise weights. That gradient is
    itself a depthwise convolution, of the input with the output's gradient, for which it has one.
    """

    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__(channels, channels, kernel_size, padding=kernel_size // 2, groups=channels)

    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_cpu and self.training and has_onednn()):
            return super().forward(x)
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        return _DepthwiseConvFunction.apply(x.to(dtype), self.weight.to(dtype), self.bias)

    def get_cache_key(self) -> CacheKey:
        return CacheKey("DepthwiseConv", None)


class _DepthwiseConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return F.conv2d(x, weight, bias, padding=weight.shape[-1] // 2, groups=len(weight))

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = context.saved_tensors
        batch_size, channels, height, width = x.shape
        padding = weight.shape[-1] // 2
        grad_input = F.conv2d(grad_output, weight.flip(2, 3), padding=padding, groups=channels)
        # Treat the batch as one channels-last image of batch_size * channels channels.
        planes = x.permute(2, 3, 0, 1).reshape(1, height, width, -1).permute(0, 3, 1, 2)
        kernels = grad_output.reshape(-1, 1, height, width)
        grad_per_image = F.conv2d(planes, kernels, padding=padding, groups=batch_size * channels)
        grad_weight = grad_per_image.view(batch_size, *weight.shape).sum(dim=0)
        return grad_input, grad_weight, grad_output.sum((0, 2, 3))
