"""The resources that `deepscan slurm` requests."""

import re
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from deepscan.settings.base import Settings
from deepscan.settings.prediction import PredictCommandSettings

_MINUTES_PER_UNIT = {"m": 1, "h": 60, "d": 1440}

#: A value that needs no quoting in an `#SBATCH` line.
SbatchToken = Annotated[str, Field(pattern=r"^[\w.,:@+-]+$", coerce_numbers_to_str=True)]


class SlurmSettings(Settings):
    """The resources of a SLURM job."""

    job_name: SbatchToken = "deepscan"
    """The job's name in the queue."""
    partition: SbatchToken | None = None
    """The partition to run in."""
    account: SbatchToken | None = None
    """The account to charge."""
    nodes: PositiveInt = 1
    """The number of nodes."""
    gpus: NonNegativeInt = 1
    """GPUs on each node, with one task for each."""
    tasks: PositiveInt = 1
    """Tasks on each node, when `gpus` is 0."""
    cpus: PositiveInt = 8
    """CPU cores for each task."""
    memory: SbatchToken | None = "32G"
    """Memory on each node."""
    time: str = Field("4h", validate_default=True)
    """The time limit: a number with m, h or d, or in quotes as SLURM writes it, `"4:00:00"`."""
    array: PositiveInt | None = None
    """Split the job into this many array tasks, each with all of these resources."""
    max_requeues: NonNegativeInt = 50
    """How many times the job may requeue itself after its time limit or a preemption."""
    directives: list[Annotated[str, Field(pattern=r"^-[^\r\n]+$")]] = Field(default_factory=list)
    """Further `#SBATCH` lines, such as `--qos=long`."""
    setup: list[str] = Field(default_factory=list)
    """Shell lines to run first, such as `module load cuda`."""

    @field_validator("time", mode="before")
    @classmethod
    def _normalize_time(cls, value: object) -> str:
        """Convert a time limit such as "90m" to SLURM's format, "1:30:00"."""
        if not isinstance(value, str):  # YAML parses an unquoted 4:00:00 as the number 14400.
            raise ValueError('write it with a unit, as 90m or 4h, or in quotes, as "4:00:00"')
        if match := re.fullmatch(r"(\d+)([mhd])", value):
            minutes = int(match[1]) * _MINUTES_PER_UNIT[match[2]]
            value = f"{minutes // 60}:{minutes % 60:02}:00"
        if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", value):
            raise ValueError('write it as 90m, 4h, 2d or "4:00:00"')
        if re.fullmatch(r"(0+:)?0*[0-2]:\d+|0*[12]", value):
            raise ValueError("under 3 minutes, the job would be told to stop as it starts")
        return value


class SlurmCommandSettings(PredictCommandSettings):
    """Settings of `deepscan slurm`: those of `deepscan predict`, with default resources."""

    slurm: dict[str, object] | None = Field(default_factory=SlurmSettings.get_defaults)
    """The resources to request."""
