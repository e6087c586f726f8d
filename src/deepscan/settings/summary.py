"""Settings of `sample` and `summarize`."""

from typing import Annotated

from pydantic import Field

from deepscan.settings.base import CRSLike, Fraction, PositiveNumber, Settings


class SampleSettings(Settings):
    """Settings of `sample`, which draws random plots to check."""

    plots: Annotated[int, Field(ge=1, le=10_000)] = 20
    """The number of plots to draw. An interval for the count needs at least 8."""
    plot_size: PositiveNumber | None = None
    """The side of a square plot, in metres. By default it follows the density of the detections,
    so that a plot holds about 10 to 30."""
    seed: Annotated[int, Field(ge=0)] = 0
    """The seed of the random draw. The same seed gives the same plots, so change it to add more."""
    score_thresh: Fraction = 0.0
    """Detections with a lower score, from 0 to 1, are left out of the plots."""
    image_crs: CRSLike | None = None
    """The CRS of rasters that state none or only a local grid, such as `EPSG:32617`."""


class SummarizeSettings(Settings):
    """Settings of `summarize`, which counts detections by zone."""

    cell_size: PositiveNumber | None = None
    """Count in a grid of squares with this side, in metres. Cells start at multiples of it, so the
    grids of two surveys line up."""
    plot_radius: PositiveNumber | None = None
    """The radius of the circle around plots that are points, in metres."""
    plot_crs: CRSLike | None = None
    """The CRS of plots that do not state one. A CSV may then have `easting` and `northing`, `x` and
    `y`, or `geometry` as WKT."""
    image_crs: CRSLike | None = None
    """The CRS of rasters that state none or only a local grid, such as `EPSG:32617`."""
    by: str | list[str] | None = "label"
    """The column or columns to count by, such as `cropmodel_label`. `null` (in Python, `None`)
    gives totals."""
    score_thresh: Fraction = 0.0
    """Detections with a lower score, from 0 to 1, are not counted."""
    assume_imaged: bool = False
    """Take every plot as wholly imaged, and do not open the rasters."""
    layer: str | None = None
    """The layer that holds the plots, if their file has several."""
