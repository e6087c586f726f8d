"""The commands that take rasters and a model: `predict`, `inspect` and `slurm`."""

from __future__ import annotations

import argparse
import glob
import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import deepscan
from deepscan.cli import config
from deepscan.cli.command import Command, add_overwrite_argument
from deepscan.errors import PartialResultError, SettingsError
from deepscan.settings.prediction import PredictCommandSettings, PredictSettings, list_crop_models
from deepscan.settings.slurm import SlurmCommandSettings, SlurmSettings
from deepscan.system.process import disable_garbage_collection
from deepscan.system.signals import convert_signals_to_error

if TYPE_CHECKING:
    import pandas as pd

    from deepscan.prediction.summary import RunSummary
    from deepscan.raster.inputs import ResolvedInputs

logger = logging.getLogger(__name__)

_PLOT_SUFFIX = ".plot.png"
_MAX_PRINTED_ROWS = 40
_INPUT_PATHS = "INPUT ...", "Rasters, directories, zips, globs, URLs or list files."
_SETTING_OPTIONS = {"model": "MODEL", "weights": "FILE", "crop_model": "MODEL", "aoi": "FILE"}


def _add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        help="The file to write: .gpkg, .parquet, .fgb, .geojson, .shp or .csv, or .tif for a "
        "class map.",
    )
    parser.add_argument("--plot", action="store_true", help="Also draw OUTPUT as a .plot.png.")
    add_overwrite_argument(parser)


def _run_predict(args: argparse.Namespace) -> None:
    """Predict the shard that the launcher's environment variables assign to this process."""
    from deepscan.system.cluster import detect_shard

    values = _validate_settings(args.settings)
    shard = detect_shard(os.environ, args.settings["shard"])
    inputs = _resolve_paths(args)
    if args.plot:
        _check_plots_unlocked(Path(args.output).expanduser())
    if args.quiet:
        values["progress"] = False
    with disable_garbage_collection():
        from deepscan.models.devices import limit_threads_per_rank
        from deepscan.prediction.pipeline import run_shard

    settings = PredictSettings.parse(config.instantiate_targets(values))
    limit_threads_per_rank(shard)
    message = "Stopped. Finished work is saved, and the same command continues."
    try:
        with convert_signals_to_error(message):
            summary = run_shard(inputs, args.output, args.overwrite, settings, shard)
    except PartialResultError as error:
        if args.plot:
            _plot_outputs(error.result)
        raise
    if args.plot:
        _plot_outputs(summary)


def _validate_settings(values: config.RawSettings) -> config.RawSettings:
    """Validate what needs no torch, and return the values that are `PredictSettings` fields."""
    PredictCommandSettings.parse(config.drop_targets(values))
    return {name: values[name] for name in PredictSettings.model_fields}


def _resolve_paths(args: argparse.Namespace) -> ResolvedInputs:
    """Find the input rasters and check the output format, without importing torch."""
    from deepscan.io.vector import is_class_map
    from deepscan.raster.inputs import resolve_inputs

    if not (args.paths and args.output):
        raise SettingsError("Name the input and the output: deepscan predict ortho.tif -o out.gpkg")
    is_class_map(Path(args.output))  # Raises for an unknown suffix.
    return resolve_inputs(args.paths)


def _check_plots_unlocked(output: Path) -> None:
    """Raise before predicting if another program locks a file that `--plot` would replace."""
    from deepscan.raster.sources import CLASSES_SUFFIX
    from deepscan.system.files import check_file_unlocked

    class_maps = output.parent.glob(f"{glob.escape(output.stem)}.*{CLASSES_SUFFIX}")
    for path in (output, *class_maps):
        check_file_unlocked(path.with_suffix(_PLOT_SUFFIX))


def _plot_outputs(summary: RunSummary) -> None:
    from deepscan.raster.sources import PROBABILITIES_SUFFIX

    for output in summary.outputs:
        if not output.name.endswith(PROBABILITIES_SUFFIX):
            plot_path = output.with_suffix(_PLOT_SUFFIX)
            deepscan.plot(output, output=plot_path, overwrite=True)
            logger.info("Wrote %s.", plot_path)


def _add_inspect_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="CSV", help="Also save the whole table.")
    parser.add_argument("--plot", metavar="PNG", help="Draw a few windows as the model sees them.")
    add_overwrite_argument(parser)


def _run_inspect(args: argparse.Namespace) -> None:
    values = _validate_settings(args.settings)
    if not args.paths:
        raise SettingsError("Name the rasters: deepscan inspect flights/")
    table = deepscan.inspect(
        args.paths,
        output=args.output,
        plot=args.plot,
        overwrite=args.overwrite,
        **config.instantiate_targets(values),
    )
    _print_inspection(table)


def _print_inspection(table: pd.DataFrame) -> None:
    """Print a row for each usable raster, each distinct reason once, and then the failures."""
    from deepscan.prediction.inspection import DECISION_COLUMNS

    is_usable = table["problem"] == ""
    usable = table[is_usable]
    if len(usable):
        columns = ["image_path", "width", "height", *DECISION_COLUMNS, "windows", "hectares"]
        print(
            usable[columns].to_string(
                index=False, max_rows=_MAX_PRINTED_ROWS, float_format="%.4g", na_rep="-"
            )
        )
        has_area = usable["hectares"].notna().any()
        hectares = f"{usable['hectares'].sum():.4g}" if has_area else "unknown"
        window_count = usable["windows"].sum()
        print(f"{len(usable):,} raster(s), {window_count:,} window(s), {hectares} hectares.\n")
    for name in DECISION_COLUMNS:
        counts = usable.value_counts([f"{name}_basis", f"{name}_reason"])
        for (basis, reason), count in counts.items():
            print(f"{name} of {count:,} ({basis}): {reason}.")
    for row in table[~is_usable].itertuples():
        print(f"Not used, {row.image_path}: {row.problem}")


def _add_slurm_arguments(parser: argparse.ArgumentParser) -> None:
    _add_predict_arguments(parser)
    parser.add_argument(
        "--script", metavar="FILE", help="The script to write. Default: OUTPUT.sbatch."
    )
    parser.add_argument("--submit", action="store_true", help="Also submit the script.")


def _run_slurm(args: argparse.Namespace) -> None:
    """Validate the job, so that a mistake does not wait in the queue, and write its script."""
    from deepscan.io.aoi import read_aoi
    from deepscan.system.cluster import render_sbatch_script, submit_sbatch_script
    from deepscan.system.files import check_output_path, write_atomically

    values = _validate_settings(args.settings)
    resources = SlurmSettings.parse(args.settings["slurm"] or {})
    _resolve_paths(args)
    if values["aoi"]:
        read_aoi(values["aoi"])
    # Options take precedence over overrides and over the --config file.
    if (model := _pin_model(values["model"])) != values["model"]:
        args.model = model
    crop_models = list_crop_models(values["crop_model"])
    pinned_models = [_pin_model(model) for model in crop_models]
    if pinned_models != crop_models and all(isinstance(model, str) for model in crop_models):
        args.crop_model = pinned_models

    content = render_sbatch_script(_build_predict_command(args), resources, Path.cwd()).encode()
    script = Path(args.script or f"{args.output}.sbatch").expanduser()
    if not (script.is_file() and script.read_bytes() == content):
        check_output_path(script, args.overwrite)
        with write_atomically(script) as temporary_path:
            temporary_path.touch(0o700)  # An input may be a signed URL.
            temporary_path.write_bytes(content)
    if args.submit:
        print(submit_sbatch_script(script))
    else:
        logger.info("Wrote %s. Submit it with sbatch, or add --submit.", script)


def _pin_model(model: object) -> object:
    """Load a named model, and return a hub id with the commit that it resolves to now.

    A requeued job then runs the same weights, and finds them cached on a node with no network.
    """
    if not isinstance(model, str):
        return model
    spec = deepscan.load_model(model).spec
    is_hub_model = spec.revision and not Path(model).expanduser().exists() and "/" in model
    return f"{spec.name}@{spec.revision}" if is_hub_model else model


def _build_predict_command(args: argparse.Namespace) -> list[str]:
    """Build the `deepscan predict` command line that the arguments of `deepscan slurm` describe."""
    command = [sys.executable, "-m", "deepscan", "predict"]
    for argument in args.positionals:
        if not argument.lstrip("+~").startswith(("slurm.", "slurm=")):
            command.append(argument)
    for name in ("output", "model", "weights", "aoi", "config"):
        if value := getattr(args, name):
            command.append(f"--{name}={value}")
    command += [f"--crop-model={model}" for model in args.crop_model or ()]
    for flag in ("plot", "overwrite", "quiet", "verbose"):
        if getattr(args, flag):
            command.append(f"--{flag}")
    return command


PREDICT = Command(
    name="predict",
    summary="run a model over rasters and write a map-ready file",
    examples=[
        "deepscan predict forest.tif -o crowns.gpkg --plot",
        "deepscan predict flights/ -o trees.csv score_thresh=0.3",
    ],
    run=_run_predict,
    add_arguments=_add_predict_arguments,
    schema=PredictCommandSettings,
    paths=_INPUT_PATHS,
    setting_options=_SETTING_OPTIONS,
    common_settings=["score_thresh", "image_gsd", "bands", "output_crs", "precision", "devices"],
)
INSPECT = Command(
    name="inspect",
    summary="show how each raster will be read, without predicting",
    examples=["deepscan inspect flights/ --plot windows.png"],
    run=_run_inspect,
    add_arguments=_add_inspect_arguments,
    schema=PredictCommandSettings,
    config_name="predict",
    paths=_INPUT_PATHS,
    setting_options=_SETTING_OPTIONS,
    common_settings=["bands", "value_offset", "value_scale", "fill", "image_gsd", "image_crs"],
)
SLURM = Command(
    name="slurm",
    summary="write, and on request submit, an sbatch script for a prediction",
    examples=["deepscan slurm flights/ -o survey.gpkg slurm.partition=gpu slurm.gpus=4"],
    run=_run_slurm,
    add_arguments=_add_slurm_arguments,
    schema=SlurmCommandSettings,
    config_name="sbatch",
    paths=_INPUT_PATHS,
    setting_options=_SETTING_OPTIONS,
    common_settings=[f"slurm.{name}" for name in ("partition", "account", "nodes", "gpus", "time")],
)
