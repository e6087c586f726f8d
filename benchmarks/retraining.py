"""Measure how fine-tuning on a few checked plots changes F1 on the rest of a labelled scene.

    python benchmarks/retraining.py SCENE.png [--model NAME] [--seeds 0 1 2] [key=value ...]

The scene's Pascal VOC labels simulate a user's corrections of the plots.
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import geopandas as gpd
import rasterio
import shapely
import yaml
from affine import Affine
from common import read_scene

import deepscan

CRS = "EPSG:32612"
TRANSFORM = Affine(0.1, 0, 500_000, 0, -0.1, 4_000_000)


def write_georeferenced_scene(scene_path, raster_path):
    """Write the scene as a 10 cm GeoTIFF. Return its labels and footprint, in map coordinates."""
    pixels = read_scene(scene_path)
    _, height, width = pixels.shape
    profile = {"crs": CRS, "transform": TRANSFORM, "dtype": "uint8"}
    with rasterio.open(raster_path, "w", "GTiff", width, height, 3, **profile) as raster:
        raster.write(pixels)
    pixel_labels = deepscan.read_annotations(scene_path.with_suffix(".xml"), scene_path)
    geometries = pixel_labels.geometry.affine_transform(TRANSFORM.to_shapely())
    labels = gpd.GeoDataFrame({"label": "Tree"}, pixel_labels.index, geometry=geometries, crs=CRS)
    footprint = shapely.box(*rasterio.transform.array_bounds(height, width, TRANSFORM))
    return labels, footprint


def run_benchmark(args, directory):
    model_settings = {"model": args.model} if args.model else {}
    training_settings = {}
    for override in args.settings:
        key, value = override.split("=", 1)
        training_settings[key] = yaml.safe_load(value)
    raster_path = directory / "scene.tif"
    labels, footprint = write_georeferenced_scene(args.scene, raster_path)
    initial_detections = deepscan.predict_tile(raster_path, progress=False, **model_settings)

    for seed in args.seeds:
        check_path = directory / f"check-{seed}.gpkg"
        deepscan.sample(initial_detections, check_path, plots=8, plot_size=20, seed=seed)
        plots = gpd.read_file(check_path, layer="plots").union_all()
        labels[labels.intersects(plots)].to_file(check_path, layer="objects")

        wall_start, cpu_start = time.perf_counter(), time.process_time()
        model = deepscan.train(
            check_path, directory / str(seed), seed=seed, **model_settings, **training_settings
        )
        seconds, cpu_seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start

        detections = deepscan.predict_tile(raster_path, model=model, progress=False)
        held_out_area = footprint - plots
        before = deepscan.evaluate(initial_detections, labels, aoi=held_out_area)
        after = deepscan.evaluate(detections, labels, aoi=held_out_area)
        print(
            f"seed {seed}: F1 {before.f1:.3f} to {after.f1:.3f} ({after.f1 - before.f1:+.3f}), "
            f"count {before.count_bias:+.0%} to {after.count_bias:+.0%}, "
            f"{labels.centroid.within(plots).sum()} labels, "
            f"{seconds:.0f} s ({cpu_seconds:.0f} s CPU), "
            f"threshold {deepscan.load_model(model).spec.score_thresh}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scene", type=Path)
    parser.add_argument("settings", nargs="*", help="key=value settings for deepscan.train")
    parser.add_argument("--model")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_intermixed_args()
    warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(args, Path(temporary_directory))


if __name__ == "__main__":
    main()
