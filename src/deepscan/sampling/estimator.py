"""The estimator of a total and its confidence interval, on plain arrays.

The total is the difference estimator: the number of detections plus the Horvitz-Thompson total of
the corrections. The interval is a score interval, which allows for skewed corrections.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from deepscan.geo.geometry import Array

#: With fewer plots, the variance estimate is too unreliable for an interval.
MIN_PLOTS = 8
#: The same limit for the number of plots that contain an object.
MIN_OCCUPIED_PLOTS = 3
#: A plot with at least this many objects may be part of a colony.
_MIN_COLONY_COUNT = 20


class PlotCounts(NamedTuple):
    """The checked plots of one or more draws. Every array has one value per plot.

    Attributes:
        detected_counts: The number of detections.
        true_counts: The number of objects after correction.
        inclusion_probabilities: The probability that the plot was both drawn and checked.
        draw_weights: The fraction of all checked plots that come from the plot's draw.
        min_inclusion_probabilities: `CellSample.min_inclusion_probability` of the plot's draw,
            multiplied by the fraction of its stratum that was checked.
        strata: The stratum of the plot, as any integer. Each stratum must have a checked plot.
    """

    detected_counts: Array
    true_counts: Array
    inclusion_probabilities: Array
    draw_weights: Array
    min_inclusion_probabilities: Array
    strata: Array


class Estimate(NamedTuple):
    """An estimated total. Values that the plots do not support are NaN.

    Attributes:
        total: The estimated number of objects.
        low: The lower bound of the 95% confidence interval.
        high: Its upper bound.
        plots_to_halve: The number of additional plots that would halve the interval's width.
        note: Why there is no interval, or a caveat about the interval, or `""`.
    """

    total: float = np.nan
    low: float = np.nan
    high: float = np.nan
    plots_to_halve: float = np.nan
    note: str = ""


def estimate_total(detection_count: int, plots: PlotCounts) -> Estimate:
    """Estimate the true number of objects in a survey, with a 95% confidence interval.

    Args:
        detection_count: The number of detections in the whole survey.
        plots: The detected and true counts of the checked plots.
    """
    weights = plots.draw_weights / plots.inclusion_probabilities
    corrections = plots.true_counts - plots.detected_counts
    # The objects that were seen in the plots are a lower bound on the total.
    observed_count = float(plots.true_counts @ plots.draw_weights)
    total = max(detection_count + float(corrections @ weights), observed_count)

    if (plots.inclusion_probabilities >= 1).all():
        return Estimate(total, total, total, 0)  # The plots are a census.
    if reason := _find_insufficient_sample_reason(detection_count, plots, weights):
        return Estimate(total, note=reason)

    lower_margins, upper_margins = _compute_margins(plots)
    widths = lower_margins + upper_margins
    return Estimate(
        total,
        low=max(total - lower_margins[0], observed_count),
        high=total + upper_margins[0],
        plots_to_halve=int(np.argmax(widths <= widths[0] / 2)),
        note=_get_colony_note(plots, weights, total),
    )


def _find_insufficient_sample_reason(
    detection_count: int, plots: PlotCounts, weights: Array
) -> str | None:
    """Return why the plots support no interval, or `None` if they support one."""
    plot_count = len(weights)
    if plot_count < MIN_PLOTS:
        return f"too few plots: {plot_count}, and an interval needs {MIN_PLOTS}"
    occupied_count = np.count_nonzero(plots.true_counts)
    covers_most_detections = occupied_count and plots.detected_counts.sum() > detection_count / 2
    if occupied_count < MIN_OCCUPIED_PLOTS and not covers_most_detections:
        return f"too few plots hold any: {occupied_count} of {plot_count}"
    if plots.detected_counts @ weights < detection_count / 2:
        return "the plots missed the ground that holds most detections"
    return None


class _StratumMoments(NamedTuple):
    """The sampling error of one stratum's total of corrections.

    Attributes:
        variance: Its estimated variance.
        third_moment: Its estimated third central moment.
        degrees_of_freedom: Those of `variance`.
        negative_step: The size of the largest negative term, or of one false positive if larger.
        positive_step: The size of the largest positive term, or of one missed object if larger.
    """

    variance: float
    third_moment: float
    degrees_of_freedom: float
    negative_step: float
    positive_step: float


def _compute_stratum_moments(plots: PlotCounts) -> _StratumMoments:
    """Compute the moments from the plots of one stratum, whose probabilities are all below 1."""
    weights = plots.draw_weights / plots.inclusion_probabilities
    terms = (plots.true_counts - plots.detected_counts) * weights
    exclusions = 1 - plots.inclusion_probabilities
    # Deville's estimator. A plot that was almost certain to be drawn adds almost no information.
    effective_count = max(exclusions.sum() ** 2 / (exclusions @ exclusions), 2)
    residuals = terms - np.average(terms, weights=exclusions) if len(terms) > 1 else terms

    false_positive_steps = (exclusions * weights)[plots.detected_counts > 0]
    false_positive_step = false_positive_steps.mean() if len(false_positive_steps) else 0
    miss_step = np.mean(plots.draw_weights * (1 / plots.min_inclusion_probabilities - 1))
    return _StratumMoments(
        variance=exclusions @ residuals**2 * effective_count / (effective_count - 1),
        third_moment=exclusions**2 @ residuals**3,
        degrees_of_freedom=effective_count - 1,
        negative_step=max(-(exclusions * terms).min(), false_positive_step),
        positive_step=max((exclusions * terms).max(), miss_step),
    )


def _compute_margins(plots: PlotCounts) -> Array:
    """Compute the distances from the total to the interval's lower and upper bounds.

    A sample that misses the worst plots underestimates both the total and its variance. So, as in
    Wilson's interval, each bound uses the variance that would hold if it were the true total.
    Errors that add up to `margin` in steps of `step` add `step * margin` to the variance, so

        margin ** 2 = t ** 2 * variance + z ** 2 * step * margin.

    Like Fay and Feuer's interval for weighted counts, it assumes the largest step. Towards the
    short tail of the corrections, the step is reduced by the rate at which the variance falls.

    Returns:
        An array of shape (2, 4 * N) for N plots. Column k holds the margins that are expected after
        a further draw of k plots, so column 0 holds those of the present sample.
    """
    is_random = plots.inclusion_probabilities < 1  # The other plots have no sampling error.
    masks = [is_random & (plots.strata == stratum) for stratum in set(plots.strata[is_random])]
    moments = [_compute_stratum_moments(PlotCounts(*(v[mask] for v in plots))) for mask in masks]
    variances, third_moments, stratum_dofs, *stratum_steps = np.transpose(moments)
    variance = variances.sum()
    # Satterthwaite's approximation.
    dof = variance**2 / (variances**2 / stratum_dofs).sum() if variance else stratum_dofs.sum()
    variance_slope = third_moments.sum() / (variance or 1)
    steps = np.max(stratum_steps, axis=1) - np.clip([variance_slope, -variance_slope], 0, None)

    plot_count = len(is_random)
    added_counts = np.arange(4 * plot_count)
    current_fractions = plot_count / (plot_count + added_counts)
    mean_probability = plots.inclusion_probabilities[is_random].mean()
    # The finite population correction of the further draw, and its variance relative to this one's.
    added_exclusions = (1 - mean_probability * added_counts / plot_count).clip(0)
    variance_ratios = added_counts / plot_count * added_exclusions / (1 - mean_probability)
    t_quantiles = stdtrit(dof + added_counts, 0.975)
    shifts = ndtri(0.975) ** 2 * steps[:, None] / 2
    variance_terms = t_quantiles**2 * variance * (1 + variance_ratios)
    return current_fractions * (shifts + np.sqrt(shifts**2 + variance_terms))


def _get_colony_note(plots: PlotCounts, weights: Array, total: float) -> str:
    """Return a caveat if most objects occupy under 5% of the area: the rest may hide a colony."""
    is_dense = plots.true_counts >= _MIN_COLONY_COUNT
    dense_total = plots.true_counts[is_dense] @ weights[is_dense]
    if dense_total > total / 2 and weights[is_dense].sum() < weights.sum() / 20:
        return "it assumes that no colony went wholly undetected"
    return ""
