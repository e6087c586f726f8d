"""Figures of results over their imagery. No display is needed."""

from deepscan.settings.evaluation import PlotSettings

__all__ = ["PlotSettings"]
