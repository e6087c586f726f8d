"""Spatial queries on the windows of one raster.

An interior edge is a window edge that is not on the raster's border. Only interior edges can
truncate an object. All coordinates are in the raster's pixels.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely

from deepscan.geo.geometry import Array

#: For xmin, ymin, xmax and ymax, the sign of the direction that points into the window.
_INWARD = np.array([1, 1, -1, -1])


@dataclass(frozen=True)
class WindowSet:
    """The W predicted windows that the merger currently holds.

    Attributes:
        indices: The windows' indices in the raster, ascending. The `window_rows` argument of the
            methods holds positions in this array, not these indices.
        bounds: W x 4 `xmin, ymin, xmax, ymax`.
        extent: The bounds of the whole raster.
    """

    indices: Array
    bounds: Array
    extent: Array

    def __getitem__(self, rows: Array) -> WindowSet:
        return WindowSet(self.indices[rows], self.bounds[rows], self.extent)

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree(shapely.box(*self.bounds.T))

    def compute_margins(self, window_rows: Array, bounds: Array) -> Array:
        """Return the distance from each box to the nearest interior edge of its window.

        Args:
            window_rows: The window of each of N boxes.
            bounds: N x 4 boxes. One box of shape (4,) is measured against every window.

        Returns:
            N distances: negative outside the window, infinite if it has no interior edge.
        """
        is_on_border = self.bounds == self.extent
        interior_edges = np.where(is_on_border, [-np.inf, -np.inf, np.inf, np.inf], self.bounds)
        gaps = (bounds - interior_edges[window_rows]) * _INWARD
        return np.minimum(np.minimum(gaps[:, 0], gaps[:, 1]), np.minimum(gaps[:, 2], gaps[:, 3]))

    def has_largest_margin(self, window_rows: Array, points: Array) -> Array:
        """Return whether no other window gives each of N x 2 `points` a larger margin."""
        point_bounds = np.tile(points, 2)
        point_rows, containing_rows = self._tree.query(shapely.points(points))
        margins = self.compute_margins(containing_rows, point_bounds[point_rows])
        largest_margins = np.full(len(points), -np.inf)
        np.maximum.at(largest_margins, point_rows, margins)
        return self.compute_margins(window_rows, point_bounds) >= largest_margins

    def is_isolated(self, window_rows: Array, bounds: Array, distance: float) -> Array:
        """Return whether each of N x 4 `bounds` is over `distance` from every other window.

        The test is conservative: it can return false for an isolated box, but never the reverse.
        """
        rows, neighbors = self._tree.query(self._tree.geometries)
        is_distinct = rows != neighbors
        rows, neighbors = rows[is_distinct], neighbors[is_distinct]
        # Exclude each neighbor by insetting the window side on which its overlap is shallowest.
        depths = (self.bounds[neighbors][:, [2, 3, 0, 1]] - self.bounds[rows]) * _INWARD
        insets = np.full(self.bounds.shape, -np.inf)
        np.maximum.at(insets, (rows, depths.argmin(axis=1)), depths.min(axis=1) + distance)
        return (bounds * _INWARD > (self.bounds * _INWARD + insets)[window_rows]).all(axis=1)
