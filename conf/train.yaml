# Settings of `deepscan train`. Their defaults come from `deepscan.training.TrainSettings`,
# which Python callers share; `deepscan train --print-config` lists them.
defaults:
  - train_defaults
  - recipe: null
  - _self_
