"""Counting detections by zone in map coordinates, or by image for rasters without a CRS."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from deepscan.errors import InputError, format_image_names
from deepscan.geo.crs import get_crs_wkt, reproject_frame
from deepscan.geo.geometry import Array, extract_polygons
from deepscan.io.aoi import AreaOfInterest
from deepscan.raster.provenance import log_grouped
from deepscan.raster.read_config import ReadConfig
from deepscan.results.coverage import (
    compute_coverage,
    compute_imaged_areas,
    count_imaged_pixels,
    find_overlapping_pairs,
)
from deepscan.results.georeferenced import GeoreferencedResult
from deepscan.results.locate import LocatedPredictions, to_pixel_frame
from deepscan.results.projection import M2_PER_HECTARE, MetricProjection
from deepscan.results.reader import filter_by_score
from deepscan.summary.table import STATISTIC_COLUMNS, build_summary_table, measure_sizes
from deepscan.summary.zones import ZoneSpec, report_unimaged_plots

logger = logging.getLogger(__name__)

#: Prefixes of the columns that are never treated as an attribute of a flight.
_NON_FLIGHT_COLUMN_PREFIXES = ("image_path", "label", "cropmodel_", "crop_lbl")


class _Flight(NamedTuple):
    """Rasters that are counted together and divided by their own imaged area, such as one year's.

    Attributes:
        attributes: Their values in those columns of `by` that describe rasters, not objects. It is
            empty if all the rasters form one flight.
        raster_names: The rasters, in order of precedence.
    """

    attributes: dict[str, object]
    raster_names: list[str]


def count_by_zone(
    result: GeoreferencedResult, zone_spec: ZoneSpec, by: list[str], score_thresh: float
) -> gpd.GeoDataFrame:
    """Build the summary table, with one row per zone, flight and class.

    Args:
        result: The detections and their rasters.
        zone_spec: The zones to count in.
        by: The columns to group by.
        score_thresh: Detections with a lower score are not counted.

    Returns:
        The table, in the CRS of the plots if there are any, and otherwise in a metric CRS.
    """
    plots = zone_spec.plots
    projection = result.select_projection(plots)
    detections, footprints = result.reproject(projection)
    outlines = np.array(list(footprints.values()), object)
    zones = zone_spec.build_zones(outlines[~shapely.is_empty(outlines)], projection)
    zones = _rename_reserved_columns(zones, by)
    polygons = zones.geometry.to_numpy()
    zones["zone_ha"] = projection.compute_areas(polygons) / M2_PER_HECTARE

    detections = measure_sizes(detections, projection.to_equal_area(detections.geometry.to_numpy()))
    flights = _split_flights(detections, footprints, by)
    flight_columns = list(flights[0].attributes)
    # Classes are listed before the threshold is applied, so that it never removes a row.
    classes = _list_classes(detections, [name for name in by if name not in flight_columns])
    detections = filter_by_score(detections, score_thresh).reset_index(drop=True)
    read_configs = [result.get_read_configs(flight.raster_names) for flight in flights]
    flight_zones = _measure_flight_zones(
        zones, zone_spec, flights, footprints, read_configs, projection, result.aoi
    )
    _warn_about_uncertain_collars(chain.from_iterable(read_configs))
    flight_indices = _assign_flights(detections, result, flights, read_configs, projection)

    tree = shapely.STRtree(detections["_count_point"].to_numpy())
    zone_indices, rows = tree.query(polygons, predicate="intersects")
    pairs = pd.DataFrame({"zone": zone_indices, "detection": rows, "flight": flight_indices[rows]})
    # The inner join drops duplicates (flight -1), and detections in zones without imagery.
    keys = flight_zones[["flight", "zone"]].reset_index(names="flight_zone")
    pairs = pairs.merge(keys, on=["flight", "zone"])
    flight_attributes = {
        name: [flights[index].attributes[name] for index in flight_zones["flight"]]
        for name in flight_columns
    }
    table_zones = zones.iloc[flight_zones["zone"]].assign(
        imaged_ha=flight_zones["imaged_ha"].to_numpy(), **flight_attributes
    )
    table = build_summary_table(
        table_zones,
        detections,
        pairs["flight_zone"].to_numpy(),
        pairs["detection"].to_numpy(),
        classes,
    )

    is_imaged = np.isin(np.arange(len(zones)), flight_zones["zone"][flight_zones["imaged_ha"] > 0])
    if zone_spec.cell_size or zone_spec.plot_radius:
        projection.check_distortion(polygons[is_imaged])
    if plots is None:
        return table
    report_unimaged_plots(plots, is_imaged, result.profiles)
    return reproject_frame(table, get_crs_wkt(plots))


def _rename_reserved_columns(zones: gpd.GeoDataFrame, by: list[str]) -> gpd.GeoDataFrame:
    """Prefix `plot_` to columns whose names are taken, ignoring case as a GeoPackage does."""
    reserved = {name.lower() for name in (*by, *STATISTIC_COLUMNS, "fid", "geometry")}
    taken = reserved | {str(name).lower() for name in zones}
    new_names = {}
    for name in zones.columns.drop("geometry"):
        if str(name).lower() in reserved:
            new_names[name] = f"plot_{name}"
            while new_names[name].lower() in taken:
                new_names[name] = f"plot_{new_names[name]}"
        reserved.add(str(name).lower())
    return zones.rename(columns=new_names)


def _split_flights(
    detections: pd.DataFrame, footprints: Mapping[str, shapely.Geometry], by: Sequence[str]
) -> list[_Flight]:
    """Partition the rasters into flights.

    There is one flight, unless `by` includes `image_path`, or rasters overlap and `by` includes a
    column that is constant within each raster and differs between them.

    Raises:
        InputError: Such a column has no value for a raster, because that raster has no rows.
    """
    groups = detections.groupby("image_path")
    raster_names = list(footprints)
    columns = [
        name
        for name in by
        if not name.startswith(_NON_FLIGHT_COLUMN_PREFIXES)
        and (groups[name].nunique(dropna=False) == 1).all()
    ]
    attributes = groups[columns].first().astype(object).reindex(raster_names)
    if raster_names and "image_path" in by:
        return [
            _Flight({"image_path": name, **dict(zip(columns, values, strict=True))}, [name])
            for name, values in zip(raster_names, attributes.to_numpy(), strict=True)
        ]
    # Without overlap, a column that happens to be constant in each raster is an ordinary class.
    rasters_differ = (detections[columns].nunique() > 1).any()
    if not (rasters_differ and _has_overlap(footprints.values())):
        return [_Flight({}, raster_names)]
    if empty_names := [name for name in raster_names if name not in groups.indices]:
        raise InputError(
            f"Rasters overlap, and no row gives the {columns[0]} of the "
            f"{format_image_names(empty_names)}. Set by=[image_path,{','.join(by)}]."
        )
    return [
        _Flight(dict(rows.iloc[0]), list(rows.index))
        for _, rows in attributes.groupby(columns, dropna=False)
    ]


def _has_overlap(polygons: Iterable[shapely.Geometry]) -> bool:
    indices, _ = find_overlapping_pairs(np.array(list(polygons), object))
    return len(indices) > 0


def _measure_flight_zones(
    zones: gpd.GeoDataFrame,
    zone_spec: ZoneSpec,
    flights: Sequence[_Flight],
    footprints: Mapping[str, shapely.Geometry],
    read_configs: Sequence[Sequence[ReadConfig]],
    projection: MetricProjection,
    aoi: AreaOfInterest | None,
) -> pd.DataFrame:
    """Return the `flight` index, `zone` index and `imaged_ha` of each zone that a flight covers."""
    polygons = zones.geometry.to_numpy()
    if zone_spec.plots is None and not zone_spec.cell_size:
        # The whole survey's outline has vertices for every raster. Its envelope is equivalent here.
        polygons = shapely.envelope(polygons)
    tree = shapely.STRtree(polygons)
    all_indices = np.arange(len(zones))
    tables = []
    for index, (flight, configs) in enumerate(zip(flights, read_configs, strict=True)):
        if configs:
            coverage = compute_coverage(tree, configs, projection, aoi)
            if len(flights) > 1:  # Ground that joined tiles share has rows in only one of them.
                outline = shapely.union_all([footprints[name] for name in flight.raster_names])
                coverage = extract_polygons(shapely.intersection(coverage, outline))
            zone_indices, areas = compute_imaged_areas(tree, coverage, projection)
        else:  # With `assume_imaged`, there are no rasters.
            zone_indices, areas = all_indices, zones["zone_ha"].to_numpy() * M2_PER_HECTARE
        if zone_spec.plots is not None and not flight.attributes:
            # A plot without imagery keeps its row, with an area of 0.
            zone_indices, areas = all_indices, np.bincount(zone_indices, areas, len(zones))
        columns = {"flight": index, "zone": zone_indices, "imaged_ha": areas / M2_PER_HECTARE}
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def _assign_flights(
    detections: pd.DataFrame,
    result: GeoreferencedResult,
    flights: Sequence[_Flight],
    read_configs: Sequence[Sequence[ReadConfig]],
    projection: MetricProjection,
) -> Array:
    """Return each detection's flight index, or -1 if its area is counted from another raster."""
    flight_indices = np.zeros(len(detections), int)
    rows_by_raster = detections.groupby("image_path").indices
    for index, (flight, configs) in enumerate(zip(flights, read_configs, strict=True)):
        if not configs:
            continue
        rows = np.concatenate(
            [rows_by_raster.get(name, np.empty(0, int)) for name in flight.raster_names]
        )
        is_duplicate = result.find_duplicates(detections.iloc[rows], configs, projection)
        flight_indices[rows] = np.where(is_duplicate, -1, index)
    duplicate_names = detections["image_path"][flight_indices < 0]
    if len(duplicate_names):
        logger.warning(
            "Rasters overlap, and shared ground is counted once, from the first: %d detections in "
            "the %s are left out. To count each raster separately, set by=[image_path,label].",
            len(duplicate_names),
            format_image_names(list(duplicate_names.unique())),
        )
    return flight_indices


def count_by_image(
    located: LocatedPredictions,
    raster_paths: dict[str, str],
    aoi: AreaOfInterest | None,
    by: list[str],
    score_thresh: float,
) -> gpd.GeoDataFrame:
    """Build the summary table of rasters without a CRS, with one row per image and class.

    Sizes and densities are NaN for an image whose resolution is unknown. The geometry is `None`.

    Args:
        located: The detections and their resolver.
        raster_paths: The resolved path of each predicted image, by name.
        aoi: The prediction's area of interest.
        by: The columns to group by.
        score_thresh: Detections with a lower score are not counted.
    """
    images, paths = located.images, list(raster_paths.values())
    read_configs = [images.get_read_config(images.get_profile(path)) for path in paths]
    pixel_areas_m2 = np.full(len(paths), np.nan)
    imaged_pixels = np.full(len(paths), np.nan)
    for index, config in enumerate(read_configs):
        if config.pixel_size_m is not None:
            pixel_areas_m2[index] = config.pixel_size_m.prod()
            imaged_pixels[index] = count_imaged_pixels(config, aoi)
    _warn_about_uncertain_collars(read_configs)
    pixel_areas_ha = pixel_areas_m2 / M2_PER_HECTARE
    total_pixels = [config.profile.width * config.profile.height for config in read_configs]
    columns = {
        "image_path": list(raster_paths),
        "zone_ha": total_pixels * pixel_areas_ha,
        "imaged_ha": imaged_pixels * pixel_areas_ha,
    }
    zones = gpd.GeoDataFrame(columns, geometry=[None] * len(paths))

    detections = to_pixel_frame(located)
    classes = _list_classes(detections, [name for name in by if name != "image_path"])
    detections = filter_by_score(detections, score_thresh)
    index_by_path = {path: index for index, path in enumerate(paths)}
    image_indices = detections["image_path"].map(index_by_path).to_numpy(int)
    # Measure in pixels, then scale by each image's resolution.
    detections = measure_sizes(detections, detections.geometry.to_numpy())
    pixel_sizes_m = np.sqrt(pixel_areas_ha[image_indices] * M2_PER_HECTARE)
    detections["area_m2"] *= pixel_sizes_m**2
    detections["diameter_m"] *= pixel_sizes_m
    return build_summary_table(
        zones, detections, image_indices, np.arange(len(detections)), classes
    )


def _list_classes(detections: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Return the sorted unique combinations of the columns `by`."""
    if not by:
        return pd.DataFrame()
    return pd.DataFrame(detections[by].drop_duplicates().sort_values(by))


def _warn_about_uncertain_collars(read_configs: Iterable[ReadConfig]) -> None:
    """Log the rasters whose fill was inferred with low confidence, as it affects `imaged_ha`."""
    messages = []
    for config in read_configs:
        provenance = config.collar_provenance
        if provenance and provenance.is_uncertain:
            messages.append((str(config.profile.source), provenance.text))
    log_grouped(messages)
