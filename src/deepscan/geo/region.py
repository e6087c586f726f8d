"""`PixelRegion`: a set of pixels, stored as the signed corners of its outline.

The corners are the mixed second difference of the region's mask, so the mask is their cumulative
sum along both axes. Their number depends on the outline and not on the area. Adding, subtracting,
clipping and resampling regions are then arithmetic on the corners, without a geometric overlay.
"""

import base64
import itertools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely

from deepscan.geo.geometry import Array
from deepscan.geo.polygonize import polygonize_masks

#: Steps of a low-discrepancy sequence in two dimensions, for the sample offsets of `simplify`.
_OFFSET_STEPS = np.array([0.7548777, 0.5698403])


@dataclass(frozen=True, eq=False)
class PixelRegion:
    """A set of pixels. Bounds are xmin, ymin, xmax, ymax, with exclusive maxima.

    Attributes:
        corners: (N, 3) int64 x, y and non-zero weight, unique and in row-major order. A corner adds
            its weight to every pixel from column x and row y on. Coordinates are not negative.
    """

    corners: Array

    @classmethod
    def from_bounds(cls, bounds: Sequence[int] | Array) -> PixelRegion:
        """Create a rectangle from non-empty `bounds`."""
        x0, y0, x1, y1 = bounds
        return cls(np.array([[x0, y0, 1], [x1, y0, -1], [x0, y1, -1], [x1, y1, 1]], np.int64))

    @classmethod
    def from_mask(cls, mask: Array, x_edges: Array, y_edges: Array) -> PixelRegion:
        """Create the region of a boolean (h, w) `mask`, given its w + 1 and h + 1 cell edges."""
        weights = np.diff(np.diff(np.pad(mask, 1).view(np.int8), axis=0), axis=1)
        rows, columns = np.divmod(np.flatnonzero(weights != 0), weights.shape[1])
        corners = np.column_stack([x_edges[columns], y_edges[rows], weights[rows, columns]])
        return cls(corners.astype(np.int64))

    @classmethod
    def from_disjoint(cls, regions: Sequence[PixelRegion]) -> PixelRegion:
        """Create the union of `regions`, which must not overlap. None give the empty region."""
        return _merge_corners(
            np.concatenate([np.empty((0, 3), np.int64), *(region.corners for region in regions)])
        )

    @classmethod
    def parse(cls, text: str) -> PixelRegion:
        """Parse the output of `serialize`.

        Raises:
            ValueError: `text` is corrupt.
        """
        try:
            content = zlib.decompress(base64.b64decode(text, validate=True))
        except zlib.error as error:
            raise ValueError(f"Invalid pixel region: {error}") from error
        planes = np.frombuffer(content, np.uint8).reshape(4, -1)
        columns = np.ascontiguousarray(planes.T).view("<i4").reshape(3, -1).astype(np.int64)
        columns[:2] = columns[:2].cumsum(axis=1)
        return cls(columns.T)

    def serialize(self) -> str:
        """Encode the region as ASCII text. The encoding is part of the stored formats.

        The steps in x, the steps in y and the weights are little-endian int32, split into four byte
        planes, compressed with zlib and encoded in Base64.
        """
        columns = self.corners.T.copy()
        columns[:2] = np.diff(columns[:2], prepend=0)
        planes = columns.astype("<i4").view(np.uint8).reshape(-1, 4).T
        return base64.b64encode(zlib.compress(planes.tobytes())).decode()

    @property
    def area(self) -> int:
        """The number of pixels."""
        return int(self.corners.prod(axis=1).sum())

    def subtract(self, subset: PixelRegion) -> PixelRegion:
        """Return this region without `subset`, which must lie inside it."""
        return _merge_corners(np.concatenate([self.corners, subset.corners * [1, 1, -1]]))

    def translate(self, x: int, y: int) -> PixelRegion:
        """Return this region moved by `x` and `y` pixels."""
        return PixelRegion(self.corners + np.array([x, y, 0]))

    def clip(self, bounds: Sequence[int] | Array) -> PixelRegion:
        """Return the part of this region inside `bounds`."""
        corners = self.corners.copy()
        corners[:, :2] = corners[:, :2].clip(bounds[:2], bounds[2:])
        return _merge_corners(corners)

    def simplify(self, max_corner_count: int, attempt_count: int = 1) -> PixelRegion:
        """Resample to square cells just large enough for `max_corner_count` corners, at least 4.

        Each cell takes the value of one of its pixels. Unlike a majority vote, that preserves the
        area of speckle on average.

        Args:
            max_corner_count: A region with no more corners is returned unchanged.
            attempt_count: The number of positions in the cell to try. The one that best preserves
                the area is used.
        """
        if len(self.corners) <= max_corner_count:
            return self
        cell_size = 2
        while len((region := self._resample(cell_size, 0)).corners) > max_corner_count:
            cell_size += (cell_size + 1) // 2
        alternatives = (self._resample(cell_size, index) for index in range(1, attempt_count))
        area = self.area
        return min(itertools.chain([region], alternatives), key=lambda item: abs(item.area - area))

    def _resample(self, cell_size: int, attempt_index: int) -> PixelRegion:
        offset = ((0.5 + attempt_index * _OFFSET_STEPS) % 1 * cell_size).astype(int)
        xy = self.corners[:, :2]
        minimum, maximum = xy.min(axis=0), xy.max(axis=0)
        snapped = minimum - (minimum + offset - xy) // cell_size * cell_size
        snapped = np.where(xy == maximum, maximum, np.minimum(snapped, maximum))
        return _merge_corners(np.column_stack([snapped, self.corners[:, 2]]))

    def compute_mask(self, xs: Array, ys: Array) -> Array:
        """Return the (len(ys), len(xs)) mask at ascending pixel columns `xs` and rows `ys`."""
        x, y, weights = self.corners.T
        # The sums are 0 or 1, so an overflow of the partial sums is harmless.
        grid = np.zeros((len(ys) + 1, len(xs) + 1), np.int8)
        np.add.at(grid, (np.searchsorted(ys, y), np.searchsorted(xs, x)), weights.astype(np.int8))
        return grid.cumsum(axis=0, dtype=np.int8).cumsum(axis=1, dtype=np.int8)[:-1, :-1] != 0

    def to_geometry(self) -> shapely.Geometry:
        """Return the region as a polygon or multipolygon, which may be empty."""
        if not len(self.corners):
            return shapely.Polygon()
        xs, ys = np.unique(self.corners[:, 0]), np.unique(self.corners[:, 1])
        if len(xs) == len(ys) == 2:
            return shapely.box(xs[0], ys[0], xs[1], ys[1])
        (geometry,) = polygonize_masks([self.compute_mask(xs[:-1], ys[:-1])], [[0, 0]])

        def convert_to_pixels(indices: Array) -> Array:
            columns, rows = indices.astype(int).T
            return np.column_stack([xs[columns], ys[rows]]).astype(float)

        return shapely.transform(geometry, convert_to_pixels)


def _merge_corners(corners: Array) -> PixelRegion:
    """Sort (N, 3) `corners`, sum the weights of those that coincide, and drop the zero sums."""
    keys, inverse = np.unique(corners[:, 1] << 32 | corners[:, 0], return_inverse=True)
    weights = np.bincount(inverse, corners[:, 2], len(keys)).astype(np.int64)
    return PixelRegion(np.column_stack([keys & 0xFFFFFFFF, keys >> 32, weights])[weights != 0])
