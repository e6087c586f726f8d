"""The provenance of a raster's read parameters, and logging it once for many rasters."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

logger = logging.getLogger(__name__)

INSPECT_HINT = "`deepscan inspect` shows how each raster is read."


class Provenance(NamedTuple):
    """How one read parameter, such as the bands or the CRS, was determined.

    Checkpoints store the fields by position, and sidecars store `basis` and `text`.

    Attributes:
        basis: The source of the value: file metadata, a setting, the pixels, or a default.
        text: The explanation for the user. It has no file name, so that `log_grouped` can log it
            once for many files.
        is_uncertain: The file is ambiguous, and a wrong value would change the counts.
        collar_colors: The color of each detected collar: one value for all bands, or one per band.
        uniform_color: The only color of a raster that is taken for ground. The raster is nodata if
            another raster of the run has a collar of that color.
    """

    basis: Literal["tag", "setting", "inferred", "assumed"]
    text: str
    is_uncertain: bool = False
    collar_colors: Sequence[float | Sequence[float]] = ()
    uniform_color: float | Sequence[float] | None = None

    @classmethod
    def from_setting(cls, name: str) -> Provenance:
        """Create the provenance of a value that the user gave in the setting `name`."""
        return cls("setting", f"set by {name}")


def log_grouped(messages: Iterable[tuple[str, str]], level: int = logging.WARNING) -> None:
    """Log each distinct message once, with the first raster that it applies to and their count.

    Args:
        messages: Pairs of a raster name and a message without a final period.
        level: The logging level. From `WARNING` up, `INSPECT_HINT` is appended.
    """
    names_by_message = defaultdict(list)
    for name, message in messages:
        names_by_message[message].append(name)
    hint = f" {INSPECT_HINT}" if level >= logging.WARNING else ""
    for message, names in names_by_message.items():
        others = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        logger.log(level, "%s%s: %s.%s", names[0], others, message, hint)
