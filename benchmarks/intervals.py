"""Measure the coverage of the 95% confidence intervals of `summarize` and `evaluate`.

python benchmarks/intervals.py --scene IMAGE [--tiles DIRECTORY] [--draws 1000] [--plots 20]

IMAGE is a 10 cm image with a VOC file of the same stem. DIRECTORY has 400 px tiles, their labels in
annotations.csv and a model's boxes in deepforest.csv; they are arranged in a grid as one survey.
Each draw calls the functions behind `sample` and `summarize`. The first two draws are repeated
through a check file, corrected as a user would, and must give the same estimates.
"""

import argparse
import logging
import tempfile
from pathlib import Path
from typing import NamedTuple

import geopandas as gpd
import numpy as np
import pandas as pd
import rasterio
import shapely
from affine import Affine
from common import BOX_COLUMNS, print_row
from scipy.ndimage import gaussian_filter
from scipy.special import expit
from scipy.stats import t as student_t

import deepscan
from deepscan.io.image_resolver import ImageResolver
from deepscan.results.projection import compute_count_points, query_points_in_polygons
from deepscan.results.reader import load_predictions
from deepscan.sampling.draw import SamplingFrame
from deepscan.sampling.estimator import PlotCounts, estimate_total
from deepscan.settings.summary import SampleSettings

CRS, WEST, NORTH = "EPSG:32617", 400_000, 3_280_000
#: The side of a simulated scene, in meters.
SCENE_SIZE = 600


class Scene(NamedTuple):
    """A survey with complete labels. Coordinates are in meters from its top-left corner."""

    #: The width and the height.
    size: np.ndarray
    #: K x 4 xyxy boxes.
    detection_bounds: np.ndarray
    label_bounds: np.ndarray
    #: The number of plots of 20 m, in a scene that is defined by it.
    plot_count: int | None = None


def load_real_scene(path):
    """Predict the 10 cm image at `path` with the bundled model, and read its labels."""
    detections = deepscan.predict_tile(path, image_gsd=0.1, progress=False)
    labels = deepscan.read_annotations(path.with_suffix(".xml"), path)
    with rasterio.open(path) as raster:
        size = np.array([raster.width, raster.height]) / 10
    return Scene(
        size, detections[BOX_COLUMNS].to_numpy(float) / 10, labels[BOX_COLUMNS].to_numpy(float) / 10
    )


def load_real_tiles(directory):
    """Arrange the 40 m tiles of `directory` in four rows. Drop those of an incomplete column."""
    labels = pd.read_csv(directory / "annotations.csv")
    detections = pd.read_csv(directory / "deepforest.csv").query("score >= 0.3")
    names = pd.Index(labels["image_path"].unique())
    column_count = len(names) // 4
    names = names[: column_count * 4]

    def to_scene_bounds(table):
        tile_indices = names.get_indexer(table["image_path"])
        origins = np.c_[tile_indices // 4, tile_indices % 4] * 40
        bounds = table[BOX_COLUMNS].to_numpy() / 10 + np.tile(origins, 2)
        return bounds[tile_indices >= 0]

    size = np.array([column_count, 4]) * 40
    return Scene(size, to_scene_bounds(detections), to_scene_bounds(labels))


def simulate_scene(
    rng, centers, recall, false_positive_count, half_size=1.0, size=(SCENE_SIZE,) * 2
):
    """Simulate square objects and a detector's output for them.

    Args:
        rng: The random generator.
        centers: K x 2 centers in meters. Objects that are not wholly in the scene are dropped.
        recall: The probability of detection, as one value or as one for each object.
        false_positive_count: The number of false positives, which are uniformly distributed.
        half_size: Half the side of an object, in meters.
        size: The width and the height of the scene, in meters.
    """
    size = np.array(size)
    is_inside = ((centers > half_size) & (centers < size - half_size)).all(axis=1)
    true_positives = centers[is_inside & (rng.random(len(centers)) < recall)]
    true_positives = true_positives + rng.normal(0, half_size / 10, true_positives.shape)
    false_positives = rng.uniform(1, size - 1, (false_positive_count, 2))

    def to_bounds(points):
        return np.c_[points - half_size, points + half_size]

    detection_bounds = to_bounds(np.r_[true_positives, false_positives])
    return Scene(size, detection_bounds, to_bounds(centers[is_inside]))


def simulate_clustered_scene(rng):
    """Simulate 25 clusters of 80 objects. Recall varies by cluster, with a mean of 2/3."""
    cluster_centers = rng.uniform(30, SCENE_SIZE - 30, (25, 2))
    centers = cluster_centers.repeat(80, 0) + rng.normal(0, 10, (2000, 2))
    return simulate_scene(rng, centers, rng.beta(3, 1.5, 25).repeat(80), 150)


def simulate_closed_canopy(rng):
    """Simulate 45 plots of canopy. Recall falls where crowns are small, and has a mean of 1/2."""
    size = np.array([180, 100])
    candidates = rng.uniform(1, size - 1, (12_000, 2))
    field = gaussian_filter(rng.normal(size=size), 8)
    field = ((field - field.mean()) / field.std())[tuple(candidates.astype(int).T)]
    is_kept = rng.random(len(candidates)) < 0.14 * np.exp(0.5 * field)
    return simulate_scene(rng, candidates[is_kept], expit(0.4 - field[is_kept]), 20, size=size)


def simulate_town(rng):
    """Simulate 17 trees per hectare, in gardens, streets and parks that differ in recall."""
    group_sizes = np.r_[np.ones(250, int), np.full(40, 5), np.full(6, 27)]
    centers = rng.uniform(20, SCENE_SIZE - 20, (len(group_sizes), 2)).repeat(group_sizes, 0)
    centers += rng.normal(0, 10, centers.shape)
    return simulate_scene(rng, centers, rng.beta(3, 2, len(group_sizes)).repeat(group_sizes), 50)


def simulate_certain_plots(rng):
    """Simulate four colonies so dense that their plots are certain to be among 8 plots."""
    colonies = np.array([[30, 30], [90, 50], [50, 90], [110, 110]]).repeat(600, 0)
    strays = rng.uniform(0, 120, (40, 2)).repeat(rng.geometric(0.3, 40), 0)
    centers = np.r_[colonies, strays] + rng.normal(0, 2.5, (len(colonies) + len(strays), 2))
    return simulate_scene(rng, centers, 0.7, 5, 0.1, size=np.full(2, 120))


def simulate_undetected_stand(rng):
    """Simulate a canopy in which an eighth of the area holds half of the missed crowns."""
    size = np.array([180, 100])
    centers = np.r_[rng.uniform(0, size, (900, 2)), rng.uniform((0, 0), (60, 40), (330, 2))]
    recall = np.r_[np.full(900, 0.65), np.zeros(330)]
    return simulate_scene(rng, centers, recall, 20, size=size)


def simulate_scenes():
    """Return the simulated scenes by name."""
    rng = np.random.default_rng(0)
    colony = rng.normal(300, 15, (1500, 2))
    outliers = rng.uniform(0, SCENE_SIZE, (60, 2))
    forest = rng.uniform(0, SCENE_SIZE, (9000, 2))
    two_colonies = np.r_[colony, rng.normal(110, 6, (300, 2))]
    two_colony_recall = np.r_[np.full(1500, 0.7), np.zeros(300)]
    return {
        "Clumps": simulate_clustered_scene(rng),
        "Sparse": simulate_scene(rng, rng.uniform(0, SCENE_SIZE, (90, 2)), 0.8, 15),
        "Colony on an empty shore": simulate_scene(rng, colony, 0.7, 40, 0.3),
        "Colony and strays": simulate_scene(rng, np.r_[colony, outliers], 0.7, 40, 0.3),
        "Forest, a model that is 99% right": simulate_scene(rng, forest, 0.99, 30),
        "Two colonies, one never detected": simulate_scene(
            rng, two_colonies, two_colony_recall, 40, 0.3
        ),
        "Closed canopy, half found": simulate_closed_canopy(rng)._replace(plot_count=12),
        "Town": simulate_town(rng),
        "Four certain plots": simulate_certain_plots(rng)._replace(plot_count=8),
        "Canopy with an undetected stand": simulate_undetected_stand(rng)._replace(plot_count=12),
    }


def to_map_frame(bounds, **columns):
    """Convert the bounds of a `Scene` to a GeoDataFrame in `CRS`, with constant `columns`."""
    map_bounds = bounds * (1, -1, 1, -1) + (WEST, NORTH, WEST, NORTH)
    frame = gpd.GeoDataFrame(geometry=shapely.box(*map_bounds.T), crs=CRS)
    return frame.assign(label="Tree", **columns)


def write_placeholder_raster(path, size):
    """Write a nearly constant 10 cm raster whose width and height in meters are `size`."""
    width, height = np.round(size * 10).astype(int)
    profile = {
        "crs": CRS,
        "transform": Affine(0.1, 0, WEST, 0, -0.1, NORTH),
        "dtype": "uint8",
        "tiled": True,
        "compress": "deflate",
    }
    row = np.random.default_rng(0).integers(90, 92, (1, 1, width), "uint8")
    with rasterio.open(path, "w", "GTiff", width, height, 1, **profile) as raster:
        raster.write(row.repeat(height, 1))


def build_sampling_frame(detections, settings):
    return SamplingFrame.from_predictions(load_predictions(detections), ImageResolver(), settings)


def count_objects_per_cell(sampling_frame, objects):
    points = compute_count_points(objects.geometry.to_numpy())
    cell_indices, _ = query_points_in_polygons(sampling_frame.cells, points)
    return np.bincount(cell_indices, minlength=len(sampling_frame.cells))


def estimate_with_check_file(detections, labels, check_path, settings, seed):
    """Return the estimate and its lower and upper limits, through the public functions."""
    deepscan.sample(
        detections, check_path, settings.plots, settings.plot_size, seed, overwrite=True
    )
    plots = gpd.read_file(check_path, layer="plots")
    plots.assign(status="reviewed").to_file(check_path, layer="plots")
    labels.to_file(check_path, layer="objects")
    table = deepscan.summarize(detections, checked=check_path)
    return table[["estimate", "estimate_low", "estimate_high"]].to_numpy()[0]


def compute_baseline_half_width(true_counts, areas, draw_count, plot_count):
    """Return the mean half-width of an interval that does not use the detections.

    The plots are a simple random sample of the cells, and the total is a ratio estimate by area.
    """
    rng, cell_count = np.random.default_rng(0), len(true_counts)
    indices = np.array(
        [rng.choice(cell_count, plot_count, replace=False) for _ in range(draw_count)]
    )
    plot_counts, plot_areas = true_counts[indices], areas[indices]
    densities = plot_counts.sum(axis=1, keepdims=True) / plot_areas.sum(axis=1, keepdims=True)
    residual_std = (plot_counts - plot_areas * densities).std(axis=1, ddof=1)
    standard_errors = residual_std * cell_count * np.sqrt(1 / plot_count - 1 / cell_count)
    return student_t.ppf(0.975, plot_count - 1) * standard_errors.mean()


def print_count_coverage(name, detections, labels, check_path, draw_count, settings):
    """Print one scene's row of the table for `summarize`."""
    sampling_frame, plot_count = build_sampling_frame(detections, settings), settings.plots
    detected_counts = count_objects_per_cell(sampling_frame, detections)
    true_counts = count_objects_per_cell(sampling_frame, labels)
    true_total = true_counts.sum()

    def estimate_from_samples(*samples):
        """Return the total, its limits and `plots_to_halve`, from the pooled `samples`."""
        pooled_size = sum(len(sample.cell_indices) for sample in samples)
        columns = []
        for indices, probabilities, min_probability in samples:
            columns.append(
                [
                    detected_counts[indices],
                    true_counts[indices],
                    probabilities,
                    np.full(len(indices), len(indices) / pooled_size),
                    np.full(len(indices), min_probability),
                    probabilities < 1,
                ]
            )
        return estimate_total(len(detections), PlotCounts(*np.hstack(columns)))[:4]

    samples = [sampling_frame.draw_sample(plot_count, seed) for seed in range(draw_count)]
    estimates = np.array([estimate_from_samples(sample) for sample in samples])
    for seed in range(2):
        actual = estimate_with_check_file(detections, labels, check_path, settings, seed)
        np.testing.assert_allclose(actual, estimates[seed, :3])
    totals, lows, highs, plots_to_halve = estimates.T
    widths, has_interval = highs - lows, np.isfinite(lows)
    coverage = np.mean((lows <= true_total) & (true_total <= highs), where=has_interval)

    # Extend some samples by the number of plots that should halve their interval.
    extended_indices = np.flatnonzero(has_interval)[:200]
    extended_widths = []
    for index in extended_indices:
        extra_sample = sampling_frame.draw_sample(int(plots_to_halve[index]), draw_count + index)
        _, low, high, _ = estimate_from_samples(samples[index], extra_sample)
        extended_widths.append(high - low)

    baseline_half_width = compute_baseline_half_width(
        true_counts, sampling_frame.imaged_areas, draw_count, plot_count
    )
    bias = totals.mean() / true_total - 1
    bias_standard_error = totals.std() / true_total / draw_count**0.5
    print_row(
        name,
        f"{plot_count} of {sampling_frame.plot_size:g} m",
        f"{true_total:,}",
        f"{len(detections) / true_total - 1:+.0%}",
        f"{has_interval.mean():.1%}",
        f"{coverage:.1%}",
        f"{bias:+.1%} ± {bias_standard_error:.1%}",
        f"{np.nanmean(widths) / 2 / true_total:.0%}",
        f"{baseline_half_width / true_total:.0%}",
        f"{np.nanmean(extended_widths) / np.mean(widths[extended_indices]):.2f}",
    )


def print_metric_coverage(name, evaluations, true_f1, true_count_bias):
    """Print one row of the table for `evaluate`."""
    table = pd.DataFrame([evaluation.to_dict() for evaluation in evaluations])
    cells = [name]
    for metric, true_value in (("f1", true_f1), ("count_bias", true_count_bias)):
        is_covered = (table[f"{metric}_low"] <= true_value) & (
            true_value <= table[f"{metric}_high"]
        )
        cells += [f"{true_value:.3f}", f"{table[metric].mean():.3f}", f"{is_covered.mean():.1%}"]
    print_row(*cells)


def print_evaluation_coverage(detections, labels, draw_count, plot_count):
    """Compare plots of the real scene with all of it, and simulated scenes with their mean."""
    full_evaluation = deepscan.evaluate(detections, labels, aoi="all")
    sampling_frame = build_sampling_frame(detections, SampleSettings(plots=plot_count))
    label_points = compute_count_points(labels.geometry.to_numpy())
    evaluations = []
    for seed in range(draw_count):
        plots = sampling_frame.clip_cells(sampling_frame.draw_sample(plot_count, seed).cell_indices)
        _, label_indices = query_points_in_polygons(plots, label_points)
        aoi = gpd.GeoSeries(plots, crs=CRS)
        evaluations.append(deepscan.evaluate(detections, labels.iloc[label_indices], aoi=aoi))
    name = f"{plot_count} plots of the real scene"
    print_metric_coverage(name, evaluations, full_evaluation.f1, full_evaluation.count_bias)

    rng, evaluations = np.random.default_rng(0), []
    for _ in range(draw_count):
        scene = simulate_clustered_scene(rng)
        scene_detections = pd.DataFrame(scene.detection_bounds, columns=BOX_COLUMNS)
        scene_labels = pd.DataFrame(scene.label_bounds, columns=BOX_COLUMNS)
        evaluations.append(deepscan.evaluate(scene_detections, scene_labels))
    mean_f1 = np.mean([evaluation.f1 for evaluation in evaluations])
    mean_count_bias = np.mean([evaluation.count_bias for evaluation in evaluations])
    print_metric_coverage("Clumps", evaluations, mean_f1, mean_count_bias)


def run_benchmark(args, directory):
    scenes = {"Real scene": load_real_scene(args.scene)}
    if args.tiles:
        scenes["Real tiles"] = load_real_tiles(args.tiles)
    scenes |= simulate_scenes()

    print(f"{args.draws:,} draws\n")
    print(
        "| Scene | Plots | Objects | Detections | Interval given | Holds the truth | Bias "
        "| Half-width | Plots alone | Width after plots_to_halve |"
    )
    print("|---" * 10 + "|")
    frames, check_path = {}, directory / "check.gpkg"
    for index, (name, scene) in enumerate(scenes.items()):
        raster_path = directory / f"{index}.tif"
        write_placeholder_raster(raster_path, scene.size)
        detections = to_map_frame(scene.detection_bounds, image_path=str(raster_path))
        labels = to_map_frame(scene.label_bounds)
        frames[name] = detections, labels
        settings = SampleSettings(plots=args.plots)
        if scene.plot_count:
            settings = SampleSettings(plots=scene.plot_count, plot_size=20)
        print_count_coverage(name, detections, labels, check_path, args.draws, settings)
    if args.scorings:
        print(f"\n{args.scorings} evaluations\n")
        print("| Labels | F1 | Mean | Held | Count bias | Mean | Held |")
        print("|---" * 7 + "|")
        print_evaluation_coverage(*frames["Real scene"], args.scorings, args.plots)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scene", type=Path, required=True)
    parser.add_argument("--tiles", type=Path)
    parser.add_argument("--draws", type=int, default=1000, help="samples for each scene")
    parser.add_argument("--plots", type=int, default=20, help="plots in each sample")
    parser.add_argument("--scorings", type=int, default=200, help="calls of evaluate for each row")
    args = parser.parse_args()
    logging.getLogger("deepscan").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmark(args, Path(temporary_directory))


if __name__ == "__main__":
    main()
