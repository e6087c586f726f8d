"""Compute 3 x 3 convolutions with fewer multiplications, by Winograd's minimal filtering.

Wide convolutions are compute-bound on a CPU, so only fewer operations make them faster. The
one-dimensional algorithm F(4, 3) halves the multiplications, and the two-dimensional
F(4 x 4, 3 x 3) halves them again. The two-dimensional one loses too much accuracy in bfloat16.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepscan.models.accelerate.fusion import FusedConv
from deepscan.models.accelerate.onednn import ConvGeometry

_OUTPUT_TILE_SIZE = 4
_INPUT_TILE_SIZE = _OUTPUT_TILE_SIZE + 2
#: This many two-dimensional tiles stay in the CPU's cache from one transform to the next.
_TILES_PER_CHUNK = 128
#: The finite interpolation points, chosen for the smallest rounding error. The last is infinity.
_INTERPOLATION_POINTS = (0, 1, -1, 0.5, -2)
#: With fewer cells, reading four times as many weights costs more than `WinogradConv2d` saves.
_MIN_CELLS_2D = 400
#: With fewer cells, the transforms cost more than `WinogradConv1d` saves.
_MIN_CELLS_1D = 2000


def replace_with_winograd(network: nn.Module, dtype: torch.dtype) -> None:
    """Replace, in place, the `FusedConv` layers that Winograd's algorithm makes faster.

    Args:
        network: A fused network, still in float32. Its 3 x 3 layers must not take a residual, and
            their activation must be "relu" or "none".
        dtype: The dtype that it will be cast to, which determines the algorithm.
    """
    for name, conv in list(network.named_modules()):
        if not (isinstance(conv, FusedConv) and conv.geometry == ConvGeometry()):
            continue
        out_channels, in_channels, *kernel_size = conv.weight.shape
        if kernel_size != [3, 3]:
            continue
        if dtype == torch.float32 and min(in_channels, out_channels) >= 128:
            network.set_submodule(name, WinogradConv2d(conv))
        elif in_channels == out_channels == 256:
            network.set_submodule(name, WinogradConv1d(conv))


def _compute_transforms() -> tuple[Tensor, Tensor, Tensor]:
    """Return the Toom-Cook matrices for the input (6 x 6), filter (6 x 3) and output (4 x 6)."""
    input_transform = torch.linalg.inv(_build_vandermonde(_INPUT_TILE_SIZE)).T
    # Scale each row to small dyadic rationals, which are exact in bfloat16. The filter transform
    # absorbs the scale.
    magnitudes = input_transform.abs()
    scale = torch.where(magnitudes > 1e-9, magnitudes, torch.inf).amin(dim=1, keepdim=True)
    filter_transform = _build_vandermonde(3) * scale
    output_transform = _build_vandermonde(_OUTPUT_TILE_SIZE).T
    return (input_transform / scale).float(), filter_transform.float(), output_transform.float()


def _build_vandermonde(term_count: int) -> Tensor:
    """Return the 6 x `term_count` matrix that evaluates a polynomial at the points."""
    points = torch.tensor(_INTERPOLATION_POINTS, dtype=torch.float64)
    infinity_row = torch.eye(term_count, dtype=torch.float64)[-1:]
    return torch.cat([torch.linalg.vander(points, N=term_count), infinity_row])


class WinogradConv2d(nn.Module):
    """A 3 x 3 `FusedConv` of stride 1, with 36 products for each 4 x 4 outputs instead of 144."""

    input_transform: Tensor
    output_transform: Tensor

    def __init__(self, conv: FusedConv) -> None:
        super().__init__()
        input_transform, filter_transform, output_transform = (
            torch.kron(matrix.contiguous(), matrix.contiguous()) for matrix in _compute_transforms()
        )
        self.register_buffer("input_transform", input_transform)
        self.register_buffer("output_transform", output_transform)
        weight = torch.einsum("ai,oci->aoc", filter_transform, conv.weight.flatten(2))
        point_count, out_channels, in_channels = weight.shape
        # One group for each interpolation point.
        grouped_conv = nn.Conv2d(
            point_count * in_channels,
            point_count * out_channels,
            kernel_size=1,
            groups=point_count,
            device="meta",
        )
        grouped_conv.weight = nn.Parameter(weight.reshape(-1, in_channels, 1, 1))
        # Every output includes the product at the point (1, 1) exactly once, so it has the bias.
        is_bias_point = (output_transform == 1).all(dim=0)
        grouped_conv.bias = nn.Parameter(torch.outer(is_bias_point.float(), conv.bias).flatten())
        self.direct_conv = conv
        self.grouped_conv = FusedConv(grouped_conv)

    def forward(self, x: Tensor) -> Tensor:
        batch_size, _, height, width = x.shape
        if height * width < _MIN_CELLS_2D:
            return self.direct_conv(x)
        tile_size, out_channels = _OUTPUT_TILE_SIZE, len(self.direct_conv.bias)
        padding = 0, 0, 1, 1 + -width % tile_size, 1, 1 + -height % tile_size
        x = F.pad(x.permute(0, 2, 3, 1), padding)
        tiles = x.unfold(1, _INPUT_TILE_SIZE, tile_size).unfold(2, _INPUT_TILE_SIZE, tile_size)
        tiles = tiles.permute(0, 1, 2, 4, 5, 3)  # N x tile rows x tile columns x 6 x 6 x C
        row_count, column_count = tiles.shape[1:3]
        y = x.new_empty(batch_size, row_count, tile_size, column_count, tile_size, out_channels)
        chunk_count = math.ceil(batch_size * row_count * column_count / _TILES_PER_CHUNK)
        chunks = zip(tiles.chunk(chunk_count, 1), y.chunk(chunk_count, 1), strict=True)
        for input_chunk, output_chunk in chunks:
            transformed = (self.input_transform @ input_chunk.flatten(3, 4)).flatten(3)
            products = self.grouped_conv(transformed.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            output_tiles = self.output_transform @ products.unflatten(3, (-1, out_channels))
            output_chunk.copy_(output_tiles.unflatten(3, (tile_size, tile_size)).transpose(2, 3))
        y = y.flatten(3, 4).flatten(1, 2)[:, :height, :width].permute(0, 3, 1, 2)
        return y.relu_() if self.direct_conv.activation == "relu" else y


class WinogradConv1d(nn.Module):
    """A 3 x 3 `FusedConv` of stride 1, transformed along the height only.

    Each four rows of output take six 1 x 3 convolutions instead of twelve.
    """

    input_transform: Tensor
    output_transform: Tensor

    def __init__(self, conv: FusedConv) -> None:
        super().__init__()
        input_transform, filter_transform, output_transform = _compute_transforms()
        self.register_buffer("input_transform", input_transform)
        self.register_buffer("output_transform", output_transform)
        self.direct_conv = conv
        self.row_convs = nn.ModuleList()
        out_channels, in_channels = conv.weight.shape[:2]
        weights = torch.einsum("ai,ocij->aocj", filter_transform, conv.weight)
        # Every output row includes the product at the point 1 exactly once, so it carries the bias.
        bias_index = _INTERPOLATION_POINTS.index(1)
        for index, weight in enumerate(weights):
            row_conv = nn.Conv2d(in_channels, out_channels, (1, 3), padding=(0, 1), device="meta")
            row_conv.weight = nn.Parameter(weight[:, :, None])
            bias = conv.bias.clone() if index == bias_index else torch.zeros_like(conv.bias)
            row_conv.bias = nn.Parameter(bias)
            self.row_convs.append(FusedConv(row_conv))

    def forward(self, x: Tensor) -> Tensor:
        batch_size, in_channels, height, width = x.shape
        if height * width < _MIN_CELLS_1D:
            return self.direct_conv(x)
        x = F.pad(x.permute(0, 2, 3, 1), (0, 0, 0, 0, 1, 1 + -height % _OUTPUT_TILE_SIZE))
        # N x tile rows x 6 x (W * C)
        tiles = x.flatten(2).unfold(1, _INPUT_TILE_SIZE, _OUTPUT_TILE_SIZE).transpose(2, 3)
        transformed = (self.input_transform @ tiles).permute(2, 0, 1, 3).contiguous()
        transformed = transformed.unflatten(3, (width, in_channels))  # 6 x N x tile rows x W x C
        products = [
            conv(rows.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(2)
            for conv, rows in zip(self.row_convs, transformed, strict=True)
        ]
        y = self.output_transform @ torch.stack(products, dim=2)
        y = y.view(batch_size, -1, width, len(self.direct_conv.bias))
        y = y[:, :height].permute(0, 3, 1, 2)
        return y.relu_() if self.direct_conv.activation == "relu" else y
