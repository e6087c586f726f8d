"""Shared benchmark utilities: argument parsing, timing, generated rasters and table output."""

import argparse
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio
from affine import Affine
from rasterio.windows import Window

BENCHMARK_DIRECTORY = Path(__file__).parent
BOX_COLUMNS = ["xmin", "ymin", "xmax", "ymax"]

#: A child process inherits its parent's peak memory, so this small process launches the command,
#: and prints the command's peak in MB.
_MEMORY_WRAPPER = """
import resource, subprocess, sys
exit_code = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
sys.exit(exit_code)
"""


class ProcessMeasurement(NamedTuple):
    seconds: float
    peak_mb: float
    stderr: str


def run_cases(description, cases):
    """Parse the command line, and run the cases that it names, or all of them.

    Args:
        description: The text of `--help`.
        cases: Maps each name on the command line to a function that takes the parsed arguments.
            The function's docstring is printed above its results.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", default=list(cases), help=", ".join(cases))
    parser.add_argument("--scene", required=True, help="a real 10 cm image, with its VOC labels")
    parser.add_argument("--model", help="a DeepForest checkpoint directory, or a YOLO .pt file")
    parser.add_argument(
        "--peer-python",
        default=sys.executable,
        help="an interpreter that has deepforest==2.1.0 and sahi",
    )
    parser.add_argument("--scratch", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    args.scratch.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
    for name in args.cases:
        print(f"\n{name}: {cases[name].__doc__}", flush=True)
        cases[name](args)


def measure_call(function, *args, **kwargs):
    """Return the wall-clock seconds of one call, and its result."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def measure_fastest_call(repeat_count, function, *args, **kwargs):
    """Return the wall-clock seconds of the fastest of `repeat_count` calls, and its result."""
    measurements = (measure_call(function, *args, **kwargs) for _ in range(repeat_count))
    return min(measurements, key=lambda measurement: measurement[0])


def measure_python(*arguments, **environment_overrides):
    """Run a new Python process with `arguments`, and return its `ProcessMeasurement`.

    Raises:
        RuntimeError: The process failed. The message is its stderr.
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), **environment_overrides}
    command = [sys.executable, "-Sc", _MEMORY_WRAPPER, sys.executable, *map(str, arguments)]
    seconds, process = measure_call(
        subprocess.run, command, env=environment, capture_output=True, text=True
    )
    if process.returncode:
        raise RuntimeError(process.stderr)
    return ProcessMeasurement(seconds, float(process.stdout.split()[-1]), process.stderr.strip())


def measure_command(*arguments, **environment_overrides):
    """Run `deepscan` with `arguments` in a new process, and return its `ProcessMeasurement`."""
    return measure_python("-m", "deepscan", *arguments, **environment_overrides)


def measure_predict_command(source, output, *arguments, **environment_overrides):
    """Delete `output`, and then measure `deepscan predict` from `source` to `output`."""
    output.unlink(missing_ok=True)
    return measure_command("predict", source, "-o", output, *arguments, **environment_overrides)


def print_row(*cells):
    """Print one row of a Markdown table, with three significant digits for floats."""
    texts = [f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells]
    print(f"| {' | '.join(texts)} |", flush=True)


def decode_rasters(paths, **open_options):
    """Read every pixel of each raster once, which is a lower bound on the time to predict."""
    for path in paths:
        with rasterio.open(path, **open_options) as raster:
            raster.read()


def read_scene(path):
    """Return the first three bands as a 3 x H x W array."""
    with rasterio.open(path) as raster:
        return raster.read([1, 2, 3])


def write_repeated_scene(path, scene, size, x_offset=0, gsd=0.1, convert=None, **creation_options):
    """Write a square GeoTIFF that repeats `scene`, unless `path` exists. Return `path`.

    Args:
        path: The output file.
        scene: A C x H x W array.
        size: The side of the square, in pixels.
        x_offset: How far east the raster is shifted, in meters.
        gsd: The pixel size, in meters.
        convert: Maps each C x rows x `size` strip to the array to write, which may have another
            dtype or band count.
        **creation_options: Overrides of the GeoTIFF creation options.
    """
    if path.exists():
        return path
    path.parent.mkdir(exist_ok=True)
    convert = convert or np.asarray
    sample = convert(scene[:, :1, :1])
    profile = {
        "dtype": sample.dtype,
        "crs": "EPSG:32612",
        "transform": Affine(gsd, 0, 5e5 + x_offset, 0, -gsd, 5e6),
        "tiled": True,
        "compress": "deflate",
        "zlevel": 1,
        "bigtiff": "if_safer",
        **creation_options,
    }
    temporary_path = path.with_suffix(".tmp")
    columns = np.arange(size) % scene.shape[2]
    with rasterio.open(temporary_path, "w", "GTiff", size, size, len(sample), **profile) as raster:
        for top in range(0, size, 512):
            rows = np.arange(top, min(top + 512, size)) % scene.shape[1]
            strip = convert(scene[:, rows].take(columns, axis=2))
            raster.write(strip, window=Window(0, top, size, len(rows)))
    return temporary_path.rename(path)


def write_square(args, size):
    """Return a compressed raster of `size` x `size` pixels that repeats `--scene`."""
    return write_repeated_scene(args.scratch / f"{size}.tif", read_scene(args.scene), size)


def write_small_tiles(args):
    """Return a directory of 2,000 uncompressed tiles of 400 px that are not adjacent."""
    scene = read_scene(args.scene)[:, :400, :400]
    directory = args.scratch / "small"
    for index in range(2000):
        path = directory / f"{index:04}.tif"
        write_repeated_scene(path, scene, 400, x_offset=index * 100, tiled=False, compress="none")
    return directory
