"""Splitting of multipart geometries that hold several objects."""

import numpy as np
import shapely

from deepscan.geo.geometry import Array

#: The parts of one object, such as an occluded one, span at most this many times its largest part.
_MAX_EXTENT_RATIO = 4
#: A part with less than this fraction of the largest part's area is a fragment of another part.
_MIN_AREA_FRACTION = 0.02
_MULTIPART_TYPES = (shapely.GeometryType.MULTIPOLYGON, shapely.GeometryType.GEOMETRYCOLLECTION)


def split_multipart_objects(
    geometries: Array, *, split_if_majority: bool = False
) -> tuple[Array, Array]:
    """Split each multipart polygon whose parts lie far apart into one geometry per part.

    Call it before the geometries are repaired, which merges overlapping parts.

    Args:
        geometries: N geometries, which may be invalid, empty or `None`.
        split_if_majority: Also split adjacent parts if most of `geometries` have several, as in a
            layer whose objects were collected by plot.

    Returns:
        The M resulting geometries in their original order, and the source index of each.
    """
    has_parts = np.isin(shapely.get_type_id(geometries), _MULTIPART_TYPES)
    has_parts &= (shapely.get_num_geometries(geometries) > 1) & (shapely.area(geometries) > 0)
    groups = {index: _group_parts(geometries[index]) for index in np.flatnonzero(has_parts)}
    groups = {index: parts for index, parts in groups.items() if len(parts) > 1}
    if not (split_if_majority and len(groups) > len(geometries) / 2):
        groups = {index: parts for index, parts in groups.items() if _are_far_apart(parts)}

    part_counts = np.ones(len(geometries), int)
    part_counts[list(groups)] = [len(parts) for parts in groups.values()]
    source_indices = np.repeat(np.arange(len(geometries)), part_counts)
    objects, stops = geometries[source_indices], part_counts.cumsum()
    for index, parts in groups.items():
        objects[stops[index] - len(parts) : stops[index]] = parts
    return objects, source_indices


def _group_parts(geometry: shapely.Geometry) -> Array:
    """Return the polygons of `geometry`, with each small fragment joined to the nearest one."""
    parts = shapely.get_parts(shapely.get_parts(geometry))
    areas = shapely.area(parts)
    is_fragment = areas < areas.max() * _MIN_AREA_FRACTION
    main_parts, fragments = parts[~is_fragment], parts[is_fragment & (areas > 0)]
    nearest_indices = shapely.STRtree(main_parts).nearest(fragments)
    for index in np.unique(nearest_indices):
        joined_parts = [main_parts[index], *fragments[nearest_indices == index]]
        main_parts[index] = shapely.MultiPolygon(joined_parts)
    return main_parts


def _are_far_apart(parts: Array) -> bool:
    bounds = shapely.bounds(parts)
    extent = (bounds[:, 2:].max(axis=0) - bounds[:, :2].min(axis=0)).max()
    return bool(extent > _MAX_EXTENT_RATIO * (bounds[:, 2:] - bounds[:, :2]).max())
