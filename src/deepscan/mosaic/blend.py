"""Weighted blending of the class scores of overlapping windows into one class map.

Scores are needed only where windows overlap. Elsewhere a window's argmax is final, so it stores
only its classes there, unless probabilities are requested.
"""

import io
from collections.abc import Callable, Iterator
from types import EllipsisType
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from deepscan.geo.detections import NODATA_CLASS
from deepscan.geo.geometry import Array
from deepscan.geo.grid import GridAxis, WindowGrid


class ClassScores(NamedTuple):
    """The segmentation of one window, at the raster's resolution.

    Attributes:
        classes: Height x width uint8 class indices, with `NODATA_CLASS` on nodata pixels.
        left: Classes x rows x columns scores of the strip that overlaps the left neighbor.
        top: The same for the upper neighbor, or the whole window if probabilities are requested.
        right: The same for the right neighbor.
        bottom: The same for the lower neighbor.
    """

    classes: Array
    left: Array
    top: Array
    right: Array
    bottom: Array

    def pack(self) -> bytes:
        """Serialize the arrays for a checkpoint. Their order is part of the stored format."""
        buffer = io.BytesIO()
        for array in (self.classes, self.left, self.top, self.right, self.bottom):
            np.save(buffer, array)
        return buffer.getvalue()

    @classmethod
    def unpack(cls, packed: bytes) -> ClassScores:
        """Deserialize the output of `pack`."""
        buffer = io.BytesIO(packed)
        classes, left, top, right, bottom = (np.load(buffer) for _ in range(5))
        return cls(classes=classes, left=left, top=top, right=right, bottom=bottom)

    def get_scores(self, rows: slice, columns: slice) -> Array:
        """Return the scores of a rectangle in window pixels, which must lie inside one strip."""
        height, width = self.classes.shape
        if rows.stop <= self.top.shape[1]:
            return self.top[:, rows, columns]
        if columns.stop <= self.left.shape[2]:
            return self.left[:, rows, columns]
        bottom_start = height - self.bottom.shape[1]
        if rows.start >= bottom_start:
            return self.bottom[:, _translate_slice(rows, -bottom_start), columns]
        right_start = width - self.right.shape[2]
        return self.right[:, rows, _translate_slice(columns, -right_start)]


def get_overlap_slices(
    grid: WindowGrid, window_index: int, keep_all_scores: bool
) -> list[tuple[EllipsisType | slice, ...]]:
    """Return the indexers of a window's left, top, right and bottom strips, for `ClassScores`.

    Args:
        grid: The raster's window grid.
        window_index: The window's row-major index in `grid`.
        keep_all_scores: Make the top strip the whole window, and the other strips empty.
    """
    if keep_all_scores:
        left, top, right, bottom = 0, grid.y.window_size, 0, 0
    else:
        row, column = divmod(window_index, len(grid.x))
        left, right = _compute_overlaps(grid.x, column)
        top, bottom = _compute_overlaps(grid.y, row)
    x, y = grid.x.window_size - right, grid.y.window_size - bottom
    return [np.s_[..., :left], np.s_[..., :top, :], np.s_[..., x:], np.s_[..., y:, :]]


def blend_rows(
    grid: WindowGrid, read_scores: Callable[[int], ClassScores | None], probability_count: int
) -> Iterator[tuple[Array, Array]]:
    """Yield the class map from top to bottom, one strip per row of windows.

    Args:
        grid: The raster's window grid.
        read_scores: Called once per window index, in order. Returns `None` for a skipped window.
        probability_count: The number of classes if probabilities are requested, and otherwise 0.

    Yields:
        Rows x width uint8 classes, and `probability_count` x rows x width float32 probabilities.
        Pixels without data are `NODATA_CLASS` and NaN.
    """
    x_edges, y_edges = _compute_cell_edges(grid.x), _compute_cell_edges(grid.y)
    weights = np.outer(_compute_taper(grid.y.window_size), _compute_taper(grid.x.window_size))
    cache: dict[tuple[int, int], ClassScores] = {}
    for row in range(len(grid.y)):
        y, height = y_edges[row], y_edges[row + 1] - y_edges[row]
        cache = {
            (cached_row, cached_column): window
            for (cached_row, cached_column), window in cache.items()
            if y_edges[cached_row] + grid.y.window_size > y
        }
        classes = np.full((height, grid.x.length), NODATA_CLASS, np.uint8)
        probabilities = np.full((probability_count, *classes.shape), np.nan, np.float32)
        overlapping_rows = grid.y.find_overlapping(y, y + height).tolist()
        for column in range(len(grid.x)):
            window = read_scores(row * len(grid.x) + column)
            if window is None:
                continue
            cache[row, column] = window
            # No later window overlaps the cell from this window's origin to the next origins.
            x, width = x_edges[column], x_edges[column + 1] - x_edges[column]
            cell = classes[:, x : x + width]
            cell[:] = window.classes[:height, :width]
            overlapping_columns = grid.x.find_overlapping(x, x + width).tolist()
            contributors = [
                (x_edges[other_column], y_edges[other_row], cache[other_row, other_column])
                for other_row in overlapping_rows
                for other_column in overlapping_columns
                if (other_row, other_column) in cache
            ]
            # Earlier windows overlap the cell in a top strip, and below that in a left strip.
            top_height = min(window.top.shape[1], height)
            left_width = min(window.left.shape[2], width)
            for y0, y1, x1 in ((0, top_height, width), (top_height, height, left_width)):
                if y1 <= y0 or not x1:
                    continue
                scores = _average_scores(contributors, weights, x, y + y0, x + x1, y + y1)
                strip = cell[y0:y1, :x1]
                is_valid = strip != NODATA_CLASS
                np.copyto(strip, scores.argmax(axis=0), casting="unsafe", where=is_valid)
                if probability_count:
                    target = probabilities[:, y0:y1, x : x + x1]
                    np.copyto(target, softmax(scores.astype(np.float32), axis=0), where=is_valid)
        yield classes, probabilities


def _average_scores(
    windows: list[tuple[int, int, ClassScores]], weights: Array, x0: int, y0: int, x1: int, y1: int
) -> Array:
    """Return the weighted mean scores in a raster rectangle, given each window's x, y origin."""
    class_count = len(windows[0][2].top)
    # float64 preserves the order of float32 scores exactly where all windows agree.
    score_sum = np.zeros((class_count, y1 - y0, x1 - x0))
    weight_sum = np.zeros(score_sum.shape[1:])
    for x, y, window in windows:
        rows = slice(max(y0 - y, 0), min(y1 - y, weights.shape[0]))
        columns = slice(max(x0 - x, 0), min(x1 - x, weights.shape[1]))
        if rows.stop > rows.start and columns.stop > columns.start:
            target = np.s_[..., _translate_slice(rows, y - y0), _translate_slice(columns, x - x0)]
            score_sum[target] += window.get_scores(rows, columns) * weights[rows, columns]
            weight_sum[target] += weights[rows, columns]
    return score_sum / weight_sum


def _compute_cell_edges(axis: GridAxis) -> list[int]:
    """Return the start of each window on `axis`, followed by the length of the axis."""
    return [*axis.compute_starts(np.arange(len(axis))).tolist(), axis.length]


def _compute_taper(size: int) -> Array:
    """Return weights that fall toward both edges, where the network has the least context."""
    distance = np.arange(size) + 0.5
    return np.minimum(distance, distance[::-1]) ** 2


def _compute_overlaps(axis: GridAxis, index: int) -> tuple[int, int]:
    """Return the pixels that window `index` shares with the previous and with the next window."""
    previous_start, start, next_start = axis.compute_starts([index - 1, index, index + 1]).tolist()
    previous_overlap = previous_start + axis.window_size - start if index else 0
    next_overlap = start + axis.window_size - next_start if index + 1 < len(axis) else 0
    return previous_overlap, next_overlap


def _translate_slice(span: slice, offset: int) -> slice:
    return slice(span.start + offset, span.stop + offset)
