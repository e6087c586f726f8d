"""Vectorized conversion of binary masks to polygons that follow pixel edges.

Along each row of the pixel grid, consecutive polygon vertices pair up into horizontal edges, and
along each column into vertical edges. That gives the successor of every vertex, so all rings are
traced at once, without a walk from pixel to pixel.
"""

from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import ArrayLike
from scipy import ndimage
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, connected_components

from deepscan.geo.geometry import Array

#: The number of vertices at the center of 2 x 2 pixels, by their marching-squares code. The bits
#: of the code are 1 for top left, 2 for top right, 4 for bottom left and 8 for bottom right.
_VERTEX_COUNTS = np.array([0, 1, 1, 0, 1, 0, 2, 1, 1, 2, 0, 1, 0, 1, 1, 0])
_MAIN_DIAGONAL_CODE = 1 + 8


def polygonize_masks(masks: Sequence[Array], origins: ArrayLike) -> Array:
    """Convert each binary mask to one geometry. Regions are 4-connected, and may have holes.

    Args:
        masks: N boolean arrays of shape (height, width), which may differ in size.
        origins: (N, 2) x and y of the top left corner of each mask, in output pixels.

    Returns:
        (N,) geometries: a `Polygon` for a mask with one region, a `MultiPolygon` for several, and
        an empty `Polygon` for none.
    """
    geometries = np.full(len(masks), shapely.Polygon(), object)
    # Stack the masks vertically, one empty row apart, to trace them in one pass.
    heights = np.array([len(mask) + 1 for mask in masks], int)
    tops = heights.cumsum() - heights
    max_width = max((mask.shape[1] for mask in masks), default=0)
    stacked = np.zeros((heights.sum(), max_width), bool)
    for top, mask in zip(tops.tolist(), masks, strict=True):
        stacked[top : top + len(mask), : mask.shape[1]] = mask
    if not stacked.any():
        return geometries

    xy, vertex_rings, ring_regions = _find_rings(stacked)
    vertex_masks = np.arange(len(masks)).repeat(heights)[xy[:, 1]]
    offsets = origins - np.column_stack([np.zeros_like(tops), tops])
    xy = xy + offsets.take(vertex_masks, axis=0)
    polygons = shapely.polygons(shapely.linearrings(xy, indices=vertex_rings), indices=ring_regions)

    first_rings = ring_regions.searchsorted(np.arange(len(polygons)))
    polygon_masks = vertex_masks[vertex_rings.searchsorted(first_rings)]
    is_single = np.bincount(polygon_masks)[polygon_masks] == 1
    geometries[polygon_masks[is_single]] = polygons[is_single]
    if not is_single.all():
        shapely.multipolygons(
            polygons[~is_single], indices=polygon_masks[~is_single], out=geometries
        )
    return geometries


def _find_rings(mask: Array) -> tuple[Array, Array, Array]:
    """Trace the shell and the holes of every 4-connected region of a non-empty `mask`.

    Returns:
        The (V, 2) x and y of the vertices in ring order, the (V,) ring index of each vertex, and
        the (R,) region index of each ring. The shell of a region precedes its holes.
    """
    padded = np.pad(mask.astype(np.uint8), 1)
    regions, _ = ndimage.label(padded)
    pair_codes = padded[:, :-1] + 2 * padded[:, 1:]
    codes = pair_codes[:-1] + 4 * pair_codes[1:]
    # There is a vertex wherever the horizontal gradient differs between two adjacent rows.
    gradients = np.diff(padded.view(np.int8))
    y, x = np.divmod(np.flatnonzero(gradients[:-1] != gradients[1:]), codes.shape[1])
    vertex_counts = _VERTEX_COUNTS[codes[y, x]]
    y, x = y.repeat(vertex_counts), x.repeat(vertex_counts)
    vertices = np.arange(len(x))

    # A saddle point has two coincident vertices, of which the first ends the edge to the left. Its
    # vertical edge turns around a foreground pixel, unless both foreground pixels belong to one
    # region, where that would make a ring touch itself.
    saddles = np.flatnonzero((np.diff(x) == 0) & (np.diff(y) == 0))
    rows, columns = y[saddles], x[saddles]
    is_main_diagonal = codes[rows, columns] == _MAIN_DIAGONAL_CODE
    upper_regions = regions[rows, columns + ~is_main_diagonal]
    lower_regions = regions[rows + 1, columns + is_main_diagonal]
    is_same_region = upper_regions == lower_regions
    tie_breakers = np.zeros(len(x), int)
    tie_breakers[saddles + (is_main_diagonal != is_same_region)] = 1

    # Vertices 2k and 2k + 1 (`index ^ 1`) share an edge: a vertical one in column-major order, and
    # a horizontal one in row-major order.
    column_major = np.argsort((x * len(padded) + y) * 2 + tie_breakers, kind="stable")
    successors = np.empty_like(vertices)
    successors[column_major] = column_major[vertices ^ 1]
    # A horizontal edge points right if its region lies below it, and otherwise left.
    is_region_below = padded[y[::2] + 1, x[::2] + 1]
    edge_starts = vertices[::2] + 1 - is_region_below
    successors[edge_starts] = edge_starts ^ 1

    _, vertex_rings = connected_components(
        _build_successor_graph(successors), directed=True, connection="strong"
    )
    ring_starts = np.full(vertex_rings.max() + 1, len(x))
    np.minimum.at(ring_starts, vertex_rings, vertices)
    ring_regions = regions[y[ring_starts] + is_region_below[ring_starts // 2], x[ring_starts] + 1]
    ring_order = np.lexsort([ring_starts, ring_regions])  # A shell starts before its holes.

    # Link the end of each ring to the start of the next, so that one traversal orders all vertices.
    ring_ends = np.flatnonzero(successors == ring_starts[vertex_rings])
    next_rings = np.empty_like(ring_order)
    next_rings[ring_order] = np.roll(ring_order, -1)
    successors[ring_ends] = ring_starts[next_rings[vertex_rings[ring_ends]]]
    path = breadth_first_order(
        _build_successor_graph(successors), ring_starts[ring_order[0]], return_predecessors=False
    )
    xy = np.column_stack([x[path], y[path]])
    return xy, np.argsort(ring_order)[vertex_rings[path]], ring_regions[ring_order] - 1


def _build_successor_graph(successors: Array) -> csr_array:
    """Build the adjacency matrix with one edge from each node `i` to `successors[i]`."""
    node_count = len(successors)
    row_pointers = np.arange(node_count + 1, dtype=np.int32)
    edges = np.ones(node_count), successors.astype(np.int32), row_pointers
    return csr_array(edges, shape=(node_count, node_count))
