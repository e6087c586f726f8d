"""Comparison of two rasters' pixels of the same ground: one exposure, or two.

Compression, resampling and gain change the values of one exposure, but keep its objects and the
sign of its fine detail. A second flight has other shadows, noise and registration, so its fine
detail is uncorrelated, and its animals have moved.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from deepscan.errors import RasterError
from deepscan.geo.geometry import Array
from deepscan.raster.compositing import find_untagged_nodata
from deepscan.raster.decoder import DecodeConfig, RasterDecoder
from deepscan.raster.nodata import MaskedPixels, NodataConfig
from deepscan.raster.profile import RasterProfile

#: An overlap is sampled in patches of at most this side, in pixels.
_PATCH_SIDE = 256
_MAX_PATCH_COUNT = 32
#: The number of patches that must match, for a partial overlap and for a possible copy.
_MIN_PARTIAL_MATCH_COUNT, _MIN_COPY_MATCH_COUNT = 2, _MAX_PATCH_COUNT
#: A raster of which more than this fraction is overlapped is either a copy or another flight.
_MIN_COPY_FRACTION = 0.75
_GOLDEN_RATIO_CONJUGATE = 0.6180339887
#: The weights of the luminance, which lossy codecs preserve better than the color.
_LUMINANCE_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
#: The side of the mean filter that separates objects from fine detail, in pixels.
_FILTER_SIDE = 5
#: The side of the neighborhood in which an edge causes compression artifacts, in pixels.
_ARTIFACT_SIDE = 15
#: Compression changes the filtered luminance by less than this many 8-bit levels.
_MAX_OBJECT_ERROR = 16
#: Fine detail is significant above this many levels, and this fraction of the local range.
_MIN_DETAIL_LEVELS, _MIN_DETAIL_FRACTION = 1.5, 0.1
#: Compression changes the mean luminance of a patch by less than this many levels.
_MAX_MEAN_ERROR = 2
#: The fraction of significant detail with the same sign is about 0.5 for independent exposures.
_MIN_SIGN_AGREEMENT = 0.75


def compare_overlap(first: RasterProfile, second: RasterProfile, offset: Array) -> bool | None:
    """Return whether two overlapping rasters show one exposure, or `None` without evidence.

    Tiles of one survey may differ in gain. A copy must have the same values, apart from lossy
    compression, because joining a second flight would discard all of its objects.

    Args:
        first: One raster.
        second: A raster with the same pixel size, dtype and bands, except for an alpha band.
        offset: The (2,) integer position of the top left corner of `second`, in pixels of `first`.
    """
    try:
        return _compare_pixels(first, second, offset)
    except RasterError:
        # Joined as a copy, an unreadable raster would never be read again, or reported.
        return False


def _compare_pixels(first: RasterProfile, second: RasterProfile, offset: Array) -> bool | None:
    sizes = np.array([(first.width, first.height), (second.width, second.height)])
    minima, maxima = np.maximum(offset, 0), np.minimum(sizes[0], offset + sizes[1])
    is_copy = (maxima - minima).prod() > _MIN_COPY_FRACTION * sizes.prod(axis=1).min()
    requires_equality = is_copy and first.is_lossless and second.is_lossless
    required_count = _MIN_COPY_MATCH_COUNT if is_copy else _MIN_PARTIAL_MATCH_COUNT
    match_count, has_difference = 0, False
    for patches in _iter_patch_pairs(first, second, offset, minima, maxima):
        first_pixels, second_pixels = (patch.pixels for patch in patches)
        is_valid = np.ones(first_pixels.shape[1:], bool)
        for patch in patches:
            if patch.nodata_mask is not None:
                is_valid &= ~patch.nodata_mask
        is_different = (first_pixels != second_pixels).any(axis=0) & is_valid
        if not is_different.any():
            values = first_pixels[0, is_valid]
            match_count += bool(values.size and values.min() < values.max())
        else:
            has_difference = True
            is_valid &= ~(find_untagged_nodata(first_pixels) | find_untagged_nodata(second_pixels))
            is_match = _compare_patches(
                first_pixels, second_pixels, is_valid, allow_gain=not is_copy
            )
            if is_match is False or (requires_equality and is_different[is_valid].any()):
                return False
            match_count += bool(is_match)
        if match_count == required_count:
            break
    if match_count:
        return True
    return False if is_copy and has_difference else None


def _iter_patch_pairs(
    first: RasterProfile, second: RasterProfile, offset: Array, minima: Array, maxima: Array
) -> Iterator[tuple[MaskedPixels, MaskedPixels]]:
    """Yield patches of both rasters, between the (2,) `minima` and `maxima` of `first`."""
    column_count, row_count = np.ceil((maxima - minima) / _PATCH_SIDE).astype(int).tolist()
    xs = np.linspace(minima[0], maxima[0], column_count + 1).round().astype(int)
    ys = np.linspace(minima[1], maxima[1], row_count + 1).round().astype(int)
    band_count = min(3, *(p.band_count - (p.band_colors[-1] == "alpha") for p in (first, second)))
    bands = tuple(range(1, max(band_count, 1) + 1))
    with (
        _open_decoder(first, bands) as first_decoder,
        _open_decoder(second, bands) as second_decoder,
    ):
        for column, row in _select_cells(column_count, row_count):
            rect = np.array([xs[column], ys[row], xs[column + 1], ys[row + 1]])
            yield (
                first_decoder.decode(tuple(rect.tolist())),
                second_decoder.decode(tuple((rect - np.tile(offset, 2)).tolist())),
            )


def _select_cells(column_count: int, row_count: int) -> list[tuple[int, int]]:
    """Select the column and row of up to `_MAX_PATCH_COUNT` evenly spread cells of a grid.

    They are ordered from the top down, in which order a JPEG or PNG is decoded only once.
    """
    if column_count * row_count <= _MAX_PATCH_COUNT:
        return [(column, row) for row in range(row_count) for column in range(column_count)]
    fractions = [
        ((0.5 + index * _GOLDEN_RATIO_CONJUGATE) % 1, (index + 0.5) / _MAX_PATCH_COUNT)
        for index in range(_MAX_PATCH_COUNT)
    ]
    return list(dict.fromkeys((int(x * column_count), int(y * row_count)) for x, y in fractions))


def _open_decoder(profile: RasterProfile, bands: tuple[int, ...]) -> RasterDecoder:
    """Create a decoder that masks the nodata which `profile` tags, without a scan for collars."""
    alpha_band = profile.band_count if profile.band_colors[-1] == "alpha" else None
    values = () if profile.nodata is None or math.isnan(profile.nodata) else (profile.nodata,)
    nodata = NodataConfig(alpha_band, values, detect_untagged=True)
    return RasterDecoder(DecodeConfig(profile, bands, nodata), mask_collars=False)


def _compare_patches(
    first: Array, second: Array, is_valid: Array, *, allow_gain: bool
) -> bool | None:
    """Return whether two patches show one exposure, or `None` if they have too little detail.

    Args:
        first: (bands, height, width) pixels of one raster.
        second: The other raster's pixels of the same ground, with the same shape and dtype.
        is_valid: (height, width), true where both have imagery.
        allow_gain: Ignore a linear change of brightness between the patches.
    """
    if not is_valid.any():
        return None
    luminances = [_compute_luminance(pixels) for pixels in (first, second)]
    weights = np.maximum(ndimage.uniform_filter(is_valid.astype(np.float32), _FILTER_SIDE), 1e-3)
    means = [ndimage.uniform_filter(item * is_valid, _FILTER_SIDE) / weights for item in luminances]
    level = 1.0
    if first.dtype != np.uint8:
        level = max(np.ptp(item[is_valid]) for item in luminances) / 255
    if _has_different_objects(means[0], means[1], is_valid, level, allow_gain=allow_gain):
        return False

    is_significant = is_valid.copy()
    signs = []
    for luminance, mean in zip(luminances, means, strict=True):
        filled = np.where(is_valid, luminance, luminance[is_valid].mean())
        local_range = ndimage.morphological_gradient(filled, _ARTIFACT_SIDE)
        min_detail = _MIN_DETAIL_LEVELS if first.dtype == np.uint8 else 0
        detail = luminance - mean
        is_significant &= np.abs(detail) > min_detail + _MIN_DETAIL_FRACTION * local_range
        signs.append(detail > 0)
    if not is_significant.any():
        return None
    # Each part of the patch has the same weight, so that the edges of a few objects cannot decide.
    density = ndimage.uniform_filter(is_significant.astype(np.float32), _ARTIFACT_SIDE)
    weights = 1 / density[is_significant]
    agreement = np.average((signs[0] == signs[1])[is_significant], weights=weights)
    margin = 1.5 * np.linalg.norm(weights) / weights.sum()  # Three standard errors.
    if abs(agreement - _MIN_SIGN_AGREEMENT) < margin:
        return None
    return bool(agreement > _MIN_SIGN_AGREEMENT)


def _compute_luminance(pixels: Array) -> Array:
    values = pixels.astype(np.float32)
    return np.tensordot(_LUMINANCE_WEIGHTS, values, 1) if len(values) == 3 else values.mean(axis=0)


def _has_different_objects(
    first: Array, second: Array, is_valid: Array, level: float, *, allow_gain: bool
) -> bool:
    """Return whether two filtered luminances differ by more than compression or resampling could.

    Args:
        first: (height, width) luminance after the mean filter.
        second: The same for the other raster.
        is_valid: (height, width), true where both have imagery.
        level: The size of one 8-bit level in the units of the luminance.
        allow_gain: Equalize their means and standard deviations first.
    """
    first_values, second_values = first[is_valid], second[is_valid]
    if allow_gain:
        spread = max(first_values.std(), second_values.std())
        first_values, second_values = (
            (values - values.mean()) * (spread / (values.std() or 1))
            for values in (first_values, second_values)
        )
    elif abs(first_values.mean() - second_values.mean()) > _MAX_MEAN_ERROR * level:
        return True
    # A shift of half a pixel moves this fraction of an edge's contrast into the filter.
    shift_error = max(np.ptp(first_values), np.ptp(second_values)) / _FILTER_SIDE
    return bool(
        np.abs(first_values - second_values).max() > _MAX_OBJECT_ERROR * level + shift_error
    )
