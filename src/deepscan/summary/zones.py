"""The zones of a summary: the user's plots, the cells of a grid, or the whole survey."""

import logging
import os
from collections.abc import Mapping
from typing import NamedTuple

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
from pyproj import CRS

from deepscan.errors import InputError, SettingsError, format_image_names
from deepscan.geo.crs import is_local_crs, reproject_frame
from deepscan.geo.geometry import Array, repair_geometries
from deepscan.io.areas import read_areas
from deepscan.raster.coordinates import compute_footprint
from deepscan.raster.profile import RasterProfile
from deepscan.results.projection import MetricProjection, build_grid
from deepscan.settings.base import VectorLike

logger = logging.getLogger(__name__)

_MAX_LISTED_PLOTS = 5


class ZoneSpec(NamedTuple):
    """The requested zones. With neither `plots` nor `cell_size`, the whole survey is one zone.

    Attributes:
        plots: Polygons or center points, from `read_plots`.
        cell_size: The side of a grid cell, in meters.
        plot_radius: The radius of plots that are points, in meters.
    """

    plots: gpd.GeoDataFrame | None
    cell_size: float | None
    plot_radius: float | None

    def build_zones(self, footprints: Array, projection: MetricProjection) -> gpd.GeoDataFrame:
        """Return the zones as polygons in `projection`, given the raster footprints in it."""
        if self.plots is not None:
            return _build_plot_polygons(self.plots, projection, self.plot_radius)
        if self.cell_size:
            cells = build_grid(footprints, self.cell_size, "cell_size")
            x, y = shapely.bounds(cells)[:, :2].T
            return gpd.GeoDataFrame({"cell_x": x, "cell_y": y}, geometry=cells, crs=projection.crs)
        return gpd.GeoDataFrame(geometry=[shapely.union_all(footprints)], crs=projection.crs)


def _build_plot_polygons(
    plots: gpd.GeoDataFrame, projection: MetricProjection, radius: float | None
) -> gpd.GeoDataFrame:
    """Reproject the plots, and buffer those that are points by `radius` meters."""
    plots = reproject_frame(plots, projection.crs)
    geometries = np.array(plots.geometry.to_numpy())
    if not np.isfinite(shapely.bounds(geometries)).all():
        raise InputError("Some plots are far from the rasters, or off the Earth. Check their CRS.")
    if radius:
        is_point = shapely.get_dimensions(geometries) == 0
        if not is_point.any():
            raise SettingsError(
                f"plot_radius={radius:g} is for plots that are points, but no plot is a point."
            )
        geometries[is_point] = shapely.buffer(geometries[is_point], radius, quad_segs=64)
    geometries = repair_geometries(geometries)
    is_degenerate = shapely.area(geometries) == 0
    if is_degenerate.any():
        raise InputError(
            f"The plot with {_name_plots(plots)[is_degenerate.argmax()]} has no area. Draw plots "
            "as polygons or closed lines, or for plot centres set plot_radius, in metres."
        )
    return plots.set_geometry(list(geometries), crs=projection.crs)


def read_plots(
    plots: VectorLike, layer: str | None, plot_crs: str | None, result_crs: CRS | None
) -> gpd.GeoDataFrame:
    """Read and validate the user's plots.

    Args:
        plots: Any source that `read_areas` accepts.
        layer: The layer to read, if the file has several.
        plot_crs: The CRS of plots that state none.
        result_crs: The CRS of the result. It replaces a missing `plot_crs` if it is a local grid,
            and is otherwise only suggested in the error message.

    Returns:
        The plots with a CRS and their attribute columns. If they have none, a column `plot` numbers
        them from 1.

    Raises:
        InputError: There are no plots, or they lack a CRS or valid coordinates.
    """
    if plot_crs is None and result_crs and is_local_crs(result_crs.to_wkt()):
        plot_crs = result_crs.to_wkt()  # Most formats cannot store a local CRS.
    source_name = str(plots) if isinstance(plots, str | os.PathLike) else "The plots"
    plots = read_areas(plots, "plots", layer, plot_crs)
    if plots.empty:
        raise InputError(f"{source_name}: there is no plot.")

    if plots.crs is None:
        message = (
            f"{source_name}: there is no CRS that fits the coordinates. Name it with plot_crs."
        )
        if result_crs and (epsg_code := result_crs.to_epsg()):
            message += f" The result's is plot_crs=EPSG:{epsg_code}."
        raise InputError(message)
    if plots.crs.is_geographic:
        max_latitude = np.abs(plots.total_bounds[1::2]).max()
        if max_latitude > 90:
            raise InputError(
                f"{source_name}: {max_latitude:g} is not a latitude. Are the coordinates swapped?"
            )
    is_missing = (plots.geometry.isna() | plots.geometry.is_empty).to_numpy()
    if is_missing.any():
        raise InputError(f"{source_name}: feature {is_missing.argmax() + 1} has no geometry.")

    if len(plots.columns) == 1:
        plots = plots.assign(plot=plots.index + 1)
    return plots


def _name_plots(plots: gpd.GeoDataFrame) -> Array:
    """Return each plot's `COLUMN VALUE`, from the first column that tells the most plots apart."""
    attributes = pd.DataFrame(plots).drop(columns="geometry").astype("string")
    id_column = attributes.nunique().idxmax()
    return np.array([f"{id_column} {value}" for value in attributes[id_column]], object)


def report_unimaged_plots(
    plots: gpd.GeoDataFrame, is_imaged: Array, profiles: Mapping[str, RasterProfile]
) -> None:
    """Log a warning that names the plots without imagery.

    Raises:
        InputError: No plot has imagery, which suggests wrong coordinates or a wrong CRS.
    """
    if not is_imaged.any():
        footprint = compute_footprint(next(iter(profiles.values())), plots.crs.to_wkt())
        raise InputError(
            f"No plot lies on the {format_image_names(list(profiles))}. In the plots' CRS, "
            f"{plots.crs.name}, the first plot is near {_format_location(plots.geometry.iloc[0])}, "
            f"and the first raster near {_format_location(footprint)}."
        )
    if is_imaged.all():
        return
    names = _name_plots(plots)[~is_imaged]
    listing = ", ".join(names[:_MAX_LISTED_PLOTS])
    if len(names) > _MAX_LISTED_PLOTS:
        listing += ", ..."
    logger.warning(
        "%d of %d plots were not imaged, and have no count: %s.", len(names), len(plots), listing
    )


def _format_location(geometry: shapely.Geometry) -> str:
    x, y, _, _ = geometry.bounds
    return f"{x:.7g}, {y:.7g}"
