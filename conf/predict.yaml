# Settings of `deepscan predict`. Their defaults come from `deepscan.settings.PredictSettings`,
# which Python callers share; `deepscan predict --print-config` lists them.
defaults:
  - predict_defaults
  - _self_
