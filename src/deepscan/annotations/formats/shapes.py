"""Number parsing and geometry construction that the format parsers share.

Coordinates have their origin at the image's top-left corner, with y pointing down.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import shapely
from shapely.affinity import rotate

from deepscan.geo.geometry import Array, is_axis_aligned_box, repair_geometries
from deepscan.geo.polygonize import polygonize_masks

#: The largest mask that is decoded, and that may exceed the size of its image.
MAX_MASK_PIXELS = 10**8

_CIRCLE_ANGLES = np.linspace(0, math.tau, 64, endpoint=False)
_UNIT_CIRCLE = np.c_[np.cos(_CIRCLE_ANGLES), np.sin(_CIRCLE_ANGLES)].round(12)


def parse_number(value: object) -> float:
    """Parse a number with a decimal point or a decimal comma. Return NaN for anything else."""
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        return math.nan


def parse_finite_numbers(values: Iterable[object]) -> list[float]:
    """Parse each of `values`, and raise `ValueError` for one that is not a finite number."""
    numbers = []
    for value in values:
        number = parse_number(value)
        if not math.isfinite(number):
            raise ValueError(f"{value!r} is not a number")
        numbers.append(number)
    return numbers


def parse_vertices(pairs: Iterable[Iterable[object]]) -> Array:
    """Parse N `(x, y)` pairs into an array of shape (N, 2), or raise `ValueError`."""
    return np.array([(x, y) for x, y in map(parse_finite_numbers, pairs)]).reshape(-1, 2)


def create_polygon(vertices: Array) -> shapely.Geometry:
    """Create the polygon through (N, 2) `vertices`.

    One or two vertices give a line, which `AnnotationSet` drops with a warning.
    """
    if len(vertices) > 2:
        return shapely.polygons(vertices)
    return shapely.LineString([vertices[0], vertices[-1]])


def create_ellipse(
    center_x: float, center_y: float, radius_x: float, radius_y: float
) -> shapely.Geometry:
    """Approximate an axis-aligned ellipse by a polygon."""
    return shapely.polygons(_UNIT_CIRCLE * (radius_x, radius_y) + (center_x, center_y))


def merge_parts(parts: Sequence[shapely.Geometry]) -> shapely.Geometry:
    """Return the union of the polygons, valid or not, that make up one object."""
    return shapely.union_all(repair_geometries(np.array(parts)))


def rotate_geometry(
    geometry: shapely.Geometry, degrees: float, pivot: tuple[float, float] | None = None
) -> shapely.Geometry:
    """Rotate clockwise as displayed, about `pivot` or else the center of the bounding box."""
    if not degrees:
        return geometry
    return shapely.transform(rotate(geometry, degrees, pivot or "center"), lambda xy: xy.round(6))


def rotate_box(geometry: shapely.Geometry | None, rotation: object) -> shapely.Geometry | None:
    """Rotate an axis-aligned box about its center.

    Any other geometry is returned unchanged, because its vertices already include the rotation.

    Args:
        geometry: An object's geometry, or `None`.
        rotation: The unparsed angle in degrees, clockwise. `None` and `""` mean 0.

    Raises:
        ValueError: `rotation` is not a number.
    """
    degrees = parse_number(rotation or 0)
    if math.isnan(degrees):
        raise ValueError(f"rotation is {rotation!r}, and should be a number of degrees")
    if degrees and is_axis_aligned_box(np.array([geometry]))[0]:
        return rotate_geometry(geometry, degrees)
    return geometry


def check_mask_size(width: float, height: float, image_size: Sequence[object] = ()) -> None:
    """Raise `ValueError` for a mask that is larger than both `MAX_MASK_PIXELS` and its image.

    Args:
        width: The mask's width in pixels.
        height: The mask's height in pixels.
        image_size: The unparsed width and height that the file declares for the image, if any.
    """
    image_pixels = math.prod(map(parse_number, image_size))
    if width * height > MAX_MASK_PIXELS and not width * height <= image_pixels < 2**62:
        raise ValueError(
            f"the mask is too large: {width:,.0f} x {height:,.0f} pixels, over the limit of "
            f"{MAX_MASK_PIXELS:,}. Check its size, or export it as a polygon"
        )


def polygonize_run_lengths(
    run_lengths: Sequence[int], width: int, height: int, *, column_major: bool = False
) -> shapely.Geometry:
    """Return the outline of a run-length mask, whose top-left corner is at the origin.

    Equal adjacent rows and columns are decoded once, so the cost follows the number of runs and
    not the number of pixels.

    Args:
        run_lengths: The lengths of alternating runs, background first.
        width: The mask's width in pixels.
        height: The mask's height in pixels.
        column_major: Whether the runs follow columns, as in COCO, and not rows.

    Raises:
        ValueError: The runs do not cover the mask, or decode to more than `MAX_MASK_PIXELS`.
    """
    if sum(run_lengths) != width * height or min(width, height, *run_lengths) < 0:
        raise ValueError("the mask's run lengths do not add up to its size")
    if not any(run_lengths[1::2]):
        return shapely.Polygon()
    line_length = height if column_major else width
    lines, offsets = np.divmod(np.cumsum([0, *run_lengths], dtype=np.int64), line_length)
    line_edges = np.unique(np.r_[lines, lines[offsets > 0] + 1])
    offset_edges = np.unique(np.r_[offsets, line_length])
    line_count, offset_count = len(line_edges) - 1, len(offset_edges) - 1
    check_mask_size(offset_count, line_count)
    run_edges = line_edges.searchsorted(lines) * offset_count + offset_edges.searchsorted(offsets)
    is_foreground = np.arange(len(run_lengths)) % 2 == 1
    mask = is_foreground.repeat(np.diff(run_edges)).reshape(line_count, offset_count)
    x_edges, y_edges = offset_edges, line_edges
    if column_major:
        mask, x_edges, y_edges = mask.T, line_edges, offset_edges

    def convert_to_pixels(xy: Array) -> Array:
        columns, rows = xy.astype(int).T
        return np.column_stack([x_edges[columns], y_edges[rows]]).astype(float)

    return shapely.transform(polygonize_mask(mask, 0, 0), convert_to_pixels)


def polygonize_mask(mask: Array, left: float, top: float) -> shapely.Geometry:
    """Return the outline of a boolean (height, width) mask whose corner is at `left`, `top`."""
    return polygonize_masks([mask], [[left, top]])[0]
