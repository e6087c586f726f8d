"""The paired comparison of two evaluations of the same labels."""

from dataclasses import dataclass
from typing import Literal

import pandas as pd

from deepscan.errors import InputError
from deepscan.evaluation.intervals import (
    TOO_FEW_LABELS,
    IntervalEstimate,
    estimate_f1_gain,
    format_interval,
)
from deepscan.evaluation.report import Evaluation

#: A smaller difference in F1 is negligible.
_F1_EQUIVALENCE_MARGIN = 0.03
#: The minimums for a verdict. A paired difference needs fewer labels than either F1 does.
_MIN_LABEL_COUNT = 20
_MIN_LABELED_BLOCK_COUNT = 4


@dataclass(frozen=True)
class Comparison:
    """The change in F1 from one evaluation to another.

    Attributes:
        f1_gain: The second F1 minus the first.
        f1_gain_low: The lower limit of its 95% interval.
        f1_gain_high: The upper limit of its 95% interval.
        verdict: "better" or "worse" if the interval excludes 0, "about the same" if it lies within
            0.03 of 0, and otherwise "too few labels to tell".
    """

    f1_gain: float
    f1_gain_low: float
    f1_gain_high: float
    verdict: Literal["better", "worse", "about the same", "too few labels to tell"]

    def __str__(self) -> str:
        gain = IntervalEstimate(self.f1_gain, self.f1_gain_low, self.f1_gain_high)
        return f"F1 changes by {format_interval(gain, '+.3f')}: {self.verdict}"


def compare(before: Evaluation, after: Evaluation) -> Comparison:
    """Test whether `after` has a higher F1 than `before`.

    The difference is taken block by block, so variation in difficulty between blocks cancels out.
    It can be significant even if the two intervals of F1 overlap.

    Args:
        before: The result of `evaluate` for the baseline.
        after: The result of `evaluate` for other predictions, on the same labels, images and area.

    Returns:
        The change in F1 with its 95% interval, and a verdict. With fewer than 20 labels, or labels
        in fewer than 4 blocks, the verdict is "too few labels to tell".

    Raises:
        InputError: The two evaluations did not score the same labels.
    """
    label_counts = _count_labels_by_block(before)
    if not label_counts.equals(_count_labels_by_block(after)):
        raise InputError("before and after must evaluate the same labels, images and area.")
    gain = estimate_f1_gain(before.blocks, after.blocks)
    if len(label_counts) < _MIN_LABELED_BLOCK_COUNT or label_counts.sum() < _MIN_LABEL_COUNT:
        return Comparison(*gain, TOO_FEW_LABELS)
    if gain.low > 0:
        return Comparison(*gain, "better")
    if gain.high < 0:
        return Comparison(*gain, "worse")
    if gain.low > -_F1_EQUIVALENCE_MARGIN and gain.high < _F1_EQUIVALENCE_MARGIN:
        return Comparison(*gain, "about the same")
    return Comparison(*gain, TOO_FEW_LABELS)


def _count_labels_by_block(evaluation: Evaluation) -> pd.Series:
    """Return the number of labels in each block that has any."""
    counts = evaluation.blocks["tp"] + evaluation.blocks["fn"]
    return counts[counts > 0]
