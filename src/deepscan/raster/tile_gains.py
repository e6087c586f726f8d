"""Detection of joined tiles that differ in gain, from the step in brightness at their seams.

The brightness of whole tiles is no evidence, because a lake is darker than a forest at any gain.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import shapely

from deepscan.errors import RasterError
from deepscan.geo.geometry import Array, find_connected_components
from deepscan.raster.compositing import resolve_tile_nodata
from deepscan.raster.decoder import DecodeConfig, RasterDecoder

#: The positions along a seam at which its two sides are compared, until they agree.
_PROBE_POSITIONS = (0.5, 0.3, 0.7, 0.1, 0.9)
#: A probe extends this many pixels along the seam, and across it, in each direction.
_PROBE_HALF_LENGTH, _PROBE_HALF_WIDTH = 24, 3
#: A smaller difference in gain does not affect detections.
_MIN_GAIN_RATIO = 1.4
_THREAD_COUNT = 8


def group_tiles_by_gain(config: DecodeConfig, black_point: float) -> list[Array]:
    """Group the tiles that are connected by seams without a step in brightness.

    Returns:
        The ascending indices in `config.profile.members` of each group, the group of the first
        member first. There is one group unless a seam has a step.
    """
    bounds = config.profile.member_bounds
    boxes = shapely.box(*bounds.T)
    pairs = shapely.STRtree(boxes).query(boxes)
    pairs = pairs[:, pairs[0] < pairs[1]]
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        steps = list(pool.map(lambda pair: _detect_step(config, pair, black_point), pairs.T))
    if not any(steps):
        return [np.arange(len(bounds))]
    first, second = pairs[:, [step is False for step in steps]]
    components = find_connected_components(len(bounds), first, second)
    return [np.flatnonzero(components == label) for label in dict.fromkeys(components.tolist())]


def _detect_step(config: DecodeConfig, pair: Array, black_point: float) -> bool | None:
    """Return whether one tile of `pair` is brighter all along the seam, or `None` if unknown."""
    bounds = config.profile.member_bounds[pair]
    start, end = bounds[:, :2].max(axis=0), bounds[:, 2:].min(axis=0)
    if (start == end).all():
        return None  # The tiles share only a corner.
    is_along_seam = np.arange(2) == np.argmax(end - start)
    half_size = np.where(is_along_seam, _PROBE_HALF_LENGTH, _PROBE_HALF_WIDTH)
    log_ratios = []
    for position in _PROBE_POSITIONS:
        center = (start + (end - start) * np.where(is_along_seam, position, 0.5)).astype(int)
        rect = np.concatenate([center - half_size, center + half_size])
        first, second = (_measure_brightness(config, index, rect) - black_point for index in pair)
        if first > 0 and second > 0:
            log_ratios.append(np.log(first / second))
            if log_ratios[-1] * np.sign(log_ratios[0]) < np.log(_MIN_GAIN_RATIO):
                return False
    return True if log_ratios else None


def _measure_brightness(config: DecodeConfig, tile_index: int, rect: Array) -> float:
    """Return one tile's mean in `rect` of the surface, or NaN if it has no imagery there."""
    tile = config.profile.members[tile_index]
    origin = np.tile(config.profile.member_bounds[tile_index, :2], 2)
    x0, y0, x1, y1 = np.clip(rect - origin, 0, (tile.width, tile.height) * 2).tolist()
    if x0 == x1 or y0 == y1:
        return np.nan
    try:
        with RasterDecoder(select_tile(config, tile_index), mask_collars=False) as decoder:
            pixels, nodata_mask = decoder.decode((x0, y0, x1, y1))
    except RasterError:
        return np.nan  # The prediction reports the tile.
    if nodata_mask is not None or (pixels == pixels[:, :1, :1]).all():
        return np.nan  # A constant value is a collar or is saturated.
    return float(pixels.mean(dtype=float))


def select_tile(config: DecodeConfig, tile_index: int) -> DecodeConfig:
    """Return the configuration that decodes one tile alone, in the units of the whole surface."""
    tile = config.profile.members[tile_index]
    nodata = resolve_tile_nodata(config.nodata, config.profile, tile)
    return replace(config, profile=tile, nodata=nodata, reference_encoding=config.encoding)
