"""Evaluation of predictions against labels."""

from deepscan.evaluation.comparison import Comparison, compare
from deepscan.evaluation.report import Evaluation
from deepscan.settings.evaluation import EvaluateSettings

__all__ = ["Comparison", "EvaluateSettings", "Evaluation", "compare"]
