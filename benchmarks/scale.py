"""Measure memory, multi-rank speedup, recovery from SIGKILL and window merging on large inputs."""

import os
import shutil
import signal
import time
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
import torch
from common import (
    BOX_COLUMNS,
    measure_call,
    measure_fastest_call,
    measure_predict_command,
    measure_python,
    print_row,
    read_scene,
    run_cases,
    write_repeated_scene,
    write_small_tiles,
)
from stub_models import DenseDetector

import deepscan
from deepscan.prediction import ranks

#: With an empty argument it only imports, which gives the baseline for peak memory.
PLANNING_SCRIPT = """
import sys, time
from stub_models import SingleBoxDetector
from deepscan.datasets import TiledRaster
if sys.argv[1]:
    start = time.perf_counter()
    plan = TiledRaster(sys.argv[1], model=SingleBoxDetector()).plan
    print((len(plan.rasters[0]), time.perf_counter() - start), file=sys.stderr)
"""


def write_uncompressed_square(args, size):
    path = args.scratch / f"plain-{size}.tif"
    return write_repeated_scene(path, read_scene(args.scene), size, compress="none")


def get_summary_line(process):
    """Return the line of `deepscan predict`'s stderr that summarizes the run."""
    return process.stderr.splitlines()[-2]


def measure_memory(args):
    """Measure the peak memory of `deepscan predict`, with a stub model and with the bundled one."""
    imports = measure_python("-c", "import deepscan.prediction.pipeline, hydra")
    print_row("imports", f"{imports.peak_mb:.0f} MB", imports.seconds)
    squares = [write_uncompressed_square(args, size) for size in (10_000, 31_623)]
    for source in (*squares, write_small_tiles(args)):
        for model in ("model._target_=stub_models.SingleBoxDetector", "model=crowns-v2"):
            process = measure_predict_command(source, args.scratch / "memory.gpkg", model)
            print_row(source.name, model, f"{process.peak_mb:.0f} MB", get_summary_line(process))


def measure_segmentation(args):
    """Write the class maps of large squares, with a model that returns each band as a class."""
    model, output = "model._target_=torch.nn.Identity", args.scratch / "classes.tif"
    for size in (10_000, 31_623):
        process = measure_predict_command(write_uncompressed_square(args, size), output, model)
        print_row(size, f"{process.peak_mb:.0f} MB", get_summary_line(process))


def measure_ranks(args):
    """Run `deepscan predict` with one and with two ranks, of one thread each."""
    source, output = write_uncompressed_square(args, 5000), args.scratch / "ranks.csv"
    seconds = {}
    for rank_count in (1, 2):
        arguments = "--model", args.model, "accelerator=cpu", f"devices={rank_count}"
        process = measure_predict_command(source, output, *arguments, OMP_NUM_THREADS="1")
        seconds[rank_count] = process.seconds
        speedup = seconds[1] / process.seconds
        print_row(rank_count, process.seconds, speedup, hash(output.read_text()))


def measure_planning(args):
    """Plan the windows of a raster of 1,000,000 x 1,000,000 pixels."""
    path, bands = args.scratch / "huge.vrt", '<VRTRasterBand dataType="Byte"/>' * 3
    path.write_text(f'<VRTDataset rasterXSize="1000000" rasterYSize="1000000">{bands}</VRTDataset>')
    imports = measure_python("-c", PLANNING_SCRIPT, "")
    planning = measure_python("-c", PLANNING_SCRIPT, path)
    extra_mb = planning.peak_mb - imports.peak_mb
    print_row(f"windows, seconds: {planning.stderr}", f"{extra_mb:.0f} MB above the imports")


def check_recovery_from_kills(args):
    """Send SIGKILL at 20 random times spread over a run, resume each time, and compare the rows."""
    source, output = write_uncompressed_square(args, 10_000), args.scratch / "kills.gpkg"
    run_directory = Path(f"{output}.deepscan-run")
    ranks.CHECKPOINT_INTERVAL_SECONDS = 0.1
    predict_to_file = deepscan.predict_to_file  # Triggers the lazy import before the forks.

    def run_in_child(kill_after_seconds=None):
        """Predict in a forked process, and return its wait status."""
        pid = os.fork()
        if pid == 0:
            torch.set_num_threads(1)
            predict_to_file(source, output, model=DenseDetector())
            os._exit(0)
        if kill_after_seconds is not None:
            time.sleep(kill_after_seconds)
            os.kill(pid, signal.SIGKILL)
        return os.waitpid(pid, 0)[1]

    def read_and_delete_output():
        rows = gpd.read_file(output, use_arrow=True).to_wkb()
        output.unlink()
        return rows

    output.unlink(missing_ok=True)
    shutil.rmtree(run_directory, ignore_errors=True)
    run_in_child()  # Warm-up: the first run is slower than the rest.
    read_and_delete_output()
    duration, _ = measure_call(run_in_child)
    expected = read_and_delete_output()
    outcomes = []
    for fraction in (np.arange(20) + np.random.default_rng(0).random(20)) / 20:
        run_in_child(kill_after_seconds=fraction * duration)
        if output.exists():
            stage = "published"
        elif (run_directory / "drafts").exists():
            stage = "merging or writing"
        else:
            stage = "predicting"
        has_recovered = (
            run_in_child() == 0
            and read_and_delete_output().equals(expected)
            and not run_directory.exists()
        )
        outcomes.append((stage, has_recovered))
    print(pd.DataFrame(outcomes, columns=["killed while", "equal"]).value_counts().to_string())


def generate_window_detections(object_count, kind):
    """Clip random crowns to 400 px windows with 5% overlap, at about 50 crowns per window.

    Args:
        object_count: The number of crowns.
        kind: "boxes" or "polygons".

    Returns:
        The table of detections and the N x 4 window bounds, as `merge_windows` takes them.
    """
    rng = np.random.default_rng(0)
    windows_per_side = round((object_count / 50) ** 0.5)
    raster_size = windows_per_side * 380 + 20
    top_left = rng.uniform(0, raster_size - 50, (object_count, 2))
    bottom_right = top_left + rng.uniform(15, 50, (object_count, 2))
    crowns = shapely.box(*top_left.T, *bottom_right.T)
    if kind == "polygons":
        crowns = shapely.buffer(shapely.centroid(crowns), rng.uniform(8, 25, object_count))
    origins = np.mgrid[:windows_per_side, :windows_per_side].reshape(2, -1)[::-1].T * 380
    windows = np.hstack([origins, origins + 400])
    window_polygons = shapely.box(*windows.T)
    window_indices, crown_indices = shapely.STRtree(crowns).query(window_polygons, "intersects")
    table = pd.DataFrame({"window": window_indices, "score": rng.random(len(window_indices))})
    if kind == "polygons":
        clipped = shapely.intersection(crowns[crown_indices], window_polygons[window_indices])
        return table.assign(geometry=clipped), windows
    bounds = windows[window_indices]
    minimum, maximum = bounds[:, [0, 1, 0, 1]], bounds[:, [2, 3, 2, 3]]
    table[BOX_COLUMNS] = shapely.bounds(crowns[crown_indices]).clip(minimum, maximum)
    return table, windows


def measure_merging(args):
    """Run `merge_windows` on error-free detections of random crowns."""
    print_row("kind", "objects", "detections", "seconds", "objects out")
    for object_count, kind in ((100_000, "boxes"), (1_000_000, "boxes"), (100_000, "polygons")):
        table, windows = generate_window_detections(object_count, kind)
        seconds, merged = measure_fastest_call(args.repeats, deepscan.merge_windows, table, windows)
        print_row(kind, object_count, len(table), seconds, len(merged))


CASES = {
    "kills": check_recovery_from_kills,
    "memory": measure_memory,
    "segmentation": measure_segmentation,
    "ranks": measure_ranks,
    "planning": measure_planning,
    "mosaic": measure_merging,
}

if __name__ == "__main__":
    run_cases(__doc__, CASES)
