"""`plot`: selects what to draw for a result, renders it and saves the figure."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from deepscan.errors import SettingsError
from deepscan.evaluation.api import evaluate
from deepscan.evaluation.report import Evaluation
from deepscan.geo.crs import parse_crs, parse_crs_setting
from deepscan.io.image_resolver import ImageResolver
from deepscan.io.vector import CLASS_MAP_SUFFIXES
from deepscan.plotting.classmap import build_class_map_spec
from deepscan.plotting.panels import (
    FigureSpec,
    add_zones,
    build_detection_spec,
    build_evaluation_spec,
)
from deepscan.plotting.rendering import check_figure_suffix, draw_figure, save_figure
from deepscan.settings.base import PathLike, RasterLike, VectorLike, add_settings_signature
from deepscan.settings.evaluation import EvaluateSettings, PlotSettings
from deepscan.summary.zones import read_plots
from deepscan.system.files import check_output_path

logger = logging.getLogger(__name__)


@add_settings_signature(PlotSettings)
def plot(
    result: VectorLike | Evaluation,
    image: RasterLike | None = None,
    truth: VectorLike | Sequence[VectorLike] | None = None,
    output: PathLike | None = None,
    *,
    overwrite: bool = False,
    **settings: Any,
) -> Figure:
    """Draw a result over its imagery, with a legend and a scale bar.

    Each image gets a panel, and adjacent tiles share one. A single large raster is downsampled,
    and its densest part is shown beside it at full resolution.

    Args:
        result: A data frame or file of boxes, points or polygons, the path of a class map, or an
            `Evaluation`.
        image: The rasters to draw, or their location if they have moved. For a result that was
            predicted from an array, that array.
        truth: Labels. Objects are then colored as true (blue), false (pink) or missed (yellow),
            by the settings of `evaluate`, and not by `color_by`.
        output: A `.png`, `.jpg`, `.pdf` or `.svg` file in which to save the figure.
        overwrite: Whether to replace an existing `output`.

    Returns:
        A Matplotlib figure, which a notebook displays. It is not registered with pyplot.

    Raises:
        InputError: An input cannot be read, or its rasters cannot be found.
        OutputError: `output` has another extension, is an input, or exists without `overwrite`.
        SettingsError: A setting is unknown or invalid.
    """
    config = PlotSettings.parse(settings)
    output_path = None if output is None else Path(output).expanduser()
    if output_path:
        check_figure_suffix(output_path)
        check_output_path(output_path, overwrite)
    plot_crs = parse_crs_setting("plot_crs", config.plot_crs)

    spec = _build_spec(result, image, truth, config)
    panels, title = spec.panels, config.title
    if output_path:
        raster_paths = [tile.source.path for panel in panels for tile in panel.profile.members]
        check_output_path(output_path, overwrite, raster_paths)
    raster_crs = next((parse_crs(panel.profile.crs) for panel in panels if panel.profile.crs), None)
    plots = None
    if config.plots is not None:
        plot_layer = config.layer if truth is None else None
        plots = read_plots(config.plots, plot_layer, plot_crs, raster_crs)

    if len(panels) > config.max_images:
        notice = f"The first {config.max_images} of {len(panels)} images"
        logger.info("%s are drawn. Raise max_images to draw more.", notice)
        title = f"{title} ({notice.lower()})" if title else notice
        # Panels with objects take precedence over empty ones.
        panels = sorted(panels, key=lambda panel: len(panel.geometries) == 0)[: config.max_images]
    panels = [add_zones(panel, plots, spec.aoi) for panel in panels]
    if plots is not None and not any(len(panel.zones) for panel in panels):
        logger.warning("No plot lies on the images that are drawn. Check their coordinates.")

    figure = draw_figure(replace(spec, panels=panels), config.bands, title)
    if output_path:
        save_figure(figure, output_path)
    return figure


def _build_spec(
    result: VectorLike | Evaluation,
    image: RasterLike | None,
    truth: VectorLike | Sequence[VectorLike] | None,
    settings: PlotSettings,
) -> FigureSpec:
    """Build the figure's content for an evaluation, a class map or detections."""
    if isinstance(result, Evaluation):
        return build_evaluation_spec(result)
    if isinstance(result, str | os.PathLike) and Path(result).suffix.lower() in CLASS_MAP_SUFFIXES:
        if truth is not None or isinstance(image, pd.DataFrame):
            raise SettingsError(
                f"{result} is a raster. Give the result first, and its imagery as image (--image). "
                "A class map is drawn without labels."
            )
        resolver = ImageResolver(image, settings.image_crs)
        return build_class_map_spec(Path(result).expanduser(), resolver)
    if truth is None:
        resolver = ImageResolver(image, settings.image_crs)
        return build_detection_spec(result, resolver, settings.color_by, settings.score_thresh)
    evaluate_settings = {name: getattr(settings, name) for name in EvaluateSettings.model_fields}
    return build_evaluation_spec(evaluate(result, truth, image=image, **evaluate_settings))
