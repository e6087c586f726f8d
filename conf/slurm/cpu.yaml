# `slurm=cpu`: for a cluster without GPUs.
defaults:
  - default

gpus: 0
tasks: 4
cpus: 4
memory: 16G
