"""`inspect`: report how each raster would be read, without predicting."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely
import torch
from torch import Tensor

from deepscan.errors import InputError, OutputError, RasterError
from deepscan.geo.crs import parse_crs
from deepscan.geo.geometry import Array, compute_box_areas
from deepscan.io.sidecar import JsonObject, describe_read_config
from deepscan.io.writer import save_frame
from deepscan.models.devices import choose_worker_count
from deepscan.prediction.plan import (
    Plan,
    build_unchecked_plan,
    report_overlaps,
    resolve_path_or_image,
)
from deepscan.prediction.windows import RasterPlan
from deepscan.raster.gdal import gdal_session
from deepscan.raster.profile import quote_subdataset
from deepscan.raster.reader import WindowReader
from deepscan.settings.base import PathLike, RasterLike, add_settings_signature
from deepscan.settings.prediction import PredictSettings
from deepscan.system.files import check_output_path

DECISION_COLUMNS = ("bands", "black", "white", "fill", "crs", "resolution")
_TABLE_COLUMNS = [
    "image_path",
    "width",
    "height",
    *(name + suffix for name in DECISION_COLUMNS for suffix in ("", "_basis", "_reason")),
    "joined",
    "overlaps",
    "windows",
    "hectares",
    "problem",
]
#: A collar scan decodes pixels, so rasters beyond this cumulative pixel count are not scanned.
_COLLAR_SCAN_PIXEL_BUDGET = 2**29
#: A longer CRS definition is replaced by the name of the CRS.
_MAX_CRS_TEXT_LENGTH = 24
_PLOTTED_WINDOW_COUNT = 6
_MAX_SAMPLE_ATTEMPTS = 2000
_GOLDEN_RATIO_CONJUGATE = 0.6180339887


@add_settings_signature(PredictSettings)
def inspect(
    path: RasterLike | None = None,
    image: RasterLike | None = None,
    *,
    output: PathLike | None = None,
    plot: PathLike | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> pd.DataFrame:
    """Report how `predict_tile` would read each raster with the same settings, and why.

    The model is loaded but not run.

    Args:
        path: The rasters, as for `predict_tile`.
        image: Images in memory, as for `predict_tile`. Pass either `path` or `image`.
        output: A `.csv` file to save the table to.
        plot: A `.png`, `.jpg` or `.pdf` file in which to draw a few windows as the model's input.
        overwrite: Whether to replace `output` and `plot` if they exist.

    Returns:
        A frame with one row for each file. `image_path`, `width` and `height` identify it. `bands`,
        `black`, `white`, `fill`, `crs` and `resolution` are the decisions, each with a `_basis` and
        a `_reason` column. `joined` is true for a tile that is read together with its neighbors.
        `overlaps` names a separate image of the same ground, whose count must not be added.
        `windows` and `hectares` measure the work. `problem` is empty unless the file would not be
        predicted.

    Raises:
        InputError: An input is missing, or `plot` is set and no window has imagery.
        OutputError: `output` or `plot` exists without `overwrite`, or cannot be written.
        ModelError: The model cannot be loaded.
        SettingsError: A setting is unknown or invalid.
    """
    parsed_settings = PredictSettings.parse(settings)
    inputs = resolve_path_or_image(path, image)
    table_path = Path(output).expanduser() if output else None
    plot_path = Path(plot).expanduser() if plot else None
    if table_path and table_path.suffix.lower() != ".csv":
        raise OutputError(f"output={table_path.name} must end in .csv: the table is saved as CSV.")
    for output_path in filter(None, (table_path, plot_path)):
        check_output_path(output_path, overwrite, [source.file for source in inputs.sources])
    plan = build_unchecked_plan(inputs, parsed_settings, parsed_settings.probabilities)

    pixel_counts = [raster.profile.width * raster.profile.height for raster in plan.rasters]
    should_scan_collars = [
        index == 0 or total <= _COLLAR_SCAN_PIXEL_BUDGET
        for index, total in enumerate(np.cumsum(pixel_counts))
    ]
    problems = plan.failures | plan.excluded_files
    rows = {name: {"problem": message} for name, message in problems.items()}
    with gdal_session, ThreadPoolExecutor(choose_worker_count()) as pool:
        for raster_rows in pool.map(_describe_raster, plan.rasters, should_scan_collars):
            rows |= raster_rows
        if plot_path:
            _plot_sample_windows(plan, plot_path)
    names = dict.fromkeys([*(source.name for source in inputs.sources), *plan.excluded_files])
    overlaps = report_overlaps(plan)
    records = [
        {"image_path": name, "overlaps": overlaps.get(name, ""), **rows[name]} for name in names
    ]
    table = pd.DataFrame(records, columns=_TABLE_COLUMNS)
    table = table.astype(dict.fromkeys(("width", "height", "windows"), "Int64"))
    if table_path:
        save_frame(table, table_path)
    return table


def _describe_raster(raster: RasterPlan, should_scan_collar: bool) -> dict[str, JsonObject]:
    """Return the table row of each of a raster's files, by image name."""
    config, profile = raster.read_config, raster.profile
    try:
        nodata_fraction = config.collar_scan.nodata_fraction if should_scan_collar else 0
    except RasterError as error:
        return {member.source.name: {"problem": str(error)} for member in profile.members}
    shared_values: JsonObject = {"joined": bool(profile.tiles), "problem": ""}
    for name, decision in describe_read_config(config).items():
        shared_values[name] = decision["value"]
        shared_values[f"{name}_basis"] = decision["basis"]
        shared_values[f"{name}_reason"] = decision["reason"]
    if profile.crs and len(shared_values["crs"]) > _MAX_CRS_TEXT_LENGTH:
        shared_values["crs"] = parse_crs(profile.crs).name
    if config.nodata.detect_untagged and not should_scan_collar:
        shared_values["fill_reason"] += "; any collar will be found when it is predicted"
    if profile.extra_subdatasets:
        subdatasets = ", ".join(map(quote_subdataset, profile.extra_subdatasets))
        shared_values["bands_reason"] += f"; the file also holds {subdatasets}"

    window_counts = _count_member_windows(raster)
    member_hectares = _estimate_member_hectares(raster, nodata_fraction)
    rows = {}
    for member, count, hectares in zip(
        profile.members, window_counts, member_hectares, strict=True
    ):
        sizes = {"width": member.width, "height": member.height}
        black, white = config.get_stored_stretch(member)
        member_values = {"black": black, "white": white, "windows": count, "hectares": hectares}
        rows[member.source.name] = sizes | shared_values | member_values
    return rows


def _count_member_windows(raster: RasterPlan) -> Array:
    """Count the windows of each file. For joined tiles, a window's center decides its tile."""
    profile = raster.profile
    if not profile.tiles:
        return np.array([len(raster)])
    centers = raster.compute_bounds(np.arange(len(raster))).reshape(-1, 2, 2).mean(axis=1)
    return np.bincount(profile.find_member_indices(centers), minlength=len(profile.tiles))


def _estimate_member_hectares(raster: RasterPlan, nodata_fraction: float) -> Array:
    """Estimate each file's imaged area inside the AOI. It is NaN if the resolution is unknown."""
    profile, pixel_size_m = raster.profile, raster.read_config.pixel_size_m
    bounds, member_indices = profile.partition
    pixel_counts = compute_box_areas(bounds)
    imaged_pixel_count = (1 - nodata_fraction) * profile.width * profile.height
    imaged_fraction = min(1, imaged_pixel_count / pixel_counts.sum())
    if raster.aoi is not None:
        pixel_counts = shapely.area(shapely.intersection(raster.aoi, shapely.box(*bounds.T)))
    pixel_counts = np.bincount(member_indices, pixel_counts, len(profile.members))
    hectares_per_pixel = np.nan if pixel_size_m is None else pixel_size_m.prod() / 1e4
    return pixel_counts * imaged_fraction * hectares_per_pixel


def _plot_sample_windows(plan: Plan, path: Path) -> None:
    from deepscan.plotting.rendering import draw_windows, save_figure

    images, titles = [], []
    for raster, image in islice(_sample_windows(plan), _PLOTTED_WINDOW_COUNT):
        rgb_image = image[torch.arange(3) % len(image)]  # Fewer than three bands are repeated.
        images.append(rgb_image.permute(1, 2, 0).numpy())
        name, config = Path(raster.profile.members[0].source.name).name, raster.read_config
        stretch = f"values {config.black_point:g} to {config.white_point:g}"
        titles.append(f"{name}\nbands {list(config.bands)}, {stretch}")
    if not images:
        raise InputError("No window shows imagery, so there is nothing to draw.")
    save_figure(draw_windows(images, titles), path)


def _sample_windows(plan: Plan) -> Iterator[tuple[RasterPlan, Tensor]]:
    """Yield readable windows from across the plan that are under half nodata.

    Each is a bands x h x w tensor, resampled for the model.
    """
    # A window's global index is its raster's offset plus its window index.
    offsets = np.cumsum([0, *map(len, plan.rasters)])
    window_count = offsets[-1]
    if not window_count:
        return
    # A golden-ratio sequence stays evenly spread, however many of its samples are rejected.
    fractions = np.arange(1, _MAX_SAMPLE_ATTEMPTS) * _GOLDEN_RATIO_CONJUGATE % 1
    global_indices = dict.fromkeys((fractions * window_count).astype(int))

    def find_raster_index(global_index: int) -> int:
        return int(offsets.searchsorted(global_index, "right")) - 1

    for candidates in batched(global_indices, _PLOTTED_WINDOW_COUNT, strict=False):
        # Sorting reads each file sequentially.
        for raster_index, group in groupby(sorted(candidates), find_raster_index):
            raster = plan.rasters[raster_index]
            window_indices = np.array(list(group)) - offsets[raster_index]
            with (
                suppress(RasterError),
                WindowReader(raster.read_config, raster.decimation) as reader,
            ):
                for xmin, ymin, xmax, ymax in raster.compute_bounds(window_indices).tolist():
                    pixels, nodata_mask = reader.read((xmin, ymin, xmax, ymax))
                    if nodata_mask is None or nodata_mask.mean() < 0.5:
                        yield raster, raster.resample(torch.from_numpy(pixels)[None])[0]
