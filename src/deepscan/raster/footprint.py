"""Footprints: the pixels of each file that show ground.

Prediction traces the nodata of the windows that it decodes, and stores the footprints with the
result. For a result without them, the same function traces windows that are decoded on demand.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from deepscan.geo.geometry import Array
from deepscan.geo.region import PixelRegion
from deepscan.raster.nodata import PixelRect
from deepscan.raster.profile import RasterProfile

#: Smaller regions of nodata or of valid pixels are noise, such as nodata values in a shadow.
_MIN_REGION_PIXELS = 32
#: A footprint has at most this many corners, and at most one for each pixel of the file's
#: perimeter, which is enough for any convex outline.
_MAX_CORNER_COUNT = 2**14
_SIMPLIFY_ATTEMPT_COUNT = 12


class StoredFootprint(NamedTuple):
    """The imaged pixels of a raster, as they were decided when it was predicted.

    Attributes:
        regions: For each of the profile's `members`, its footprint in its own pixels.
        warning: The message about a uniform area that may or may not be ground, if there is one.
        has_collar: Some nodata was inferred. Otherwise the file's tags give the exact mask.
    """

    regions: Sequence[PixelRegion]
    warning: str | None = None
    has_collar: bool = False

    def compute_nodata_mask(
        self, profile: RasterProfile, rect: PixelRect, shape: tuple[int, ...]
    ) -> Array:
        """Return the mask of the pixels outside the footprint, for `rect` decoded at `shape`."""
        xmin, ymin, xmax, ymax = rect
        height, width = shape
        xs = xmin + (2 * np.arange(width) + 1) * (xmax - xmin) // (2 * width)
        ys = ymin + (2 * np.arange(height) + 1) * (ymax - ymin) // (2 * height)
        is_imaged = np.zeros(shape, bool)
        for index in profile.find_tile_indices(rect) if profile.tiles else [0]:
            left, top = profile.member_bounds[index, :2]
            is_imaged |= self.regions[index].compute_mask(xs - left, ys - top)
        return ~is_imaged


def trace_nodata(nodata_mask: Array, rect: PixelRect, downsample_factor: int = 1) -> PixelRegion:
    """Return the nodata of one window as a region in raster pixels, without its speckle.

    Args:
        nodata_mask: (height, width), true at the nodata pixels of `rect`.
        rect: The bounds of the mask. The last row and column of the mask extend to its maxima.
        downsample_factor: Raster pixels per pixel of the mask.
    """
    min_size = _MIN_REGION_PIXELS / downsample_factor**2
    if nodata_mask.size > min_size > 1:
        nodata_mask = _remove_small_regions(nodata_mask, min_size)
        if nodata_mask.any():
            nodata_mask = ~_remove_small_regions(~nodata_mask, min_size)
    xmin, ymin, xmax, ymax = rect
    height, width = nodata_mask.shape
    x_edges = np.append(xmin + np.arange(width) * downsample_factor, xmax)
    y_edges = np.append(ymin + np.arange(height) * downsample_factor, ymax)
    return PixelRegion.from_mask(nodata_mask, x_edges, y_edges)


def build_footprint(
    bounds: Array, boxes: Sequence[Array], nodata_regions: Sequence[PixelRegion]
) -> PixelRegion:
    """Return the footprint of one file in its own pixels, simplified to a bounded size.

    Args:
        bounds: The bounds of the file in the pixels of its raster.
        boxes: Its boxes in the raster's `partition`. Where joined tiles overlap, the ground belongs
            to the tile that the rows name.
        nodata_regions: Regions from `trace_nodata` that do not overlap each other.
    """
    footprint = PixelRegion.from_disjoint([PixelRegion.from_bounds(box) for box in boxes])
    if nodata_regions:
        nodata = PixelRegion.from_disjoint(nodata_regions)
        footprint = footprint.subtract(PixelRegion.from_disjoint([nodata.clip(b) for b in boxes]))
    perimeter = 2 * int((bounds[2:] - bounds[:2]).sum())
    footprint = footprint.translate(*-bounds[:2])
    return footprint.simplify(min(perimeter, _MAX_CORNER_COUNT), _SIMPLIFY_ATTEMPT_COUNT)


def _remove_small_regions(mask: Array, min_size: float) -> Array:
    """Return `mask` without its 4-connected regions of fewer than `min_size` pixels."""
    if np.count_nonzero(mask) < min_size:
        return np.zeros_like(mask)
    # One region is the usual case at the edge of a mosaic.
    labels, region_count = ndimage.label(mask)
    if region_count == 1:
        return mask
    mask_labels = labels[mask]
    result = np.zeros_like(mask)
    result[mask] = (np.bincount(mask_labels) >= min_size)[mask_labels]
    return result
