# Settings of `deepscan summarize`. Their defaults come from `deepscan.counting.SummarizeSettings`,
# which Python callers share; `deepscan summarize --print-config` lists them.
defaults:
  - summarize_defaults
  - _self_
