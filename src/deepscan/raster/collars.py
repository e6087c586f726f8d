"""Detection of collars: the untagged nodata regions around an orthomosaic.

There is one rule. A collar is a large region of exactly one color that reaches the edge of the
raster, contains no objects and ends abruptly. Its color then makes holes nodata too, by the same
tests without the edge. Lossy compression also flattens calm water and snow, so there the rule is
not proof: the color decides, and a warning gives the area.

The rule needs a sample of the whole raster, which is taken once, and only after a decoded chunk
shows a uniform region.

Lengths and areas are in raster pixels. A cell is one element of the sample.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from deepscan.geo.geometry import Array
from deepscan.raster.nodata import MaskedPixels, PixelRect
from deepscan.raster.profile import RasterProfile
from deepscan.raster.provenance import Provenance
from deepscan.raster.uniform_region import (
    CLIPPING_VALUES,
    MAX_OBJECT_AREA,
    SENTINEL_VALUES,
    Color,
    UniformRegion,
    compute_distance,
    expand_over_ringing,
    get_perimeter,
    get_sides,
    is_natural_color,
)

#: The minimum length of a uniform run.
_MIN_RUN_LENGTH = 32
#: A chunk or a sample proposes at most this many collar colors.
_MAX_COLOR_COUNT = 2
#: A region is large if its area, counted once for each side of the raster that it touches, or the
#: sum of the fractions of the sides that it covers reaches this value.
_MIN_COLLAR_AREA, _MIN_SIDE_FRACTION = 4 * MAX_OBJECT_AREA, 0.6
#: Cells per side of the sample. It is sparse if the raster is too large to decode in seconds.
_DENSE_SAMPLE_SIDE, _SPARSE_SAMPLE_SIDE, _MAX_DENSE_SAMPLE_AREA = 1024, 40, 2**28


class Collar(NamedTuple):
    """The untagged nodata of one color.

    Attributes:
        color: Its pixel value.
        coarse_mask: A low-resolution mask of the whole raster, true where the collar may extend.
        tolerance: A pixel closer than this to `color` is unlike the adjacent imagery.
    """

    color: Color
    coarse_mask: Array
    tolerance: float

    def compute_mask(
        self, chunk: MaskedPixels, rect: PixelRect, profile: RasterProfile
    ) -> Array | None:
        """Compute the (height, width) mask of the pixels of `chunk` that belong to this collar.

        Args:
            chunk: The decoded pixels of `rect`, possibly downsampled.
            rect: The bounds of `chunk` in raster pixels.
            profile: The raster.

        Returns:
            The mask, or `None` if `rect` is outside `coarse_mask`.
        """
        xmin, ymin, xmax, ymax = rect
        _, height, width = chunk.pixels.shape
        row_count, column_count = self.coarse_mask.shape
        ys = np.linspace(ymin, ymax, height, endpoint=False)
        xs = np.linspace(xmin, xmax, width, endpoint=False)
        rows = (ys * row_count / profile.height).astype(int)
        columns = (xs * column_count / profile.width).astype(int)
        if not self.coarse_mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].any():
            return None
        mask = _match_color(chunk, self.color) & self.coarse_mask[np.ix_(rows, columns)]
        if mask.all() or not mask.any():
            return mask
        # The coarse mask may include a separate patch of imagery with the same color.
        regions, region_count = ndimage.label(mask)
        edge_lengths = np.bincount(get_perimeter(regions), minlength=region_count + 1)
        is_collar = edge_lengths >= _MIN_RUN_LENGTH
        is_collar |= np.bincount(regions.ravel()) >= MAX_OBJECT_AREA
        is_collar[_get_corners(regions)] = True
        return self._include_ringing(mask & is_collar[regions], chunk.pixels)

    def _include_ringing(self, mask: Array, pixels: Array) -> Array:
        """Expand `mask` up to the imagery, if most of its border is within `tolerance`."""
        border = pixels[:, ndimage.binary_dilation(mask) & ~mask]
        if not border.size or np.median(compute_distance(border, self.color)) >= self.tolerance:
            return mask
        return expand_over_ringing(mask, compute_distance(pixels, self.color) < self.tolerance)


class CollarScan(NamedTuple):
    """The result of `scan_collars`.

    Attributes:
        collars: The detected collars.
        provenance: The explanation, or `None` if there is nothing to report.
        nodata_fraction: The fraction of the sample that is nodata, tagged or not.
    """

    collars: list[Collar]
    provenance: Provenance | None
    nodata_fraction: float = 0.0


def could_contain_collar(chunk: MaskedPixels) -> bool:
    """Return whether `chunk` has a uniform run on an edge, or a uniform region like a hole."""
    # A square of `MAX_OBJECT_AREA` contains at least 3 x 3 of these points.
    points = np.s_[..., ::_MIN_RUN_LENGTH, ::_MIN_RUN_LENGTH]
    lattice = chunk.pixels[points]
    is_flat = (lattice[:, 1:-1, :-2] == lattice[:, 1:-1, 1:-1]).all(axis=0)
    if is_flat.any():
        for neighbors in (lattice[:, 1:-1, 2:], lattice[:, :-2, 1:-1], lattice[:, 2:, 1:-1]):
            is_flat &= (neighbors == lattice[:, 1:-1, 1:-1]).all(axis=0)
        if chunk.nodata_mask is not None:
            is_flat &= ~chunk.nodata_mask[points][1:-1, 1:-1]
    return bool(is_flat.any() or find_uniform_edge_colors(chunk))


def find_uniform_edge_colors(chunk: MaskedPixels) -> list[Color]:
    """Return the colors of the longest uniform runs on the edges of `chunk`: candidate collars."""
    perimeter = get_perimeter(chunk.pixels)
    is_repeat = (perimeter[:, 1:] == perimeter[:, :-1]).all(axis=0)
    if chunk.nodata_mask is not None:
        is_repeat &= ~get_perimeter(chunk.nodata_mask)[1:]
    min_length = max(1, min(_MIN_RUN_LENGTH, len(is_repeat) // 16))
    if is_repeat.sum() < min_length:
        return []
    # Compressed imagery has isolated repeats, but few long runs.
    starts, stops = np.flatnonzero(np.diff(np.r_[False, is_repeat, False])).reshape(-1, 2).T
    corners = np.cumsum([0, *(side.shape[-1] for side in get_sides(chunk.pixels))])
    long_run_count = np.count_nonzero(stops - starts >= min_length / 2)
    colors: list[Color] = []
    for run_index in np.argsort(starts - stops)[:long_run_count]:
        start, stop = starts[run_index], stops[run_index]
        band_values = tuple(perimeter[:, start].tolist())
        color = band_values if len(set(band_values)) > 1 else band_values[0]
        # Without this test, a painted roof on the edge would trigger a scan of the whole raster.
        touches_corner = ((start <= corners) & (corners <= stop + 1)).any()
        if touches_corner or stop - start >= 4 * min_length or not is_natural_color(chunk, color):
            colors.append(color)
    return list(dict.fromkeys(colors))[:_MAX_COLOR_COUNT]


def scan_collars(
    profile: RasterProfile,
    sample_grid: Callable[[Array, Array], MaskedPixels],
    chunk_width: int,
    *,
    is_lossy_format: bool = False,
    pixel_area_m2: float | None = None,
) -> CollarScan:
    """Detect the collars of a raster from a regular sample of its pixels.

    Args:
        profile: The raster.
        sample_grid: Returns the pixels at the intersections of the given columns and rows.
        chunk_width: The width that the decoder reads at once. If it is much less than the raster's,
            the edges are cheap to sample and are tested first.
        is_lossy_format: The file states a lossy compression. Ringing reveals one that it does not.
        pixel_area_m2: The area of a pixel, with which a warning gives hectares.
    """
    area = profile.width * profile.height
    sample_side = _DENSE_SAMPLE_SIDE if area <= _MAX_DENSE_SAMPLE_AREA else _SPARSE_SAMPLE_SIDE
    step = max(1, math.sqrt(area) / sample_side)
    xs, ys = (
        np.unique(np.linspace(0, side - 1, max(2, round(side / step))).round().astype(int))
        for side in (profile.width, profile.height)
    )
    tagged_values = [] if profile.nodata is None else [profile.nodata]
    if chunk_width * 4 < profile.width and not (tagged_values or profile.tiles):
        edges = sample_grid(xs, ys[[0, -1]]), sample_grid(xs[[0, -1]], ys)
        if all(edge.nodata_mask is None and not find_uniform_edge_colors(edge) for edge in edges):
            return CollarScan([], None)

    sample = sample_grid(xs, ys)
    nodata_mask = sample.nodata_mask
    if nodata_mask is None:
        nodata_mask = np.zeros(sample.pixels.shape[1:], bool)
    # These colors may form a collar that does not reach the edge of the sample.
    interior_colors = [
        value
        for value in ([0, 255] if profile.tiles else tagged_values)
        if value in CLIPPING_VALUES
    ]
    collars: list[Collar] = []
    notes, warnings, uniform_color = [], [], None
    for color in dict.fromkeys([*find_uniform_edge_colors(sample), *interior_colors]):
        cells, holes = _find_candidate_cells(sample, color, profile, step)
        if not cells.any():
            continue
        region, color_text = UniformRegion(sample, color, cells, step), _format_color(color)
        is_collar, is_uncertain = region.classify(is_lossy_format=is_lossy_format)
        if is_collar:
            cells = cells | _select_nodata_holes(sample, color, holes, step)
            nodata_mask = nodata_mask | cells
            coarse_mask = ndimage.maximum_filter(cells, 3 if step == 1 else 5)
            collars.append(Collar(color, coarse_mask, region.compute_tolerance()))
        elif region.fills_raster:
            uniform_color = color
        area_text = f"{cells.mean():.0%} of the raster"
        if pixel_area_m2:
            area_text = f"{cells.mean() * area * pixel_area_m2 / 1e4:,.2f} ha"
        if is_uncertain:
            warnings.append(_format_warning(color, area_text, is_collar=is_collar))
        elif is_collar:
            notes.append(f"a collar of {color_text} is fill")
        elif region.fills_raster:
            notes.append(f"its one colour, {color_text}, is taken for ground")
    provenance = None
    if notes or warnings:
        colors = [collar.color for collar in collars]
        text = "; ".join(notes + warnings)
        provenance = Provenance("inferred", text, bool(warnings), colors, uniform_color)
    return CollarScan(collars, provenance, float(nodata_mask.mean()))


def _format_warning(color: Color, area_text: str, *, is_collar: bool) -> str:
    """Describe a uniform region that the pixels do not settle, and how to reverse the decision."""
    subject = f"a flat area of {_format_color(color)} ({area_text})"
    if is_collar:
        return (
            f"{subject} is taken for a collar, and is fill. If it is snow or water, set fill=null"
        )
    remedy = "pass the imaged area as aoi" if isinstance(color, tuple) else f"set fill={color:g}"
    return f"{subject} is taken for ground, such as snow or water. If it is not imagery, {remedy}"


def _find_candidate_cells(
    sample: MaskedPixels, color: Color, profile: RasterProfile, step: float
) -> tuple[Array, Array]:
    """Find the regions of `color`, in a sample whose cells are `step` pixels apart.

    Returns:
        The mask of those with the position and size of a collar, and the mask of the others that
        are too large to be objects.
    """
    regions, region_count = ndimage.label(_match_color(sample, color))

    def count_per_region(labels: Array) -> Array:
        return np.bincount(labels.ravel(), minlength=region_count + 1)

    cell_counts = count_per_region(regions)
    cell_counts[0] = 0  # Label 0 is every other color.
    areas = np.where(cell_counts > 2, cell_counts * step**2, 0)
    side_fractions = np.array([count_per_region(side) / len(side) for side in get_sides(regions)])
    side_counts = np.count_nonzero(side_fractions, axis=0)
    if profile.tiles and sample.nodata_mask is not None:  # A gap between tiles is a side too.
        side_counts += count_per_region(regions[ndimage.maximum_filter(sample.nodata_mask, 3)]) > 0
    if color == profile.nodata:  # The tag is as much evidence as the edge.
        side_counts = side_counts.clip(1)
    min_area = _MIN_RUN_LENGTH if color in SENTINEL_VALUES else _MIN_COLLAR_AREA
    is_candidate = areas * side_counts >= min_area
    # In a tiny image, an object in a corner also covers a large fraction of two sides.
    side_cell_counts = np.max([count_per_region(side) for side in get_sides(regions)], axis=0)
    is_long = (areas > 0) & (side_cell_counts * step >= _MIN_RUN_LENGTH)
    is_candidate |= is_long & (side_fractions.sum(axis=0) >= _MIN_SIDE_FRACTION)
    if is_candidate.any():  # Given one collar, the other corners qualify at any size.
        is_candidate[_get_corners(regions)] = True
        is_candidate[0] = False
    return is_candidate[regions], (~is_candidate & (areas >= MAX_OBJECT_AREA))[regions]


def _select_nodata_holes(sample: MaskedPixels, color: Color, holes: Array, step: float) -> Array:
    """Return the mask of those `holes` of a collar's color that are not ground, such as snow."""
    labels, _ = ndimage.label(holes)
    padding = math.ceil(math.sqrt(MAX_OBJECT_AREA) / step)
    is_nodata = np.zeros_like(holes)
    for label, slices in enumerate(ndimage.find_objects(labels), 1):
        rows, columns = (slice(max(s.start - padding, 0), s.stop + padding) for s in slices)
        nodata_mask = None if sample.nodata_mask is None else sample.nodata_mask[rows, columns]
        surroundings = MaskedPixels(sample.pixels[:, rows, columns], nodata_mask)
        cells = labels[rows, columns] == label
        if UniformRegion(surroundings, color, cells, step).satisfies_rule:
            is_nodata[rows, columns] |= cells
    return is_nodata


def _format_color(color: Color) -> str:
    return "/".join(f"{value:g}" for value in np.atleast_1d(color))


def _match_color(image: MaskedPixels, color: Color) -> Array:
    """Return the (height, width) mask of the valid pixels that equal `color`."""
    band_values = np.reshape(color, (-1, 1, 1)).astype(image.pixels.dtype)
    mask = np.asarray((image.pixels == band_values).all(axis=0))
    return mask if image.nodata_mask is None else mask & ~image.nodata_mask


def _get_corners(array: Array) -> Array:
    return array[[0, 0, -1, -1], [0, -1, 0, -1]]
