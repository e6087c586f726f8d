# Settings of `deepscan sample`. Their defaults come from `deepscan.counting.SampleSettings`,
# which Python callers share; `deepscan sample --print-config` lists them.
defaults:
  - sample_defaults
  - _self_
