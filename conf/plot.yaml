# Settings of `deepscan plot`. Their defaults come from `deepscan.plotting.PlotSettings`,
# which Python callers share; `deepscan plot --print-config` lists them.
defaults:
  - plot_defaults
  - _self_
