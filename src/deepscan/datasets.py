"""The datasets for running a `PredictionModule` under a Lightning `Trainer` of your own."""

from deepscan.prediction.datasets import MultiImage, SingleImage, TiledRaster

__all__ = ["MultiImage", "SingleImage", "TiledRaster"]
