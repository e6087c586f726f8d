"""The commands that take a result: `plot`, `summarize`, `sample` and `evaluate`."""

from __future__ import annotations

import argparse
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING

import deepscan
from deepscan.cli.command import Command, add_overwrite_argument
from deepscan.errors import OutputError, SettingsError
from deepscan.settings.evaluation import EvaluateSettings, PlotSettings
from deepscan.settings.summary import SampleSettings, SummarizeSettings

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)

_MAX_PRINTED_ROWS = 40


def _add_file_arguments(parser: argparse.ArgumentParser, output_help: str) -> None:
    parser.add_argument("-o", "--output", help=output_help)
    parser.add_argument(
        "--image", action="append", help="A raster or a directory of rasters, if they have moved."
    )
    add_overwrite_argument(parser)


def _add_plot_arguments(parser: argparse.ArgumentParser) -> None:
    _add_file_arguments(parser, "The picture to write: .png, .jpg, .pdf or .svg.")


def _run_plot(args: argparse.Namespace) -> None:
    if not (args.paths and args.output):
        raise SettingsError("Name the result and the picture: deepscan plot out.gpkg -o out.png")
    result, *labels = args.paths
    deepscan.plot(
        result, args.image, labels or None, args.output, overwrite=args.overwrite, **args.settings
    )
    logger.info("Wrote %s.", args.output)


def _add_summarize_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plots", metavar="FILE", help="The plots, in place of PLOTS.")
    parser.add_argument(
        "--checked",
        action="append",
        metavar="GPKG",
        help="A corrected file from deepscan sample, for totals with an interval.",
    )
    _add_file_arguments(parser, "Also save the table: .csv, .gpkg, .geojson or .parquet.")


def _run_summarize(args: argparse.Namespace) -> None:
    paths = [*args.paths, args.plots] if args.plots else args.paths
    if not args.paths or len(paths) > 2:
        raise SettingsError(
            "Name one result, and at most one file of plots: deepscan summarize out.gpkg plots.gpkg"
        )
    table = deepscan.summarize(
        *paths,
        checked=args.checked,
        image=args.image,
        output=args.output,
        overwrite=args.overwrite,
        **args.settings,
    )
    if not (args.quiet and args.output):
        _print_summary(table)


def _print_summary(table: pd.DataFrame) -> None:
    from deepscan.summary.table import EDGE_RULE

    printed = table.drop(columns=["edge_rule", "geometry"])
    if "estimate_high" in printed:  # Only the columns that fit a terminal.
        printed = printed.loc[:, :"estimate_high"].join(printed[["estimate_per_ha", "imaged_ha"]])
    formatters = dict.fromkeys(("imaged_ha", "zone_ha"), "{:.4f}".format)
    print(
        printed.to_string(
            index=False, max_rows=_MAX_PRINTED_ROWS, formatters=formatters, float_format="%.1f"
        )
    )
    print(f"{len(table):,} row(s). Edge rule: {EDGE_RULE}. count_per_ha divides by imaged_ha.")


def _add_sample_arguments(parser: argparse.ArgumentParser) -> None:
    _add_file_arguments(parser, "The GeoPackage to write and then correct, such as check.gpkg.")


def _run_sample(args: argparse.Namespace) -> None:
    paths = [*args.paths, args.output] if args.output else args.paths
    if len(paths) != 2:
        raise SettingsError("Name a result and an output: deepscan sample out.gpkg -o check.gpkg")
    result, output = paths
    plots = deepscan.sample(
        result, output, image=args.image, overwrite=args.overwrite, **args.settings
    )
    if not args.quiet:
        print(
            f"Wrote {len(plots)} plots with {plots['detected'].sum():,} detections to {output}. "
            "Correct the layer objects in a GIS, delete any plot that you did not check, and "
            "give the file to deepscan summarize as --checked."
        )


def _add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_file_arguments(parser, "Also save the figures, as .json.")
    parser.add_argument(
        "--plot", metavar="PNG", help="Also draw the true, false and missed objects."
    )


def _run_evaluate(args: argparse.Namespace) -> None:
    from deepscan.system.files import check_output_path, write_atomically

    if len(args.paths) < 2:
        raise SettingsError(
            "Name the predictions and the labels: deepscan evaluate out.gpkg labels.csv"
        )
    json_path = Path(args.output).expanduser() if args.output else None
    if json_path and json_path.suffix.lower() != ".json":
        raise OutputError(f"The figures are saved as JSON. End {json_path.name} in .json.")
    for output in (args.output, args.plot):
        if output:
            check_output_path(Path(output).expanduser(), args.overwrite, args.paths)

    predictions, *labels = args.paths
    evaluation = deepscan.evaluate(predictions, labels, image=args.image, **args.settings)
    print(evaluation)
    if json_path:
        text = json.dumps(evaluation.to_dict(), indent=2) + "\n"
        with write_atomically(json_path) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
    if args.plot:
        deepscan.plot(evaluation, output=args.plot, overwrite=args.overwrite)


PLOT = Command(
    name="plot",
    summary="draw a result over its imagery",
    examples=["deepscan plot crowns.gpkg -o crowns.png color_by=score"],
    run=_run_plot,
    add_arguments=_add_plot_arguments,
    schema=PlotSettings,
    paths=("RESULT [LABELS]", "A result, and labels to draw true, false and missed objects."),
    setting_options={"plots": "FILE", "title": "TEXT"},
    common_settings=["color_by", "score_thresh", "max_images"],
)
SUMMARIZE = Command(
    name="summarize",
    summary="count detections in each plot or grid cell",
    examples=[
        "deepscan summarize crowns.gpkg plots.gpkg -o plots.csv",
        "deepscan summarize crowns.gpkg cell_size=50 -o grid.gpkg",
    ],
    run=_run_summarize,
    add_arguments=_add_summarize_arguments,
    schema=SummarizeSettings,
    paths=("RESULT [PLOTS]", "A result, and a GIS file or CSV of plots."),
    common_settings=["cell_size", "by", "score_thresh", "plot_radius"],
)
SAMPLE = Command(
    name="sample",
    summary="draw random plots to check in a GIS, for a count with an interval",
    examples=["deepscan sample crowns.gpkg -o check.gpkg plots=12"],
    run=_run_sample,
    add_arguments=_add_sample_arguments,
    schema=SampleSettings,
    paths=("RESULT [OUTPUT]", "A result, and the file to write."),
    common_settings=["plots", "plot_size", "seed"],
)
EVALUATE = Command(
    name="evaluate",
    summary="score predictions against labels",
    examples=["deepscan evaluate crowns.gpkg labels.gpkg --plot errors.png"],
    run=_run_evaluate,
    add_arguments=_add_evaluate_arguments,
    schema=EvaluateSettings,
    paths=("PREDICTIONS LABELS ...", "A result, and label files or directories."),
    setting_options={"aoi": "FILE"},
    common_settings=["iou_threshold", "distance", "score_thresh"],
)
