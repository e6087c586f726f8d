"""The sampling design, on plain arrays: the size of the plots, and which grid cells are drawn."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deepscan.geo.geometry import Array

#: The side of a plot in meters, unless the detections are too sparse or too dense for it.
BASE_PLOT_SIZE_M = 20.0
#: An upper limit, because a model that misses most objects makes a dense survey look sparse.
_MAX_PLOT_SIZE_M = 100.0
#: The range of detections per plot that `select_plot_size` aims for.
_MIN_DETECTIONS_PER_PLOT, _MAX_DETECTIONS_PER_PLOT = 10, 30


class CellSample(NamedTuple):
    """A sample of grid cells.

    Attributes:
        cell_indices: The cells that were certain to be drawn, then the others. Each group is in
            random order, so that any prefix of it is a random sample of the group.
        inclusion_probabilities: The probability with which each of them was drawn.
        min_inclusion_probability: The lowest probability of any fully imaged cell in the grid,
            which is usually that of a cell with no detections.
    """

    cell_indices: Array
    inclusion_probabilities: Array
    min_inclusion_probability: float

    @property
    def strata(self) -> Array:
        """The stratum of each cell: 0 if it was certain to be drawn, and otherwise 1."""
        return (self.inclusion_probabilities < 1).astype(int)


def select_plot_size(area_m2: float, detection_counts: Array, plot_count: int) -> float:
    """Return the side in meters at which a plot holds about 10 to 30 detections.

    A colony does not shrink the plots, since they must also sample the empty area around it.

    Args:
        area_m2: The imaged area.
        detection_counts: The number of detections in each cell of side `BASE_PLOT_SIZE_M`.
        plot_count: The number of plots. Enlarged plots cover at most half of `area_m2`.
    """
    total = detection_counts.sum()
    if not total:
        return BASE_PLOT_SIZE_M
    mean_count = total * BASE_PLOT_SIZE_M**2 / area_m2
    if mean_count > _MAX_DETECTIONS_PER_PLOT:
        size = BASE_PLOT_SIZE_M * np.sqrt(_MAX_DETECTIONS_PER_PLOT / mean_count)
    else:
        # Half of the plots are drawn by area. The others have the density around a detection.
        neighbor_count = detection_counts @ (detection_counts - 1) / total
        drawn_count = (mean_count + max(neighbor_count, mean_count)) / 2
        size = BASE_PLOT_SIZE_M * np.sqrt(_MIN_DETECTIONS_PER_PLOT / drawn_count)
        size = max(min(size, _MAX_PLOT_SIZE_M, np.sqrt(area_m2 / 2 / plot_count)), BASE_PLOT_SIZE_M)
    return float(f"{size:.2g}")


def draw_cells(
    areas: Array, detection_counts: Array, sample_size: int, seed: Sequence[int]
) -> CellSample:
    """Draw cells without replacement, with probability based equally on area and on detections.

    Both a dense colony and the empty area around it therefore receive plots.

    Args:
        areas: The imaged area of each cell, in any unit.
        detection_counts: The number of detections in each cell, which may be weighted.
        sample_size: The number of cells to draw. All cells are drawn if there are fewer.
        seed: Entropy for the random generator.
    """
    area_terms = np.sqrt(areas)  # A count's standard deviation grows with the root of the area.
    size_measures = area_terms / area_terms.sum() + detection_counts / (detection_counts.sum() or 1)
    probabilities = _compute_inclusion_probabilities(size_measures, sample_size)

    rng = np.random.default_rng([*seed, sample_size])
    # Sorting by detections makes every systematic sample span the range from empty to dense.
    order = np.lexsort((rng.random(len(areas)), detection_counts))
    positions = rng.random() + np.arange(min(sample_size, len(areas)))
    selected = np.searchsorted(probabilities[order].cumsum()[:-1], positions, "right")
    cell_indices = rng.permutation(order[selected])
    cell_indices = cell_indices[np.argsort(probabilities[cell_indices] < 1, kind="stable")]
    min_probability = float(probabilities[areas >= np.median(areas)].min())
    return CellSample(cell_indices, probabilities[cell_indices], min_probability)


def _compute_inclusion_probabilities(size_measures: Array, sample_size: int) -> Array:
    """Return probabilities proportional to size that sum to `sample_size`, each capped at 1."""
    probabilities = np.ones(len(size_measures))
    is_certain = np.full(len(size_measures), sample_size >= len(size_measures))
    while not is_certain.all():
        remaining_count = sample_size - is_certain.sum()
        scaled = size_measures * remaining_count / size_measures[~is_certain].sum()
        probabilities = np.where(is_certain, 1, scaled)
        if probabilities.max() <= 1:
            break
        is_certain |= probabilities >= 1
    return probabilities
