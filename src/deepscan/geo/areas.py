"""Conversion of plots and boundaries, as people draw or walk them, to valid polygons."""

import numpy as np
import shapely
from shapely import GeometryType

from deepscan.geo.geometry import Array

#: A line is closed if its gaps are at most this fraction of its length. A GPS track seldom ends
#: exactly at its start, whereas three sides of a square leave a gap of one third.
_MAX_GAP_FRACTION = 0.1
_POLYGON_TYPES = (GeometryType.POLYGON, GeometryType.MULTIPOLYGON)


def to_areas(geometries: Array) -> Array:
    """Replace each geometry with the valid polygon of the ground that it encloses.

    Ground that is enclosed twice, by overlapping parts or by a ring that crosses itself, is
    included once. A closed line encloses ground as a polygon does.

    Args:
        geometries: (N,) two-dimensional geometries, or `None`.

    Returns:
        (N,) geometries. Valid polygons are unchanged, as are geometries that enclose no ground.
    """
    areas = geometries.copy()
    is_polygon = np.isin(shapely.get_type_id(geometries), _POLYGON_TYPES)
    is_valid_polygon = is_polygon & shapely.is_valid(geometries)
    for index in np.flatnonzero(~is_valid_polygon & (shapely.get_dimensions(geometries) > 0)):
        parts = _flatten_parts(geometries[index])
        dimensions = shapely.get_dimensions(parts)
        area = shapely.union_all(
            [*_repair_polygons(parts[dimensions == 2]), _fill_lines(parts[dimensions == 1])]
        )
        if area.area > 0:
            areas[index] = area
    return areas


def fill_connected_lines(geometries: Array) -> Array:
    """Return a polygon for each ring that the lines in `geometries` form by sharing end points.

    A CAD drawing may store each side of a boundary as a feature of its own.
    """
    lines = geometries[shapely.get_dimensions(geometries) == 1]
    merged = shapely.get_parts(shapely.line_merge(shapely.geometrycollections(lines)))
    areas = to_areas(merged)
    return areas[shapely.area(areas) > 0]


def _flatten_parts(geometry: shapely.Geometry) -> Array:
    """Return the non-empty points, lines and polygons of `geometry`, however they are nested."""
    parts = shapely.get_parts(geometry)
    while (shapely.get_type_id(parts) >= GeometryType.MULTIPOINT).any():
        parts = shapely.get_parts(parts)
    return parts[~shapely.is_empty(parts)]


def _repair_polygons(polygons: Array) -> Array:
    # The default method, "linework", turns ground that is enclosed twice into a hole.
    return shapely.make_valid(polygons, method="structure", keep_collapsed=False)


def _fill_lines(lines: Array) -> shapely.Geometry:
    """Return the ground inside the lines of one feature, which may be empty.

    A ring inside another is a hole. The lines that are not rings themselves are taken in order, as
    the segments of one interrupted track.
    """
    is_ring = np.array([_is_closed([line]) for line in lines], bool)
    rings = [[line] for line in lines[is_ring]]
    if len(segments := lines[~is_ring]):
        # Sides may be stored in any order and direction.
        merged = shapely.get_parts(shapely.line_merge(shapely.multilinestrings(segments)))
        merged_rings = [[line] for line in merged if _is_closed([line])]
        rings += merged_rings or ([list(segments)] if _is_closed(list(segments)) else [])
    polygons = _repair_polygons(
        np.array([shapely.Polygon(shapely.get_coordinates(ring)) for ring in rings], object)
    )
    depths = shapely.contains_properly(polygons[:, None], polygons).sum(axis=0)
    area = shapely.Polygon()
    for depth in np.unique(depths):
        level = shapely.union_all(polygons[depths == depth])
        area = area.difference(level) if depth % 2 else area.union(level)
    return area


def _is_closed(segments: list[shapely.Geometry]) -> bool:
    """Return whether `segments`, followed in order, return to their start."""
    vertices = shapely.get_coordinates(segments)
    if len(vertices) < 4:
        return False
    length = shapely.length(segments).sum()
    return bool(shapely.LinearRing(vertices).length - length <= _MAX_GAP_FRACTION * length)
