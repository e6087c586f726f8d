"""The coverage of the interval, over seeded draws from simulated grids."""

import numpy as np
import pytest

from deepscan.sampling.design import draw_cells
from deepscan.sampling.estimator import PlotCounts, estimate_total


def estimate_from_draw(areas, true_counts, detected_counts, plot_count, seed):
    sample = draw_cells(areas, detected_counts, plot_count, [seed])
    plots = PlotCounts(
        detected_counts[sample.cell_indices],
        true_counts[sample.cell_indices],
        sample.inclusion_probabilities,
        np.ones(plot_count),
        np.full(plot_count, sample.min_inclusion_probability),
        sample.strata,
    )
    return estimate_total(detected_counts.sum(), plots)


def test_estimate_is_unbiased_with_partial_cells_and_colony():
    rng = np.random.default_rng(0)
    areas = np.r_[rng.uniform(0.05, 1, 100), np.ones(200)]
    true_counts = rng.poisson(areas * np.r_[np.full(296, 0.5), np.full(4, 150)])
    detections = rng.binomial(true_counts, 0.7)
    estimates = [estimate_from_draw(areas, true_counts, detections, 20, s) for s in range(400)]
    total, low, high = np.transpose([estimate[:3] for estimate in estimates])
    assert "no colony went wholly undetected" in estimates[-1].note
    assert total.mean() == pytest.approx(true_counts.sum(), rel=0.01)
    assert np.mean((low <= true_counts.sum()) & (true_counts.sum() <= high)) >= 0.93


@pytest.mark.parametrize(
    ("densities", "recalls", "plot_count", "max_half_width"),
    [
        pytest.param([30] * 45, [0.05] * 5 + [0.6] * 40, 12, 0.4, id="shaded canopy"),
        pytest.param(
            np.geomspace(10, 80, 45), np.geomspace(0.9, 0.25, 45), 12, 0.45, id="dense canopy"
        ),
        pytest.param([400] * 4 + [*np.geomspace(1, 20, 30)], 0.7, 8, 0.1, id="certain plots"),
        pytest.param(np.geomspace(1, 35, 100), 0.6, 20, 0.25, id="town"),
    ],
)
def test_interval_covers_truth_without_excess_width(densities, recalls, plot_count, max_half_width):
    rng = np.random.default_rng(1)
    true_counts = rng.poisson(densities)
    detections, areas = rng.binomial(true_counts, recalls), np.ones(len(true_counts))
    low, high = np.transpose(
        [estimate_from_draw(areas, true_counts, detections, plot_count, s)[1:3] for s in range(400)]
    )
    assert np.mean((low <= true_counts.sum()) & (true_counts.sum() <= high)) >= 0.93
    assert np.mean(high - low) / 2 < max_half_width * true_counts.sum()


def test_certain_plots_shift_interval_without_changing_its_width():
    detected, true = np.array([3, 0, 5, 2, 4, 1, 6, 2]), np.array([4, 2, 5, 7, 3, 1, 9, 2])

    def estimate_with_certain_plots(count):
        probabilities = np.r_[np.ones(count), np.full(8, 0.1)]
        plots = PlotCounts(
            np.r_[np.full(count, 50), detected],
            np.r_[np.full(count, 90), true],
            probabilities,
            np.ones(8 + count),
            probabilities,
            probabilities < 1,
        )
        return np.array(estimate_total(230 + 50 * count, plots)[:3])

    assert estimate_with_certain_plots(4) == pytest.approx(estimate_with_certain_plots(0) + 360)
