"""Estimation of the size of objects that are labeled as points, from the pixels around them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.spatial import KDTree

from deepscan.geo.geometry import Array
from deepscan.raster.reader import WindowReader
from deepscan.training.data import LabeledRaster

#: The numbers of rasters and of points whose pixels are read.
_MAX_RASTER_COUNT, _MAX_POINT_COUNT = 16, 96
#: The smallest and the largest radius that is tested, in pixels.
_MIN_RADIUS, _MAX_RADIUS = 2, 360
#: Radii grow by a factor of sqrt(2) in this many steps, so that a ring has the area of its disk.
_STEPS_PER_RING = 2
#: A mean contrast of fewer standard errors may be noise.
_MIN_T_STATISTIC = 3


def estimate_point_object_size(rasters: Sequence[LabeledRaster], default_size_m: float) -> float:
    """Return the typical diameter in meters of the objects at the labeled points.

    The color of a disk is compared with that of the ring around it, on average over a sample of
    points of each class. The result is the largest disk that has half of the peak squared contrast,
    and is at most the spacing of the points.

    Args:
        rasters: The training rasters. Those with no known pixel size are skipped.
        default_size_m: The diameter to assume if no disk has significant contrast.
    """
    sized = [
        (raster, float(raster.pixel_size_m.mean()))
        for raster in rasters
        if raster.pixel_size_m is not None and len(raster.bounds)
    ]
    if not sized:
        return default_size_m
    gsd = float(np.median([pixel_size_m for _, pixel_size_m in sized]))
    spacings = [
        KDTree(raster.bounds[:, :2]).query(raster.bounds[:, :2], [2])[0][:, 0] * pixel_size_m / gsd
        for raster, pixel_size_m in sized
    ]
    spacing = float(np.median(np.concatenate(spacings))) or np.inf  # 0 for repeated labels.
    max_radius = np.clip(spacing / 2, _MIN_RADIUS, _MAX_RADIUS)
    radius_count = int(2 * _STEPS_PER_RING * np.log2(max_radius / _MIN_RADIUS)) + 1
    steps = np.arange(radius_count + _STEPS_PER_RING) / _STEPS_PER_RING
    radii_m = _MIN_RADIUS * gsd * np.sqrt(2) ** steps

    sample = [sized[index] for index in _sample_indices(len(sized), _MAX_RASTER_COUNT)]
    contrasts_by_class = defaultdict(list)
    for raster, pixel_size_m in sample:
        rows = _sample_indices(len(raster.bounds), _MAX_POINT_COUNT // len(sample))
        for row, contrasts in _measure_contrasts(raster, rows, radii_m / pixel_size_m):
            contrasts_by_class[raster.labels[row], contrasts.shape].append(contrasts)

    # Texture cancels in the mean of a class. Its sampling variance is subtracted as a bias.
    signal, noise = np.zeros((2, radius_count))
    for class_contrasts in map(np.array, contrasts_by_class.values()):
        if len(class_contrasts) > 1:
            signal += len(class_contrasts) * (class_contrasts.mean(axis=0) ** 2).sum(axis=0)
            noise += class_contrasts.var(axis=0, ddof=1).sum(axis=0)
    strengths = signal - noise
    peak = strengths.argmax()
    if signal[peak] <= _MIN_T_STATISTIC**2 * noise[peak]:
        return min(default_size_m, spacing * gsd)
    # A crown is brightest at its center, so the peak itself would underestimate its size.
    return float(2 * radii_m[np.flatnonzero(strengths >= strengths[peak] / 2)[-1]])


def _sample_indices(count: int, max_count: int) -> Array:
    return np.linspace(0, count - 1, min(count, max_count)).astype(int)


def _measure_contrasts(
    raster: LabeledRaster, rows: Array, radii: Array
) -> Iterator[tuple[int, Array]]:
    """Yield each of `rows` with its bands x radii mean of a disk minus the mean of its ring.

    `radii` are in pixels, and the last `_STEPS_PER_RING` of them only bound rings. The values are
    in standard deviations of the pixels around the point, so that rasters of any range are alike.
    """
    with WindowReader(raster.read_config) as reader:
        for row in rows[np.argsort(raster.bounds[rows, 1])]:
            center = raster.bounds[row, :2]
            xmin, ymin = np.clip(center - radii[-1], 0, raster.size - 1).astype(int).tolist()
            xmax, ymax = np.clip(center + radii[-1] + 1, 1, raster.size).astype(int).tolist()
            pixels = reader.read((xmin, ymin, xmax, ymax)).pixels
            values = np.nan_to_num(pixels.reshape(len(pixels), -1).astype(np.float32))
            y, x = np.ogrid[ymin:ymax, xmin:xmax]
            bins = np.searchsorted(
                radii, np.hypot(x + 0.5 - center[0], y + 0.5 - center[1]).ravel()
            )
            totals = np.array(
                [np.bincount(bins, weights, len(radii) + 1)[:-1] for weights in (None, *values)]
            ).cumsum(axis=1)
            disks = totals[:, :-_STEPS_PER_RING]
            rings = totals[:, _STEPS_PER_RING:] - disks
            contrasts = disks[1:] / disks[0].clip(1) - rings[1:] / rings[0].clip(1)
            contrasts *= (disks[0] > 0) & (rings[0] > 0)
            yield row, contrasts / (values.std(axis=1).mean() or 1)
