"""The documented import path of the settings of `sample` and `summarize`."""

from deepscan.settings.summary import SampleSettings, SummarizeSettings

__all__ = ["SampleSettings", "SummarizeSettings"]
