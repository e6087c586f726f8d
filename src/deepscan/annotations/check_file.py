"""The check file: a GeoPackage of random `plots`, and the `objects` in them for a user to correct.

Each plot stores its sampling metadata in its own row, so the metadata survives any program that
preserves columns.
"""

import json
import logging
import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated
from xml.sax.saxutils import quoteattr

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
from pydantic import Field, TypeAdapter, ValidationError

from deepscan.annotations.multipart import split_multipart_objects
from deepscan.errors import InputError, OutputError, format_image_names
from deepscan.geo.crs import get_crs_wkt, reproject_frame
from deepscan.geo.geometry import repair_geometries
from deepscan.io.columns import to_stripped_strings
from deepscan.io.image_paths import can_open_image, match_image_paths
from deepscan.io.image_resolver import ImageNotFoundError, ImageResolver
from deepscan.io.sidecar import JsonObject
from deepscan.io.vector import CHECK_LAYERS, read_vector
from deepscan.io.writer import write_frames
from deepscan.system.files import write_atomically

logger = logging.getLogger(__name__)

PLOTS_LAYER, OBJECTS_LAYER = CHECK_LAYERS
#: The version that `sample` writes in each record. A record without one has version 0.
CHECK_FILE_VERSION = 1
#: The values of the plots' column `status`.
PENDING, REVIEWED = "pending", "reviewed"
#: The columns that hold the label of a crop classifier.
CLASSIFIER_COLUMN_PATTERN = "^cropmodel_label"
#: The columns that are recognized in any case, because some programs convert names to upper case.
_KNOWN_COLUMN_PATTERN = re.compile(f"(?i)(plot|plot_id|status|record)$|{CLASSIFIER_COLUMN_PATTERN}")

#: If every object is farther than this from the plots, in CRS units, its layer has a wrong CRS.
_MAX_OBJECT_DISTANCE = 1e5


@dataclass(frozen=True, kw_only=True)
class PlotRecord:
    """The sampling metadata of one plot, stored as JSON in the column `record`.

    Each alias is a key in users' check files, and must not change when its field is renamed.
    The fields from `draw_id` to `classes` are equal for all plots of a stratum. The fields with a
    default are missing in version 0, which has one stratum.
    """

    draw_id: Annotated[str, Field(alias="draw")]
    #: The number of plots in the draw.
    plot_count: Annotated[int, Field(alias="drawn", ge=1)]
    #: The mean and standard deviation of `detection_count` over the stratum.
    detection_mean_std: Annotated[list[float], Field(alias="spread", min_length=2, max_length=2)]
    #: The inclusion probability of a fully imaged cell with the fewest detections.
    min_inclusion_probability: Annotated[float, Field(alias="least_chance")]
    survey_area_ha: Annotated[float, Field(alias="survey_ha")]
    #: The directory that the check file was written to.
    output_directory: Annotated[str, Field(alias="folder")]
    #: The detected classes, most frequent first.
    classes: Annotated[list[str], Field(alias="classes")]
    #: The probability with which this plot was drawn.
    inclusion_probability: Annotated[float, Field(alias="chance")]
    detection_count: Annotated[int, Field(alias="detected")]
    #: Changes when the bounds or the label of any object in the plot change.
    object_checksum: Annotated[float, Field(alias="signature")]
    #: The plot's `xmin, ymin, xmax, ymax` and area in `crs`, whose unit is the meter.
    bounds_and_area: Annotated[list[float], Field(alias="outline", min_length=5, max_length=5)]
    crs: Annotated[str, Field(alias="crs")]
    #: The sidecar record of each raster under the plot, largest overlap first.
    rasters: Annotated[dict[str, JsonObject], Field(alias="rasters", min_length=1)]
    #: Pixel values of the first raster, which distinguish it from other flights over the plot.
    pixel_sample: Annotated[list[float], Field(alias="pixels")]
    version: int = 0
    #: The number of plots that were drawn in each stratum.
    stratum_sizes: list[int] = field(default_factory=list)
    #: The index of this plot's stratum in `stratum_sizes`.
    stratum: Annotated[int, Field(ge=0)] = 0
    #: The number of detections in the whole result.
    survey_detection_count: int = 0

    @property
    def stratum_size(self) -> int:
        """The number of plots that were drawn in this plot's stratum."""
        return self.stratum_sizes[self.stratum] if self.stratum_sizes else self.plot_count

    def to_json(self) -> str:
        """Serialize the record under its stored keys."""
        return json.dumps(_RECORD_ADAPTER.dump_python(self, by_alias=True))


_RECORD_ADAPTER = TypeAdapter(PlotRecord)


@dataclass(frozen=True)
class CheckFile:
    """The contents of a check file, including the user's edits."""

    path: Path
    #: The `reviewed` plots, or all plots if none is. Has `status` and `plot_id`, which is `""` for
    #: a plot that `sample` did not draw.
    plots: gpd.GeoDataFrame
    #: The objects that intersect a plot, in the CRS of `plots`.
    objects: gpd.GeoDataFrame

    @property
    def is_reviewed(self) -> bool:
        """Whether the user has marked the plots as `reviewed`."""
        return bool((self.plots["status"] == REVIEWED).any())

    @cached_property
    def records(self) -> list[PlotRecord | None]:
        """The record of each plot, or `None` for a plot whose `record` is blank.

        Raises:
            InputError: A record does not parse, has a later version, or lacks its `plot_id`.
        """
        if "record" not in self.plots:
            return [None] * len(self.plots)
        return [self._parse_record(plot) for _, plot in self.plots.iterrows()]

    def _parse_record(self, plot: pd.Series) -> PlotRecord | None:
        text = "" if pd.isna(plot["record"]) else str(plot["record"]).strip()
        if not text:
            return None
        try:
            content = json.loads(text)
            self._check_version(content)
            record = _RECORD_ADAPTER.validate_python(content)
        except json.JSONDecodeError as error:
            cause = f"it is not valid JSON: {error}"
        except ValidationError as error:
            detail = error.errors()[0]
            key = ".".join(map(str, detail["loc"]))
            cause = f"key {key!r}: {detail['msg']}" if key else "it is not a JSON object"
        else:
            self._check_plot_id(plot, record)
            return record
        raise InputError(
            f"{self.path}, {_describe_plot(plot)}: cannot parse the column record ({cause}). "
            "Restore the value that sample wrote, or delete the plot."
        )

    def _check_version(self, content: object) -> None:
        version = content.get("version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > CHECK_FILE_VERSION:
            raise InputError(
                f"{self.path} is a check file of version {version}, and this deepscan reads up to "
                f"version {CHECK_FILE_VERSION}. Upgrade deepscan."
            )

    def _check_plot_id(self, plot: pd.Series, record: PlotRecord) -> None:
        if not re.fullmatch(rf"{re.escape(record.draw_id)}-\d+", plot["plot_id"]):
            raise InputError(
                f"{self.path}, {_describe_plot(plot)}: the column plot_id is missing or changed. "
                "It identifies the plots that a model was trained on. Restore it: its value is "
                f"{record.draw_id}-N, where N is the plot's number."
            )

    def resolve_rasters(self, resolver: ImageResolver) -> ImageResolver:
        """Return a resolver for the plots' rasters, which reads them as they were predicted.

        Its explicit rasters are those of `resolver` if it has any, and otherwise those that the
        records name.

        Raises:
            ImageNotFoundError: `resolver` has no explicit rasters, and a recorded one is missing.
        """
        plot_records = [record for record in self.records if record]
        raster_records: dict[str, JsonObject] = {}
        for plot_record in plot_records:
            raster_records |= plot_record.rasters
        if resolver.explicit_sources:
            paths = match_image_paths(list(raster_records), list(resolver.explicit_sources))
            if not paths:
                return resolver
            return resolver.with_records({paths[name]: raster_records[name] for name in paths})

        original_directory = Path(plot_records[0].output_directory) if plot_records else None
        paths = resolver.resolve_paths(
            raster_records, self.path, raster_records, original_directory
        )
        images = list(paths.values()) or resolver.list_sibling_rasters(self.path)
        missing_images = [image for image in images if not can_open_image(image)]
        if missing_images or not images:
            description = format_image_names(missing_images) if missing_images else "rasters"
            raise ImageNotFoundError(
                f"Cannot find the {description} of {self.path}. "
                "Pass the rasters, or their directory, as image (--image)."
            )
        records_by_path = {paths[name]: raster_records[name] for name in paths}
        return resolver.with_records(records_by_path).with_images(images)


def _describe_plot(plot: pd.Series) -> str:
    """Identify a plot by its number, else by its ID, else by its position."""
    if pd.notna(number := plot.get("plot")):
        # A blank cell in another row makes the column float.
        return f"plot {str(number).removesuffix('.0')}"
    if plot["plot_id"]:
        return f"plot {plot['plot_id']}"
    return f"the plot in row {plot.name + 1}"


def read_check_file(path: Path, objects_layer: str = OBJECTS_LAYER) -> CheckFile:
    """Read the plots that have an area, and the objects in `objects_layer` that intersect them.

    If any plot is `reviewed`, the other plots are left out.

    Raises:
        InputError: No plot remains, or the objects are in the wrong CRS.
    """
    plots = _select_reviewed_plots(path, _read_layer(path, PLOTS_LAYER))
    objects = _read_layer(path, objects_layer)
    outlines = repair_geometries(shapely.force_2d(plots.geometry.to_numpy()))
    plot_ids = to_stripped_strings(plots["plot_id"]) if "plot_id" in plots else ""
    plots = plots.set_geometry(gpd.array.GeometryArray(outlines, plots.crs))
    plots = plots.assign(plot_id=plot_ids)[shapely.area(outlines) > 0].reset_index(drop=True)
    if plots.empty:
        raise InputError(f"{path} has no plot left. Keep the plots that you checked.")

    objects = objects.drop(columns="image_path", errors="ignore")
    objects = reproject_frame(objects, get_crs_wkt(plots))
    parts, rows = split_multipart_objects(objects.geometry.to_numpy(), split_if_majority=True)
    objects = objects.iloc[rows].set_geometry(gpd.array.GeometryArray(parts, objects.crs))
    tree = shapely.STRtree(shapely.make_valid(objects.geometry.to_numpy()))
    rows = np.unique(tree.query(outlines, predicate="intersects")[1])
    all_outside = len(objects) > 0 and len(rows) == 0
    if all_outside and objects.distance(plots.union_all()).min() > _MAX_OBJECT_DISTANCE:
        raise InputError(f"{path}: the objects lie far from every plot. Check their layer's CRS.")
    return CheckFile(path, plots, objects.iloc[rows].reset_index(drop=True))


def _read_layer(path: Path, layer: str) -> gpd.GeoDataFrame:
    return read_vector(path, layer).rename(
        columns=lambda name: name.lower() if _KNOWN_COLUMN_PATTERN.match(name) else name
    )


def _select_reviewed_plots(path: Path, plots: gpd.GeoDataFrame) -> gpd.GeoDataFrame:
    """Normalize the column `status`, and return the `reviewed` plots, or all if there are none."""
    plots = plots.assign(status=plots.get("status", PENDING))
    plots["status"] = to_stripped_strings(plots["status"]).str.lower()
    if unknown_values := sorted(set(plots["status"]) - {PENDING, REVIEWED, ""}):
        logger.warning(
            "%s: a plot's status is %s or %s, so %s is read as %s.",
            *(path, PENDING, REVIEWED, ", ".join(map(repr, unknown_values)), PENDING),
        )
    is_reviewed = plots["status"] == REVIEWED
    return plots[is_reviewed] if is_reviewed.any() else plots


def write_check_file(
    path: Path, plots: gpd.GeoDataFrame, objects: gpd.GeoDataFrame, classes: Sequence[str]
) -> None:
    """Write both layers atomically, with default styles that QGIS loads.

    Args:
        path: The GeoPackage to create or replace.
        plots: The plots, with their `record` column.
        objects: The detections in the plots.
        classes: The class names. An object that the user adds in QGIS defaults to the first.

    Raises:
        OutputError: The file cannot be written.
    """
    are_points = len(objects) > 0 and (objects.geom_type == "Point").all()
    object_symbol = "marker" if are_points else "fill"
    plot_qml = _PLOT_LABELING_QML + _STATUS_CHECKBOX_QML
    object_qml = _build_form(classes, list(objects.filter(regex=CLASSIFIER_COLUMN_PATTERN)))
    styles = {
        PLOTS_LAYER: _build_style("fill", "0,255,255", plot_qml, show_labels=True),
        OBJECTS_LAYER: _build_style(object_symbol, "255,255,0", object_qml),
    }
    with write_atomically(path) as temporary_path:
        write_frames(temporary_path, [plots], layer=PLOTS_LAYER)
        write_frames(temporary_path, [objects], layer=OBJECTS_LAYER)
        try:
            # `closing` closes the connection, and the connection's own context commits.
            with closing(sqlite3.connect(temporary_path)) as connection, connection:
                connection.executescript(_CREATE_STYLE_TABLE_SQL)
                connection.executemany(_INSERT_STYLE_SQL, styles.items())
        except sqlite3.Error as error:
            raise OutputError(f"Cannot write {path.name}: {error}.") from None


_CREATE_STYLE_TABLE_SQL = """
CREATE TABLE layer_styles (
    id INTEGER PRIMARY KEY AUTOINCREMENT NOT NULL, f_table_catalog TEXT, f_table_schema TEXT,
    f_table_name TEXT, f_geometry_column TEXT, styleName TEXT, styleQML TEXT, styleSLD TEXT,
    useAsDefault BOOLEAN, description TEXT, owner TEXT, ui TEXT, update_time DATETIME);
INSERT INTO gpkg_contents (table_name, data_type, identifier)
    VALUES ('layer_styles', 'attributes', 'layer_styles');
"""
_INSERT_STYLE_SQL = """
INSERT INTO layer_styles
    (f_table_catalog, f_table_schema, f_table_name, f_geometry_column, styleName, styleQML,
    useAsDefault)
SELECT '', '', table_name, column_name, table_name, ?2, 1
    FROM gpkg_geometry_columns WHERE table_name = ?1
"""
_PLOT_LABELING_QML = """<labeling type="simple"><settings>
<text-style fieldName="plot" fontSize="12" textColor="0,255,255,255"/><placement placement="1"/>
</settings></labeling>"""
_STATUS_CHECKBOX_QML = f"""<fieldConfiguration><field name="status"><editWidget type="CheckBox">
<config><Option type="Map"><Option type="QString" name="CheckedState" value="{REVIEWED}"/>
<Option type="QString" name="UncheckedState" value="{PENDING}"/>
<Option type="int" name="TextDisplayMethod" value="1"/></Option></config>
</editWidget></field></fieldConfiguration>"""


def _build_style(symbol_type: str, rgb: str, extra_qml: str, *, show_labels: bool = False) -> str:
    """Return a QGIS style (QML) that draws unfilled outlines in the color `rgb`, as "R,G,B"."""
    options = {"color": "0,0,0,0", "outline_color": f"{rgb},255", "outline_width": "0.4"}
    options_qml = "".join(
        f'<Option type="QString" name="{name}" value="{value}"/>' for name, value in options.items()
    )
    return f"""<qgis version="3.22" labelsEnabled="{int(show_labels)}">
<renderer-v2 type="singleSymbol"><symbols><symbol name="0" type="{symbol_type}">
<layer class="Simple{symbol_type.title()}"><Option type="Map">{options_qml}</Option></layer>
</symbol></symbols></renderer-v2>{extra_qml}</qgis>"""


def _build_form(classes: Sequence[str], classifier_columns: Sequence[str]) -> str:
    """Return the QML of the form for a new feature. QGIS shows it only if there is a choice."""
    escaped_class = classes[0].replace("\\", "\\\\").replace("'", "''")
    default_expression = quoteattr(f"'{escaped_class}'")
    fields = "".join(
        f"""<field name={quoteattr(name)}><editWidget type="UniqueValues"><config>
<Option type="Map"><Option type="bool" name="Editable" value="true"/></Option>
</config></editWidget></field>"""
        for name in ("label", *classifier_columns)
    )
    return f"""<fieldConfiguration>{fields}</fieldConfiguration>
<defaults><default field="label" expression={default_expression}/></defaults>
<featformsuppress>{int(len(classes) == 1 and not classifier_columns)}</featformsuppress>"""
