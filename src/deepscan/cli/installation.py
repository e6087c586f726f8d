"""The commands that try an installation: `demo` and `doctor`."""

import argparse
import logging
from pathlib import Path

import deepscan
from deepscan.cli.command import Command, add_overwrite_argument
from deepscan.system.process import disable_garbage_collection

logger = logging.getLogger(__name__)


def _add_demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", default="deepscan-demo", help="The directory. Default: %(default)s."
    )
    add_overwrite_argument(parser)


def _run_demo(args: argparse.Namespace) -> None:
    """Draw a synthetic scene, and predict and plot it with the default model."""
    from deepscan.demo import draw_forest
    from deepscan.io.sidecar import get_sidecar_path, read_sidecar
    from deepscan.system.files import check_file_unlocked, check_output_path

    directory = Path(args.output).expanduser()
    raster_path = directory / "synthetic-forest.tif"
    result_path = directory / "crowns.gpkg"
    plot_path = directory / "crowns.png"
    recorded_images = read_sidecar(get_sidecar_path(result_path)).get("images", [])
    is_demo_output = [Path(name).name for name in recorded_images] == [raster_path.name]
    for path in (result_path, plot_path):
        check_output_path(path, args.overwrite or is_demo_output)
    check_file_unlocked(raster_path)

    crowns = draw_forest(raster_path)
    logger.info(
        "Drew %s: a synthetic scene of %d trees, not real imagery.", raster_path, len(crowns)
    )
    deepscan.predict_to_file(raster_path, result_path, overwrite=True, progress=not args.quiet)
    deepscan.plot(result_path, output=plot_path, overwrite=True)
    logger.info("Wrote %s.\nNext: deepscan predict YOUR_IMAGE.tif -o crowns.gpkg --plot", plot_path)


def _run_doctor(args: argparse.Namespace) -> None:
    with disable_garbage_collection():
        from deepscan.diagnostics import iter_report_lines

    for line in iter_report_lines():
        print(line, flush=True)


DEMO = Command(
    name="demo",
    summary="draw a synthetic forest, find its crowns, and save a map and a picture",
    examples=["deepscan demo"],
    run=_run_demo,
    add_arguments=_add_demo_arguments,
)
DOCTOR = Command(
    name="doctor",
    summary="check and time this machine's processor and GPUs",
    examples=["deepscan doctor"],
    run=_run_doctor,
)
