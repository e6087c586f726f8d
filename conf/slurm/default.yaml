# `slurm=default`: the defaults of `deepscan.settings.slurm.SlurmSettings`, unchanged.
{}
