"""95% confidence intervals for F1 and the count bias.

Errors are spatially correlated, so objects are not independent samples. The intervals come from a
block jackknife, which omits one spatial block at a time. Throughout, `blocks` is a table with the
columns tp, fp and fn, as `count_by_block` returns it.
"""

from collections.abc import Callable
from typing import Final, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from deepscan.geo.geometry import Array

TOO_FEW_LABELS: Final = "too few labels to tell"
#: The approximate number of blocks. Every plot or image gets at least one.
_TARGET_BLOCK_COUNT = 20
#: With fewer labels or labeled blocks, an interval is too unreliable to support a verdict.
_MIN_LABEL_COUNT = 50
_MIN_LABELED_BLOCK_COUNT = 5
#: With fewer blocks, no interval is computed.
_MIN_JACKKNIFE_BLOCK_COUNT = 3


class IntervalEstimate(NamedTuple):
    """A value and the limits of its 95% confidence interval, which are NaN if it has none."""

    value: float
    low: float = np.nan
    high: float = np.nan


def format_interval(estimate: IntervalEstimate, format_spec: str) -> str:
    """Format the value, and its interval if it has one, with a `format_spec` such as ".3f"."""
    value, low, high = (format(number, format_spec) for number in estimate)
    if not np.isfinite(estimate.low):
        return value
    return f"{value} (95% interval {low} to {high})"


def count_by_block(outcomes: pd.DataFrame, label_size: float) -> pd.DataFrame:
    """Divide the labeled regions into blocks, and count the outcomes in each.

    The blocks depend only on the labels, so two evaluations of the same labels share them.

    Args:
        outcomes: One row per match, false positive and missed label, with the columns `outcome`
            ("tp", "fp" or "fn"), `region` (the ID of its plot or mosaic), `x` and `y`.
        label_size: The median side length of a label, in the unit of `x` and `y`.

    Returns:
        The columns tp, fp and fn, indexed by region, block column and block row.
    """
    region_codes, regions = pd.factorize(outcomes["region"], sort=True)
    xy = outcomes[["x", "y"]].to_numpy(float)
    is_label = (outcomes["outcome"] != "fp").to_numpy()
    labels_by_region = pd.DataFrame(xy[is_label]).groupby(region_codes[is_label])
    minima = labels_by_region.min().reindex(range(len(regions))).fillna(0).to_numpy()
    maxima = labels_by_region.max().reindex(range(len(regions))).fillna(0).to_numpy()
    extents = (maxima - minima).clip(1e-9)

    # A region gets blocks in proportion to its labels. They are squares at least 3 labels wide.
    label_counts = np.bincount(region_codes[is_label], minlength=len(regions))
    block_counts = (label_counts / max(is_label.sum(), 1) * _TARGET_BLOCK_COUNT).clip(1)
    block_sizes = np.maximum(
        np.sqrt(extents.prod(axis=1) / block_counts), extents.max(axis=1) / block_counts
    ).clip(3 * label_size)
    grid_shapes = (extents / block_sizes[:, None] + 1e-6).astype(int).clip(1)[region_codes]
    relative_xy = (xy - minima[region_codes]) / extents[region_codes]
    cells = (relative_xy * grid_shapes).clip(0, grid_shapes - 1).astype(int)

    keys = [region_codes, *cells.T, outcomes["outcome"].to_numpy()]
    counts = outcomes.groupby(keys).size().unstack(fill_value=0)
    counts = counts.reindex(columns=["tp", "fp", "fn"], fill_value=0)
    return counts.rename(index=dict(enumerate(regions)), level=0)


def has_too_few_labels(blocks: pd.DataFrame) -> bool:
    """Return whether the labels are too few, or in too few blocks, to support a verdict."""
    label_counts = blocks["tp"] + blocks["fn"]
    return bool(
        label_counts.sum() < _MIN_LABEL_COUNT
        or np.count_nonzero(label_counts) < _MIN_LABELED_BLOCK_COUNT
    )


def estimate_f1(blocks: pd.DataFrame) -> IntervalEstimate:
    """Estimate F1, with a Wilson score interval at the blocks' effective sample size.

    The interval is computed for the Jaccard index tp / (tp + fp + fn), which is a proportion, and
    then converted to F1.
    """
    counts = blocks.to_numpy(float)
    f1 = float(_compute_f1(counts.sum(axis=0)))
    if len(counts) < _MIN_JACKKNIFE_BLOCK_COUNT:
        return IntervalEstimate(f1)
    jaccard = f1 / (2 - f1)
    variance, t = _run_jackknife(counts, lambda totals: totals[..., 0] / totals.sum(axis=-1))
    sample_size = counts.sum()
    if variance:
        sample_size = min(sample_size, jaccard * (1 - jaccard) / variance)
    center = jaccard + t**2 / sample_size / 2
    half_width = t * np.sqrt(jaccard * (1 - jaccard) / sample_size + (t / sample_size / 2) ** 2)
    jaccard_limits = (center + np.array([-half_width, half_width])) / (1 + t**2 / sample_size)
    low, high = (2 * jaccard_limits / (1 + jaccard_limits)).round(12).tolist()
    return IntervalEstimate(f1, low, high)


def estimate_count_bias(blocks: pd.DataFrame) -> IntervalEstimate:
    """Estimate the number of predictions divided by the number of labels, minus 1."""
    counts = np.c_[blocks["tp"] + blocks["fp"], blocks["tp"] + blocks["fn"]].astype(float)
    prediction_count, label_count = counts.sum(axis=0)
    if not label_count:
        return IntervalEstimate(np.nan)
    bias = float(prediction_count / label_count - 1)
    if len(counts) < _MIN_JACKKNIFE_BLOCK_COUNT:
        return IntervalEstimate(bias)
    # The interval is symmetric in the log ratio, because the ratio is bounded only from below.
    variance, t = _run_jackknife(counts, lambda totals: np.log(totals + 0.5) @ [1, -1])
    factor = np.exp(t * np.sqrt(variance + label_count**-2))
    low = prediction_count / label_count / factor - 1
    high = max(prediction_count, 1) / label_count * factor - 1
    return IntervalEstimate(bias, float(low), float(high))


def estimate_f1_gain(blocks_before: pd.DataFrame, blocks_after: pd.DataFrame) -> IntervalEstimate:
    """Estimate the increase in F1 between two evaluations, paired by block."""
    tables = blocks_before.align(blocks_after)
    counts = np.hstack([table.fillna(0).to_numpy(float) for table in tables])

    def compute_gain(totals: Array) -> Array:
        return _compute_f1(totals[..., 3:]) - _compute_f1(totals[..., :3])

    gain = float(compute_gain(counts.sum(axis=0)))
    if len(counts) < _MIN_JACKKNIFE_BLOCK_COUNT:
        return IntervalEstimate(gain)
    variance, t = _run_jackknife(counts, compute_gain)
    # The added variance is that of one object, so that equal counts do not give a width of 0.
    half_width = float(t * np.sqrt(variance + (2 / counts.sum()) ** 2))
    return IntervalEstimate(gain, max(gain - half_width, -1), min(gain + half_width, 1))


def _compute_f1(counts: Array) -> Array:
    """Return F1 for counts whose last axis is tp, fp, fn."""
    with np.errstate(invalid="ignore"):
        return 2 * counts[..., 0] / (counts[..., 0] + counts.sum(axis=-1))


def _run_jackknife(counts: Array, statistic: Callable[[Array], Array]) -> tuple[float, float]:
    """Return the variance of a `statistic` of the column totals, and its 95% Student's t."""
    replicates = statistic(counts.sum(axis=0) - counts)
    variance = replicates.var() * (len(counts) - 1)
    # Kish's effective sample size: blocks with few objects add few degrees of freedom.
    object_counts = counts.sum(axis=1)
    effective_block_count = object_counts.sum() ** 2 / (object_counts**2).sum()
    return float(variance), float(stdtrit(max(effective_block_count - 1, 2), 0.975))
