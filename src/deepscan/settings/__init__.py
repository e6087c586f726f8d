"""The settings of each command: names, defaults, ranges and descriptions.

Python keywords, YAML files, command-line overrides, `--help` and the reference all derive from
these classes. The package imports no numerical library, so that `--help` is fast.
"""

from deepscan.settings.prediction import PredictSettings

__all__ = ["PredictSettings"]
