"""The summary table: object sizes, and their aggregation into one row per zone and class."""

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from deepscan.geo.geometry import Array

#: The value of the column `edge_rule`: which zone an object on a boundary is counted in.
EDGE_RULE = "centre inside"
_SIZE_AGGREGATIONS = {
    "mean_diameter_m": ("diameter_m", "mean"),
    "mean_area_m2": ("area_m2", "mean"),
    "median_area_m2": ("area_m2", "median"),
    "total_area_m2": ("area_m2", "sum"),
}
STATISTIC_COLUMNS = [
    "count",
    "count_per_ha",
    "imaged_ha",
    "zone_ha",
    *_SIZE_AGGREGATIONS,
    "edge_rule",
]


def measure_sizes(detections: pd.DataFrame, geometries: Array) -> pd.DataFrame:
    """Return `detections` without geometry, and with `area_m2` and `diameter_m` recomputed.

    Existing size columns are ignored, because a GIS does not update them when a feature is edited.
    The diameter is the mean of the width and the height. Points have NaN sizes.

    Args:
        detections: N rows with a `geometry` column.
        geometries: Their N geometries in an equal-area projection, in meters.
    """
    bounds = shapely.bounds(geometries)
    diameters = (bounds[:, 2:] - bounds[:, :2]).mean(axis=1)
    # A box may be rotated relative to the map axes, so its perimeter is used instead of its bounds.
    is_box = shapely.get_num_coordinates(geometries) == 5
    diameters[is_box] = shapely.length(geometries[is_box]) / 4
    has_size = shapely.get_dimensions(geometries) > 0
    table = pd.DataFrame(detections).drop(columns="geometry")
    return table.assign(
        area_m2=np.where(has_size, shapely.area(geometries), np.nan).round(6),
        diameter_m=np.where(has_size, diameters, np.nan).round(6),
    )


def build_summary_table(
    zones: gpd.GeoDataFrame,
    detections: pd.DataFrame,
    zone_indices: Array,
    detection_indices: Array,
    classes: pd.DataFrame,
) -> gpd.GeoDataFrame:
    """Aggregate detections for every combination of zone and class, including empty ones.

    Args:
        zones: The zones, with `imaged_ha`, `zone_ha` and any columns that identify them.
        detections: Rows from `measure_sizes`.
        zone_indices: The position in `zones` of each (zone, detection) pair to count.
        detection_indices: The position in `detections` of each pair.
        classes: One row per class, in the columns to group by. With no columns, each zone gets one
            row of totals.

    Returns:
        The identifying columns of `zones`, the columns of `classes`, `STATISTIC_COLUMNS` and
        `geometry`.
    """
    by = list(classes.columns)
    zones = zones.reset_index(drop=True)
    columns = list(dict.fromkeys([*by, "area_m2", "diameter_m"]))
    members = pd.DataFrame(detections[columns].iloc[detection_indices]).assign(_zone=zone_indices)
    groups = members.groupby(["_zone", *by], dropna=False)
    statistics = groups.agg(count=("area_m2", "size"), **_SIZE_AGGREGATIONS).reset_index()

    table = zones.assign(_zone=zones.index)
    if len(classes) and by:
        table = table.merge(classes, how="cross").merge(statistics, "left", on=["_zone", *by])
    else:
        # With no detections at all, or no grouping, each zone has one row.
        table = table.merge(statistics.drop(columns=by), "left", on="_zone")
        table = table.assign(**dict.fromkeys(by, ""))

    # A zone without imagery gets a missing count, because 0 would mean that it has no objects.
    is_imaged = table["imaged_ha"] != 0
    counts = table["count"].fillna(0).where(is_imaged)
    has_areas = detections["area_m2"].notna().all()
    table = table.assign(
        count=counts.astype("Int64"),
        count_per_ha=counts / table["imaged_ha"],
        total_area_m2=table["total_area_m2"].fillna(0.0).where(is_imaged & has_areas),
        edge_rule=EDGE_RULE,
    )
    zone_columns = zones.columns.drop(["imaged_ha", "zone_ha", "geometry"])
    return table[[*zone_columns, *by, *STATISTIC_COLUMNS, "geometry"]]
