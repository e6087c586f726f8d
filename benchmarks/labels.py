"""Time `evaluate`, `summarize` and `plot` on generated data.

python benchmarks/labels.py [--count 200000] [--side 20000] [--keep DIRECTORY]
"""

import argparse
import os
import platform
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import geopandas as gpd
import numpy as np
import pandas as pd
import rasterio
import shapely
from affine import Affine
from common import BOX_COLUMNS, print_row
from rasterio.windows import Window

from deepscan import evaluate, plot, summarize

CRS = "EPSG:32617"
ORIGIN = (400_000, 3_280_000)
GSD = 0.1
BLOCK_SIZE = 512


@contextmanager
def report_duration(task):
    """Print a table row with the wall-clock and CPU seconds of the `with` block."""
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    yield
    wall_seconds, cpu_seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
    print_row(task, f"{wall_seconds:.2f}", f"{cpu_seconds:.2f}")


def write_raster(path, size):
    """Write a square of green noise in compressed tiles, with a nodata corner and no overviews."""
    noise = np.random.default_rng(0).integers(0, 60, (1, BLOCK_SIZE // 8, BLOCK_SIZE // 8))
    block = (noise.repeat(8, 1).repeat(8, 2) + np.reshape([40, 80, 30], (3, 1, 1))).astype("uint8")
    profile = {
        "crs": CRS,
        "transform": Affine(GSD, 0, ORIGIN[0], 0, -GSD, ORIGIN[1]),
        "dtype": "uint8",
        "nodata": 0,
        "tiled": True,
        "blockxsize": BLOCK_SIZE,
        "blockysize": BLOCK_SIZE,
        "compress": "deflate",
        "zlevel": 1,
    }
    with rasterio.open(path, "w", "GTiff", size, size, 3, **profile) as raster:
        for y in range(0, size, BLOCK_SIZE):
            for x in range(0, size, BLOCK_SIZE):
                bottom, right = min(y + BLOCK_SIZE, size), min(x + BLOCK_SIZE, size)
                rows, columns = np.ogrid[y:bottom, x:right]
                is_valid = rows + columns > size / 4
                pixels = block[:, : rows.size, : columns.size] * is_valid
                raster.write(pixels, window=Window(x, y, columns.size, rows.size))


def build_result(pixel_bounds, raster_path, rng):
    """Return a result frame for K x 4 `pixel_bounds`, with random labels and scores."""
    frame = pd.DataFrame(pixel_bounds, columns=BOX_COLUMNS).assign(
        label=rng.choice(["Alive", "Dead"], len(pixel_bounds), p=[0.9, 0.1]),
        score=rng.random(len(pixel_bounds)),
        image_path=str(raster_path),
    )
    map_bounds = pixel_bounds * (GSD, -GSD, GSD, -GSD) + np.tile(ORIGIN, 2)
    return gpd.GeoDataFrame(frame, geometry=shapely.box(*map_bounds.T), crs=CRS)


def run_benchmark(directory, object_count, raster_size):
    rng, raster_path = np.random.default_rng(0), directory / "survey.tif"
    write_raster(raster_path, raster_size)
    centers = rng.uniform(40, raster_size - 40, (2 * object_count, 2))
    centers = centers[centers.sum(axis=1) > raster_size / 4][:object_count]  # Outside the nodata.
    half_sizes = rng.uniform(10, 30, (object_count, 2))
    bounds = np.hstack([centers - half_sizes, centers + half_sizes])
    labels = build_result(bounds, raster_path, rng)
    detections = build_result(bounds + rng.uniform(-9.9, 9.9, bounds.shape), raster_path, rng)
    pixel_labels = pd.DataFrame(labels).drop(columns="geometry")
    pixel_labels.to_csv(directory / "labels.csv", index=False)
    detections.to_file(directory / "detections.gpkg")
    map_labels = labels[["label", "geometry"]]
    octagon_frames = [
        gpd.GeoDataFrame(geometry=frame.centroid.buffer(2, quad_segs=2))
        for frame in (detections, labels)
    ]
    plot_centers = labels.geometry[:20].centroid

    print(f"{platform.processor() or platform.machine()}, {os.cpu_count()} cores; ", end="")
    print(f"{object_count:,} objects on each side; a raster of {raster_size:,} px square\n")
    print("| Task | Seconds | CPU seconds |\n|---|---|---|")
    with report_duration("evaluate boxes, frames"):
        scores = evaluate(detections, pixel_labels)
    with report_duration("evaluate boxes, labels in map coordinates"):
        evaluate(detections, map_labels)
    with report_duration("evaluate boxes, GeoPackage and CSV"):
        evaluate(directory / "detections.gpkg", directory / "labels.csv")
    with report_duration("evaluate points"):
        evaluate(detections, pixel_labels, compare="points", distance=2)
    with report_duration("evaluate polygons"):
        evaluate(*octagon_frames, image=raster_path)
    with report_duration("summarize, 50 m grid"):
        summarize(detections, image=raster_path, cell_size=50)
    with report_duration("summarize, 20 plots"):
        summarize(detections, plot_centers, image=raster_path, plot_radius=20)
    with report_duration("plot, no overviews"):
        plot(detections, output=directory / "plain.png", overwrite=True)
    with rasterio.open(raster_path, "r+") as raster:
        raster.build_overviews([4, 8, 16])
    with report_duration("plot, with overviews"):
        plot(scores, output=directory / "scored.png", overwrite=True)
    print(f"\n{scores}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200_000, help="the number of objects")
    parser.add_argument("--side", type=int, default=20_000, help="the raster's side, in pixels")
    parser.add_argument("--keep", type=Path, help="a directory in which to keep the data and plots")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(args.keep or Path(temporary_directory), args.count, args.side)


if __name__ == "__main__":
    main()
