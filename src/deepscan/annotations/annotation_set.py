"""The format-independent representation of annotations, before they are assigned to rasters."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import geopandas as gpd
import pandas as pd
import shapely
from pyproj import CRS

from deepscan.annotations.check_file import CheckFile
from deepscan.annotations.multipart import split_multipart_objects
from deepscan.annotations.plots import LabeledPlot
from deepscan.errors import InputError
from deepscan.geo.detections import infer_output_kind
from deepscan.geo.geometry import Array, repair_geometries
from deepscan.io.columns import BOX_COLUMN_NAMES, POINT_COLUMN_NAMES, to_stripped_strings
from deepscan.io.grouped_warnings import format_source_name, warn_grouped

#: The declared size of the image that a row was drawn on. Dropped once it is in raster pixels.
IMAGE_SIZE_COLUMNS = ["image_width", "image_height"]
#: The declared image size of annotations whose coordinates are normalized to [0, 1].
NORMALIZED_IMAGE_SIZE = (1, 1)
#: The column that assigns a row to training, validation or testing.
SPLIT_COLUMN = "split"
#: The label of every object in a file that has no classes.
DEFAULT_LABEL = "Tree"
#: The label of an unlabeled object in a file that has classes.
UNKNOWN_LABEL = "Unknown"

#: What wrote the coordinates. A labeling tool displays photos upright, deepscan writes stored
#: pixels, and a table may use either frame.
AnnotationOrigin = Literal["tool", "table", "deepscan"]

_SPLIT_PATTERN = re.compile(r"(?:obj_)?(train|val|test)(?:ing|id|idation)?(?:_data|20\d\d)?")


@dataclass(frozen=True)
class AnnotationSet:
    """The annotations of one file or table, with image names and coordinates as written."""

    #: Has `image_path` (`""` if the source names no image), `label` (may be `""` before
    #: `assign_class_labels`), the source's other columns, and `geometry`.
    frame: gpd.GeoDataFrame
    #: Images that are labeled as containing no object.
    empty_images: tuple[str, ...]
    #: The source file, or `None` for a data frame.
    path: Path | None
    #: Whether the geometry comes from a GIS. Otherwise it is in pixels.
    in_map_coordinates: bool
    #: Images whose objects were all dropped. They count as neither labeled nor empty.
    skipped_images: tuple[str, ...] = ()
    origin: AnnotationOrigin = "table"
    #: Maps an image name to its split, for images that have one.
    splits: Mapping[str, str] = field(default_factory=dict)
    #: Whether the set merges files that are each named after their image. Such an image can be
    #: matched by its stem if its suffix has changed.
    match_by_stem: bool = False
    #: The labeled area, if it is not whole images: a check file's plots, or plots in pixels.
    check_file: CheckFile | None = None
    plots: tuple[LabeledPlot, ...] = ()

    @classmethod
    def from_geometries(
        cls,
        table: pd.DataFrame,
        geometries: Array,
        path: Path | None,
        crs: CRS | str | None = None,
        in_map_coordinates: bool = False,
    ) -> AnnotationSet:
        """Build a set of valid 2D geometries. Lines and zero-area shapes are dropped.

        Args:
            table: N rows of attributes. Its coordinate and geometry columns are discarded.
            geometries: N geometries. `None` or an empty geometry marks its image as empty, unless
                that image has other objects. A multipoint becomes one row for each point, and
                so does each part of a label whose parts lie far apart.
            path: The source file, or `None` for a data frame.
            crs: The CRS of `geometries`, if any.
            in_map_coordinates: Whether `geometries` come from a GIS.

        Raises:
            InputError: A GIS layer has features, and none has a geometry.
        """
        source_name = describe_source(path)
        coordinate_columns = [*BOX_COLUMN_NAMES, *POINT_COLUMN_NAMES, "geometry"]
        table = pd.DataFrame(table).drop(columns=coordinate_columns, errors="ignore")
        if "score" not in table:  # A scored row is one detection, whatever its shape.
            geometries, rows = split_multipart_objects(geometries)
            table = table.iloc[rows]
        table = table.reset_index(drop=True)
        table.attrs = {}
        for name in ("image_path", "label"):
            table[name] = to_stripped_strings(table[name]) if name in table else ""

        is_missing = shapely.is_missing(geometries) | shapely.is_empty(geometries)
        image_has_objects = table["image_path"].isin(table["image_path"][~is_missing].unique())
        dropped_count = (is_missing & image_has_objects).sum()
        warn_grouped(source_name, "left out {n} rows with no coordinates.", dropped_count)
        empty_images = table["image_path"][is_missing & ~image_has_objects]
        if in_map_coordinates and (empty_images == "").any():
            raise InputError(
                f"{source_name}: none of its {is_missing.sum()} features has a usable geometry."
            )
        table = table[~is_missing]
        geometries = repair_geometries(shapely.force_2d(geometries[~is_missing]))

        is_degenerate = shapely.is_empty(geometries)
        images = table["image_path"]
        for image, count in images[is_degenerate].value_counts(sort=False).items():
            warn_grouped(
                format_source_name(source_name, image),
                "left out {n} lines, or shapes with no area or no valid coordinates.",
                count,
            )
        skipped_images = set(images[is_degenerate]) - set(images[~is_degenerate])
        frame = gpd.GeoDataFrame(table, geometry=geometries, crs=crs)[~is_degenerate]
        return cls(
            frame=_explode_multipoints(frame).reset_index(drop=True),
            empty_images=tuple(empty_images.unique()),
            path=path,
            in_map_coordinates=in_map_coordinates,
            skipped_images=tuple(sorted(skipped_images)),
        )

    def with_splits(self, splits: Mapping[str, str]) -> AnnotationSet:
        """Return a copy whose `split` column follows `splits`, a map from image name to split.

        An existing `split` column that disagrees is renamed to `attribute_split`.
        """
        if not splits:
            return self
        frame = self.frame
        row_splits = frame["image_path"].map(splits).astype("str")
        if SPLIT_COLUMN in frame:
            declared_splits = to_stripped_strings(frame[SPLIT_COLUMN]).map(parse_split_name)
            if (declared_splits != row_splits).any():
                frame = frame.rename(columns={SPLIT_COLUMN: f"attribute_{SPLIT_COLUMN}"})
        return replace(self, frame=frame.assign(**{SPLIT_COLUMN: row_splits}), splits=splits)

    @property
    def source_name(self) -> str:
        """The name of the source in messages."""
        return describe_source(self.path)

    @property
    def plot_ids(self) -> list[str]:
        """The IDs of the set's plots. Empty if whole images are labeled."""
        if self.check_file:
            return self.check_file.plots["plot_id"].tolist()
        return [plot.id for plot in self.plots]

    @property
    def image_names(self) -> list[str]:
        """Every image that the source names: those with objects, then empty, then skipped."""
        return [*self.frame["image_path"].unique(), *self.empty_images, *self.skipped_images]


def _explode_multipoints(frame: gpd.GeoDataFrame) -> gpd.GeoDataFrame:
    is_multipoint = frame.geom_type == "MultiPoint"
    if not is_multipoint.any():
        return frame
    parts = [frame[~is_multipoint], frame[is_multipoint].explode()]
    return pd.concat(parts).sort_index(kind="stable")


def describe_source(path: Path | None) -> str:
    """Return the name of a source in messages. `None` stands for a data frame."""
    return str(path or "The table")


def parse_split_name(name: str) -> str:
    """Map a directory, key or subset name to `train`, `valid` or `test`, or to `""` for none."""
    match = _SPLIT_PATTERN.fullmatch(name.lower())
    if not match:
        return ""
    return "valid" if match[1] == "val" else match[1]


def list_labeled_images(frame: pd.DataFrame) -> list[str]:
    """Return every image that a frame from `read_annotations` labels, with empty images last."""
    empty_images = frame.attrs.get("empty_images", ())
    return list(dict.fromkeys([*frame["image_path"].unique(), *empty_images]))


def add_coordinate_columns(frame: gpd.GeoDataFrame) -> gpd.GeoDataFrame:
    """Add `xmin, ymin, xmax, ymax` (`x, y` for points) from the geometry, and order the columns.

    The order is `image_path`, the coordinates, `label`, all other columns, `geometry`.
    """
    geometries = frame.geometry.to_numpy()
    names = POINT_COLUMN_NAMES if infer_output_kind(geometries) == "points" else BOX_COLUMN_NAMES
    frame = frame.assign(**dict(zip(names, shapely.bounds(geometries).T, strict=False)))
    leading_columns = ["image_path", *names, "label"]
    other_columns = frame.columns.drop([*leading_columns, "geometry"])
    return frame[[*leading_columns, *other_columns, "geometry"]]
