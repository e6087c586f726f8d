"""Evaluate a stack of 3 x 3 convolutions only at the cells whose output is needed.

A detector reads its box head only at the few cells that the class head selected. Each earlier layer
is needed in a neighborhood that is one cell wider, so the result is exact and most cells are
skipped.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepscan.models.accelerate.fusion import FusedConv

#: Cell counts are padded to a multiple of this, so that oneDNN builds kernels for few shapes.
_CELL_MULTIPLE = 64
_MAX_CELLS_PER_CALL = 16 * _CELL_MULTIPLE


class SparseTower(nn.Module):
    """Convolutions with ReLU between them, shared by the levels of a feature pyramid.

    Args:
        convs: 3 x 3 convolutions with stride 1 and padding 1, in execution order.
        sparse: Compute only the requested cells, on the CPU. If false, compute every cell, which
            suits a GPU because selecting cells needs host synchronization.
    """

    def __init__(self, convs: Sequence[nn.Conv2d], sparse: bool) -> None:
        super().__init__()
        self.sparse = sparse
        self.out_channels = convs[-1].out_channels
        if sparse:
            convs = [_to_patch_conv(conv) for conv in convs]
        hidden_layers = [FusedConv(conv, activation="relu") for conv in convs[:-1]]
        self.layers = nn.Sequential(*hidden_layers, FusedConv(convs[-1]))
        self._atlas_masks: dict[torch.Size, Tensor] = {}

    def forward(self, levels: list[Tensor], image_indices: Tensor, cell_indices: Tensor) -> Tensor:
        """Compute the output at K cells.

        Args:
            levels: The N x C x H x W feature maps, finest first.
            image_indices: K indices into the batch.
            cell_indices: K indices into the concatenation of the levels, each in row-major order.

        Returns:
            K x `out_channels` values.
        """
        if not self.sparse:
            outputs = _flatten_levels([self.layers(level) for level in levels])
            return outputs[image_indices, cell_indices]
        if not len(cell_indices):
            return torch.zeros((0, self.out_channels))

        # `features` has one row for each computed cell. `positions` has the flat index of each of
        # those cells in the N x height x width atlas, where neighbors are at constant offsets.
        layer: Any = self.layers[0]
        features = _flatten_levels([layer.convert_input(level) for level in levels])
        batch_size, cells_per_image, _ = features.shape
        features = features.flatten(0, 1)
        atlas_mask = self._get_atlas_mask(levels).expand(batch_size, -1, -1)
        atlas_size = atlas_mask.numel()
        positions = _find_nonzero(atlas_mask)
        requested_positions = positions[image_indices * cells_per_image + cell_indices]

        # From the last layer to the first, dilate the set of required cells by one.
        required = torch.zeros(atlas_size).index_fill_(0, requested_positions, 1)
        required = required.view(atlas_mask.shape)
        positions_by_layer = [_find_nonzero(required)]
        for _ in self.layers[1:]:
            required = F.max_pool2d(required, 3, 1, 1) * atlas_mask
            positions_by_layer.insert(0, _find_nonzero(required))

        steps = torch.tensor([-1, 0, 1])
        neighbor_offsets = (steps[:, None] * atlas_mask.shape[2] + steps).flatten()
        for layer, output_positions in zip(self.layers, positions_by_layer, strict=True):
            # Row 0 represents the zero padding around a level.
            padding_row = layer.convert_input(torch.zeros(1, features.shape[1]))
            features = torch.cat([padding_row, features])
            row_lookup = _build_row_lookup(positions, atlas_size)
            patch_rows = row_lookup[output_positions[:, None] + neighbor_offsets]
            patch_rows = F.pad(patch_rows, (0, 0, 0, -len(patch_rows) % _CELL_MULTIPLE))
            chunks = patch_rows.split(_MAX_CELLS_PER_CALL)
            features = torch.cat([_apply_to_patches(layer, features, chunk) for chunk in chunks])
            positions = output_positions
        return features[_build_row_lookup(positions, atlas_size)[requested_positions] - 1]

    def _get_atlas_mask(self, levels: list[Tensor]) -> Tensor:
        """Return a 2-D mask of the levels stacked vertically: 1 at cells, 0 at their padding."""
        finest_shape = levels[0].shape[2:]
        if finest_shape not in self._atlas_masks:
            padded_width = finest_shape[1] + 1
            level_masks = [
                F.pad(torch.ones(level.shape[2:]), (1, padded_width - level.shape[3], 1, 0))
                for level in levels
            ]
            self._atlas_masks[finest_shape] = F.pad(torch.cat(level_masks), (0, 0, 0, 1))
        return self._atlas_masks[finest_shape]


def _flatten_levels(levels: list[Tensor]) -> Tensor:
    """Concatenate N x C x H x W feature maps into N x cells x C."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], dim=1)


def _find_nonzero(mask: Tensor) -> Tensor:
    """Return the flat indices of the nonzero elements."""
    return mask.flatten().nonzero().squeeze(1)


def _build_row_lookup(positions: Tensor, atlas_size: int) -> Tensor:
    """Map each flat atlas index to its 1-based index in `positions`, or to 0 if it is absent."""
    rows = torch.arange(1, len(positions) + 1)
    return torch.zeros(atlas_size, dtype=torch.long).index_copy_(0, positions, rows)


def _apply_to_patches(layer: nn.Module, features: Tensor, patch_rows: Tensor) -> Tensor:
    """Apply `layer` to M patches, given as M x 9 row indices into `features`. Return M rows."""
    patches = features.index_select(0, patch_rows.flatten())
    patches = patches.view(1, -1, _CELL_MULTIPLE, 9 * features.shape[1])
    return layer(patches.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(0, 2)


def _to_patch_conv(conv: nn.Conv2d) -> nn.Conv2d:
    """Return the 1 x 1 convolution that computes `conv` on flattened 3 x 3 patches."""
    patch_conv = nn.Conv2d(9 * conv.in_channels, conv.out_channels, 1, device="meta")
    patch_conv.weight = nn.Parameter(conv.weight.permute(0, 2, 3, 1).flatten(1)[..., None, None])
    patch_conv.bias = conv.bias
    return patch_conv
