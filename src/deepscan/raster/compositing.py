"""Combining the tiles of a surface, which may overlap and may mark nodata in different ways."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from deepscan.geo.geometry import Array
from deepscan.raster.nodata import MaskedPixels, NodataConfig
from deepscan.raster.profile import RasterProfile

#: Lossy compression changes a flat black or white region by up to this value.
_BLANK_TOLERANCE = 2
#: Lossy compression causes ringing up to this many pixels from the edge of such a region.
_RINGING_WIDTH = 16


def resolve_tile_nodata(
    nodata: NodataConfig, surface: RasterProfile, tile: RasterProfile
) -> NodataConfig:
    """Adapt the `nodata` rules of `surface` to the nodata value and alpha band of one tile."""
    if tile.band_count > surface.band_count:
        nodata = replace(nodata, alpha_band=tile.band_count)
    if tile.nodata != surface.nodata:
        values = tuple(value for value in (tile.nodata, nodata.user_value) if value is not None)
        nodata = replace(nodata, values=values)
    return nodata


def has_replaceable_pixels(pixels: Array, nodata_mask: Array) -> bool:
    """Return whether `paste_tile` could change any of `pixels`: those that are nodata or blank."""
    return bool(nodata_mask.any() or _find_blank_pixels(pixels).any())


def paste_tile(pixels: Array, nodata_mask: Array, tile: MaskedPixels) -> None:
    """Copy the imagery of `tile` into the pixels for which no earlier tile had any, in place.

    Overlapping tiles show the same imagery, except where one has a collar. So of two valid pixels,
    the one in the smaller blank region is used.

    Args:
        pixels: (bands, height, width) pixels of the earlier tiles.
        nodata_mask: (height, width), true where they have no data.
        tile: The pixels of the next tile, with the same size.
    """
    if nodata_mask.all():
        pixels[:] = tile.pixels
        nodata_mask[:] = False if tile.nodata_mask is None else tile.nodata_mask
        return
    is_replaced = nodata_mask.copy()
    if (is_blank := _find_blank_pixels(pixels) & ~nodata_mask).any():
        tile_sizes = _measure_blank_regions(_find_blank_pixels(tile.pixels))
        is_replaced |= tile_sizes < _measure_blank_regions(is_blank)
    if tile.nodata_mask is not None:
        is_replaced &= ~tile.nodata_mask
    np.copyto(pixels, tile.pixels, where=is_replaced)
    nodata_mask &= ~is_replaced


def find_untagged_nodata(pixels: Array) -> Array:
    """Return the mask of what may be a collar in a (bands, height, width) patch, with its ringing.

    That is any black or white region that touches the edge of the patch.
    """
    is_blank = _find_blank_pixels(pixels)
    if not is_blank.any():
        return is_blank
    regions, _ = ndimage.label(is_blank)
    edge_labels = np.r_[regions[[0, -1]].ravel(), regions[:, [0, -1]].ravel()]
    return _add_ringing(is_blank & np.isin(regions, edge_labels))


def _find_blank_pixels(pixels: Array) -> Array:
    """Return the (height, width) mask of the pixels that are black or white in every band."""
    tolerance = _BLANK_TOLERANCE if pixels.dtype == np.uint8 else 0
    is_blank: Array = ((pixels >= 0) & (pixels <= tolerance)).all(axis=0)
    if pixels.dtype.kind == "u":
        is_blank |= pixels.min(axis=0) >= np.iinfo(pixels.dtype.name).max - tolerance
    return is_blank


def _measure_blank_regions(is_blank: Array) -> Array:
    """Return the area of each pixel's blank region, or 1 for a pixel near one, or else 0."""
    regions, _ = ndimage.label(is_blank)
    return np.where(is_blank, np.bincount(regions.ravel())[regions] + 1, _add_ringing(is_blank))


def _add_ringing(mask: Array) -> Array:
    return ndimage.maximum_filter(mask, 2 * _RINGING_WIDTH + 1)
