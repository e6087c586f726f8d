# Settings of `deepscan slurm`: those of `deepscan predict`, and a file from `slurm/`.
defaults:
  - sbatch_defaults
  - slurm: default
  - _self_
