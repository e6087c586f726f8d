"""Training and fine-tuning of box detectors, point detectors and crop classifiers."""

from deepscan.settings.training import TrainSettings
from deepscan.training.api import train

__all__ = ["TrainSettings", "train"]
