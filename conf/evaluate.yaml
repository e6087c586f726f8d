# Settings of `deepscan evaluate`. Their defaults come from `deepscan.evaluation.EvaluateSettings`,
# which Python callers share; `deepscan evaluate --print-config` lists them.
defaults:
  - evaluate_defaults
  - _self_
