"""Vectorized operations on shapely geometries and bounding boxes. None modifies its input."""

from typing import Any

import numpy as np
import shapely
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from shapely import GeometryType

Array = NDArray[Any]
#: One shapely geometry, or an array of them.
type Geometries = Any

#: The fraction of its bounding box that a rectangle covers after a file has rounded its corners.
_MIN_BOX_COVERAGE = 0.995
_POLYGON_TYPES = (GeometryType.POLYGON, GeometryType.MULTIPOLYGON)


def translate_geometries(geometries: Array, offsets: Array, scale: ArrayLike = 1) -> Array:
    """Map the coordinates of each geometry to `xy * scale + offset`.

    Args:
        geometries: (N,) shapely geometries.
        offsets: (N, 2) x and y offsets, one row per geometry.
        scale: One factor, or (x, y) factors, for all geometries.
    """
    vertex_offsets = np.repeat(offsets, shapely.get_num_coordinates(geometries), axis=0)
    return shapely.transform(geometries, lambda xy: xy * scale + vertex_offsets)


def repair_geometries(geometries: Array) -> Array:
    """Replace each geometry except a point with its valid polygonal part, which may be empty."""
    repaired = geometries.copy()
    is_invalid = ~shapely.is_valid(repaired)
    repaired[is_invalid] = shapely.make_valid(
        repaired[is_invalid], method="structure", keep_collapsed=False
    )
    is_point = shapely.get_dimensions(repaired) == 0
    return np.where(is_point, repaired, extract_polygons(repaired))


def extract_polygons(geometries: Array) -> Array:
    """Drop the lines and points that clipping leaves in each geometry, which may empty it."""
    polygons = geometries.copy()
    is_other_type = ~np.isin(shapely.get_type_id(polygons), _POLYGON_TYPES)
    polygons[is_other_type] = shapely.buffer(polygons[is_other_type], 0)
    return polygons


def is_axis_aligned_box(geometries: Array) -> Array:
    """Return an (N,) mask of the geometries that fill their bounding box, within rounding."""
    bounds = shapely.bounds(geometries).reshape(-1, 4)
    return shapely.area(geometries) >= compute_box_areas(bounds) * _MIN_BOX_COVERAGE


def compute_box_areas(bounds: Array) -> Array:
    """Return the (N,) areas of (N, 4) xmin, ymin, xmax, ymax `bounds`."""
    return (bounds[:, 2] - bounds[:, 0]) * (bounds[:, 3] - bounds[:, 1])


def find_connected_components(node_count: int, first_nodes: Array, second_nodes: Array) -> Array:
    """Label the connected components of an undirected graph.

    Args:
        node_count: The number of nodes, including those without edges.
        first_nodes: (E,) index of one node of each edge.
        second_nodes: (E,) index of the other node of each edge.

    Returns:
        (node_count,) component labels, consecutive from 0.
    """
    edges = np.ones(len(first_nodes), bool), (first_nodes, second_nodes)
    adjacency = coo_array(edges, shape=(node_count, node_count))
    return connected_components(adjacency, directed=False)[1]
