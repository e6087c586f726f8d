"""The sliding-window grid of a raster, and the spans of windows into which work is sharded.

Window bounds are computed from their indices on demand, so a grid takes constant memory.
All lengths and coordinates are in raster pixels.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import ArrayLike

from deepscan.geo.geometry import Array


@dataclass(frozen=True)
class GridAxis:
    """The window positions along one axis. The last window is shifted back to end at `length`.

    The order of the fields is part of the checkpoint key.
    """

    length: int
    window_size: int
    stride: int

    @classmethod
    def from_overlap(
        cls, length: int, window_size: int, overlap: float, alignment: int = 1
    ) -> GridAxis:
        """Cover `length` pixels with overlapping windows.

        Args:
            length: The size of the raster along this axis.
            window_size: The size of a window. It is clipped to `length`.
            overlap: The fraction of `window_size` that adjacent windows have in common.
            alignment: Every window edge is rounded down to a multiple of this.
        """
        length, window_size = length // alignment, window_size // alignment
        stride = window_size - int(window_size * overlap)
        return cls(length * alignment, min(window_size, length) * alignment, stride * alignment)

    @classmethod
    def from_window_count(
        cls, length: int, window_size: int, window_count: int, alignment: int = 1
    ) -> GridAxis:
        """Cover `length` pixels with `window_count` evenly spaced windows. See `from_overlap`."""
        length, window_size = length // alignment, window_size // alignment
        stride = window_size
        if window_count > 1:
            stride = _round_up_quotient(length - window_size, window_count - 1)
        return cls(
            length * alignment, min(window_size, length) * alignment, max(1, stride) * alignment
        )

    def __len__(self) -> int:
        return _round_up_quotient(self.length - self.window_size, self.stride) + 1

    def compute_starts(self, indices: ArrayLike) -> Array:
        """Return the start coordinate of each window in `indices`."""
        return np.minimum(np.asarray(indices) * self.stride, self.length - self.window_size)

    def find_overlapping(self, low: float, high: float) -> Array:
        """Return the sorted indices of the windows that overlap the open interval (low, high)."""
        window_count = len(self)
        first = max(int((low - self.window_size) // self.stride), 0)
        stop = min(int(high // self.stride) + 2, window_count)
        candidates = np.arange(min(first, window_count - 1), stop)
        starts = self.compute_starts(candidates)
        return candidates[(starts < high) & (starts + self.window_size > low)]


@dataclass(frozen=True)
class WindowGrid:
    """The windows of one raster, indexed from 0 in row-major order."""

    x: GridAxis
    y: GridAxis

    def __len__(self) -> int:
        return len(self.x) * len(self.y)

    def compute_bounds(self, indices: ArrayLike) -> Array:
        """Return xmin, ymin, xmax, ymax: shape (4,) for one index, or (N, 4) for N indices."""
        rows, columns = np.divmod(np.asarray(indices), len(self.x))
        x, y = self.x.compute_starts(columns), self.y.compute_starts(rows)
        return np.stack([x, y, x + self.x.window_size, y + self.y.window_size], axis=-1)

    def find_overlapping(self, bounds: Array) -> Array:
        """Return the sorted indices of the windows that overlap any of (N, 4) `bounds`, N > 0."""
        indices = []
        for xmin, ymin, xmax, ymax in bounds.tolist():
            rows = self.y.find_overlapping(ymin, ymax)
            columns = self.x.find_overlapping(xmin, xmax)
            indices.append((rows[:, None] * len(self.x) + columns).ravel())
        return np.unique(np.concatenate(indices))

    def find_near_geometry(self, geometry: shapely.Geometry, margin: float = 0) -> Array:
        """Return the sorted indices of the windows within `margin` pixels of a polygonal area."""
        indices = [np.empty(0, np.int64)]
        if geometry.is_empty:
            return indices[0]
        left, top, right, bottom = geometry.bounds
        for row in self.y.find_overlapping(top - margin, bottom + margin):
            y = self.y.compute_starts(row)
            strip = shapely.box(left - 1, y - margin, right + 1, y + self.y.window_size + margin)
            parts = shapely.get_parts(shapely.intersection(geometry, strip))
            for xmin, _, xmax, _ in shapely.bounds(parts[shapely.area(parts) > 0]):
                columns = self.x.find_overlapping(xmin - margin, xmax + margin)
                indices.append(row * len(self.x) + columns)
        return np.unique(np.concatenate(indices))


class WindowSpan(NamedTuple):
    """The windows [start, stop) of one raster: the unit of sharding and of resuming."""

    raster_index: int
    start: int
    stop: int


def count_windows(spans: Iterable[WindowSpan]) -> int:
    """Return the total number of windows in `spans`."""
    return sum(span.stop - span.start for span in spans)


def shard_spans(
    spans: Sequence[WindowSpan], shard_index: int, shard_count: int
) -> list[WindowSpan]:
    """Return one of `shard_count` contiguous shards, whose sizes differ by at most one window."""
    window_count = count_windows(spans)
    shard_start = window_count * shard_index // shard_count
    shard_stop = window_count * (shard_index + 1) // shard_count
    shard = []
    offset = 0  # The number of windows in the preceding spans.
    for raster_index, start, stop in spans:
        clipped_start = max(start, start + shard_start - offset)
        clipped_stop = min(stop, start + shard_stop - offset)
        if clipped_start < clipped_stop:
            shard.append(WindowSpan(raster_index, clipped_start, clipped_stop))
        offset += stop - start
    return shard


def _round_up_quotient(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
