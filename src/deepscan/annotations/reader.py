"""Entry points that read annotations into the pixel coordinates of their rasters."""

import logging
from typing import get_args

import geopandas as gpd

from deepscan.annotations.annotation_set import SPLIT_COLUMN, list_labeled_images, parse_split_name
from deepscan.annotations.assignment import assign_to_rasters
from deepscan.annotations.loading import load_annotation_sets
from deepscan.annotations.plots import (
    get_labeled_plots,
    is_sampled_plot_id,
    read_labeled_area,
    serialize_plots,
)
from deepscan.errors import SettingsError, format_image_names
from deepscan.io.columns import to_stripped_strings
from deepscan.io.image_paths import can_open_image
from deepscan.io.image_resolver import ImageResolver
from deepscan.settings.base import CRSLike, DrawnOn, LabelsLike, RasterLike, VectorLike

logger = logging.getLogger(__name__)


def read_annotations(
    path: LabelsLike,
    image: RasterLike | None = None,
    *,
    aoi: VectorLike | None = None,
    label_column: str | None = None,
    layer: str | None = None,
    drawn_on: DrawnOn = "auto",
    image_crs: CRSLike | None = None,
) -> gpd.GeoDataFrame:
    """Read boxes, points or polygons into the pixel coordinates of their rasters.

    A feature in map coordinates is assigned to every raster that it intersects, and clipped to it.
    Annotations in pixels are corrected for the photo's EXIF orientation and for the image size
    that their file declares.

    Args:
        path: An annotation file, a directory of them, a dataset, a data frame, or a list of those.
        image: The raster, or a directory or list of rasters. By default they are searched for
            next to the annotations.
        aoi: Restricts the labeled area, which is otherwise the plots of a file from `sample`, or
            whole images. Annotations that do not intersect the labeled area are dropped.
        label_column: The column that holds the classes. By default it is inferred.
        layer: The layer to read from a GIS file that has several.
        drawn_on: The frame of pixel coordinates, where `"auto"` cannot infer it: `"upright"` for
            the photo as a viewer displays it, or `"raster"` for the raster's stored pixels.
        image_crs: The CRS of the rasters, if theirs is missing or wrong.

    Returns:
        A row for each object, with `image_path`, `label`, `xmin, ymin, xmax, ymax` (`x, y` for
        points), the file's other columns, and `geometry` in pixels. A split dataset is returned
        whole, with `train`, `valid` or `test` in a `split` column. Images labeled as empty have
        no rows and are listed in `attrs["empty_images"]`. If the labeled area is not whole images,
        `attrs["plots"]` holds its polygons.

    Raises:
        InputError: A file is missing, malformed, in an unsupported format, or does not match its
            raster.
        SettingsError: `drawn_on` or `image_crs` is invalid.
    """
    if drawn_on not in get_args(DrawnOn):
        raise SettingsError(f"drawn_on must be auto, upright or raster, not {drawn_on!r}.")
    resolver = ImageResolver(image, image_crs)
    annotation_sets = load_annotation_sets(path, label_column, layer)
    frame = assign_to_rasters(
        annotation_sets, resolver, drawn_on=drawn_on, area=read_labeled_area(aoi)
    )
    missing_images = [
        name for name in list_labeled_images(frame) if name and not can_open_image(name)
    ]
    if missing_images:
        logger.warning(
            "Cannot find the labelled %s. Pass their directory as image.",
            format_image_names(missing_images),
        )
    return frame


def read_splits(
    path: LabelsLike,
    image: RasterLike | None = None,
    *,
    aoi: VectorLike | None = None,
    label_column: str | None = None,
    layer: str | None = None,
    drawn_on: DrawnOn = "auto",
    image_crs: CRSLike | None = None,
) -> tuple[gpd.GeoDataFrame, gpd.GeoDataFrame | None]:
    """Read annotations with the arguments of `read_annotations`, and partition them by split.

    The `test` split is dropped, and rows with no recognized split are for training. If that leaves
    no training rows, the source is treated as not split.

    Returns:
        The training annotations, and the validation annotations or `None` if there are none.
    """
    frame = read_annotations(
        path,
        image,
        aoi=aoi,
        label_column=label_column,
        layer=layer,
        drawn_on=drawn_on,
        image_crs=image_crs,
    )
    if SPLIT_COLUMN not in frame:
        return frame, None
    splits = to_stripped_strings(frame[SPLIT_COLUMN]).map(parse_split_name).replace("", "train")
    if not (splits == "train").any():
        return frame, None
    if test_count := (splits == "test").sum():
        logger.info(
            "%d labels of the test split are kept out of training and validation.", test_count
        )
    training = frame[splits == "train"].copy()
    validation = frame[splits == "valid"].copy()
    _filter_attrs_to_split(training, "train")
    _filter_attrs_to_split(validation, "valid")
    return training, validation if len(validation) else None


def _filter_attrs_to_split(frame: gpd.GeoDataFrame, split: str) -> None:
    """Remove the empty images and plots of other splits from `frame.attrs`, in place."""
    empty_image_splits = frame.attrs.pop("empty_splits", {})
    frame.attrs["empty_images"] = [
        name
        for name in frame.attrs["empty_images"]
        if (parse_split_name(empty_image_splits.get(name, "")) or "train") == split
    ]
    if plots := get_labeled_plots(frame):
        images = set(list_labeled_images(frame))
        frame.attrs["plots"] = serialize_plots(plot for plot in plots if plot.image in images)


def read_plot_ids(source: LabelsLike) -> list[str]:
    """Return the unique IDs of the plots from `sample` in `source`. Edits do not change them."""
    plot_ids = (
        plot_id for annotations in load_annotation_sets(source) for plot_id in annotations.plot_ids
    )
    return list(dict.fromkeys(filter(is_sampled_plot_id, plot_ids)))
