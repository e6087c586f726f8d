"""The settings of `evaluate` and `plot`."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from deepscan.settings.base import (
    Bands,
    CRSLike,
    DrawnOn,
    Fraction,
    PositiveNumber,
    Settings,
    VectorLike,
)

CompareMode = Literal["auto", "boxes", "points", "polygons"]
DistanceUnit = Literal["auto", "metres", "pixels"]


class EvaluateSettings(Settings):
    """Settings of an evaluation."""

    iou_threshold: Annotated[float, Field(ge=0, lt=1)] = 0.4
    """The IoU that two boxes or polygons must exceed to match. IoU is the area that they share,
    divided by the area that they cover together."""
    distance: PositiveNumber | None = None
    """How far apart matching points may be, in `distance_unit`. Unset, it follows the spacing and
    size of the labels. If you set it, a point also matches a box or polygon by the distance to its
    center."""
    distance_unit: DistanceUnit = "auto"
    """The unit of `distance`: `metres` or `pixels`. `auto` means metres on georeferenced rasters,
    and pixels on others."""
    compare: CompareMode = "auto"
    """`boxes`, `polygons` or `points`, to compare shapes by their bounds, outlines or centers.
    `auto` uses the most detail that both the predictions and the labels have."""
    score_thresh: Fraction = 0.0
    """Predictions with a lower score, on a scale from 0 to 1, are ignored."""
    aoi: VectorLike | None = None
    """Polygons of the area that is labeled; nothing outside them is scored. `all` states that the
    images are labeled completely, which turns off the warning about unlabeled areas."""
    label_column: str | None = None
    """The column of the labels that holds their classes."""
    prediction_column: str | None = None
    """The column of the predictions that holds their classes. Unset, it is a crop classifier's,
    such as `cropmodel_label`, if the labels have its classes, and otherwise `label`."""
    layer: str | None = None
    """The layer to read, if the labels are in a GIS file that has several. In `plot` without
    labels, it is the layer of `plots`."""
    drawn_on: DrawnOn = "auto"
    """For a rotated or resized photo, what the labels' coordinates refer to: `upright` for the
    photo as a viewer shows it, or `raster` for the stored pixels."""
    image_crs: CRSLike | None = None
    """The CRS of rasters that state none, such as `EPSG:32617`."""


class PlotSettings(EvaluateSettings):
    """Settings of a figure.

    The settings of `evaluate` apply when labels are given. `score_thresh` and `image_crs` also
    apply without labels.
    """

    color_by: str = "label"
    """The column that gives the objects their colors. Classes get a legend, and measurements such
    as `score` get a color scale."""
    bands: Bands | None = None
    """The bands to show as red, green and blue, counted from 1, such as `[3,2,1]`."""
    plots: VectorLike | None = None
    """Field plots to outline. Without them, the area of interest is outlined."""
    plot_crs: CRSLike | None = None
    """The CRS of `plots`, if they state none."""
    title: str | None = None
    """A heading above the figure."""
    max_images: PositiveInt = 12
    """The largest number of images to draw. Adjacent tiles count as one image."""
