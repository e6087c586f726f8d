"""Time each feature against a baseline: decoding the file once, or the same job on a plain file."""

import sys
from functools import partial
from pathlib import Path

import geopandas as gpd
import numpy as np
import rasterio
import rasterio.shutil
import torch
from common import (
    BENCHMARK_DIRECTORY,
    decode_rasters,
    measure_call,
    measure_command,
    measure_fastest_call,
    measure_predict_command,
    print_row,
    read_scene,
    run_cases,
    write_repeated_scene,
    write_small_tiles,
    write_square,
)
from PIL import Image
from stub_models import DenseDetector, SingleBoxDetector

import deepscan

STRATEGIES = "single", "batch", "window"
DRIVER_SUFFIXES = {"COG": "tif", "VRT": "vrt", "PNG": "png", "JPEG": "jpg", "JP2OpenJPEG": "jp2"}


def list_model_names(args):
    """Return the bundled model, and `--model` if it is set."""
    return ["crowns-v2", args.model] if args.model else ["crowns-v2"]


def write_layouts(args, size):
    """Write a square of `size` pixels in each layout, dtype and format. Return paths by name."""
    scene, directory = read_scene(args.scene), args.scratch / "layouts"
    variants = {
        "tiled": {},
        "striped": {"tiled": False},
        "rgba": {"convert": lambda strip: np.vstack([strip, np.full_like(strip[:1], 255)])},
        "uint16": {"convert": lambda strip: strip.astype("uint16") * 257},
        "float32": {"convert": lambda strip: strip.astype("float32")},
        "half blank": {"convert": lambda strip: strip * (np.arange(strip.shape[2]) < size // 2)},
    }
    paths = {}
    for name, options in variants.items():
        paths[name] = write_repeated_scene(directory / f"{name}.tif", scene, size, **options)
    for driver, suffix in DRIVER_SUFFIXES.items():
        paths[driver] = directory / f"{driver}.{suffix}"
        if not paths[driver].exists():
            rasterio.shutil.copy(paths["tiled"], paths[driver], driver=driver)
    return paths


def measure_layouts(args):
    """Predict a 4,000 px square in each layout and dtype, with the bundled model and a stub."""
    sys.path.append(str(BENCHMARK_DIRECTORY.parent))
    from tests.range_server import serve_file

    paths = write_layouts(args, 4000)
    models = deepscan.load_model("crowns-v2"), SingleBoxDetector()

    def measure_models(path):
        return [measure_call(deepscan.predict_tile, path, model=model)[0] for model in models]

    print_row("layout", "bundled model, s", "to tiled", "stub model, s", "decoding once, s")
    with serve_file(paths["COG"]) as server:
        paths["COG over HTTP"] = server.url
        repeats = [[measure_models(path) for path in paths.values()] for _ in range(args.repeats)]
        seconds = dict(zip(paths, np.min(repeats, axis=0), strict=True))
        tiled_seconds, _ = seconds["tiled"]
        for name, (bundled_seconds, stub_seconds) in seconds.items():
            decode_seconds, _ = measure_call(decode_rasters, [paths[name]])
            ratio = bundled_seconds / tiled_seconds
            print_row(name, bundled_seconds, ratio, stub_seconds, decode_seconds)


def measure_resampling(args):
    """Predict the scene georeferenced at 10 cm, and upsampled to 5 cm and 2.5 cm."""
    scene = Image.fromarray(read_scene(args.scene).transpose(1, 2, 0))
    print_row("model", "metres", "seconds", "crowns", "mean width, m")
    for name in list_model_names(args):
        model = deepscan.load_model(name)
        for factor in (1, 2, 4):
            path, gsd = args.scratch / f"enlarged-{factor}.tif", 0.1 / factor
            if not path.exists():
                width, height = scene.width * factor, scene.height * factor
                pixels = np.array(scene.resize((width, height), Image.Resampling.BICUBIC))
                write_repeated_scene(path, pixels.transpose(2, 0, 1), height, gsd=gsd)
            seconds, detections = measure_call(deepscan.predict_tile, path, model=model, gsd=0.1)
            print_row(Path(name).name, gsd, seconds, len(detections), detections.size_x_m.mean())


def iter_surveys(args):
    """Write directories of 4 large, 10 large and 2,000 small rasters. Yield each with its name."""
    scene = read_scene(args.scene)
    for raster_count in (4, 10):
        directory = args.scratch / f"{raster_count} large"
        for index in range(raster_count):
            write_repeated_scene(directory / f"{index}.tif", scene, 4000, x_offset=index * 1000)
        yield directory.name, directory
    yield "2,000 small", write_small_tiles(args)


def measure_strategies(args):
    """Time each dataloader strategy with a stub model, interleaving the worker counts."""
    worker_counts = 0, 1, 2, 4, 8
    print_row("input", "strategy", *worker_counts, "decoding once")
    for name, directory in iter_surveys(args):
        paths = sorted(directory.iterdir())
        decode_seconds, _ = measure_fastest_call(args.repeats, decode_rasters, paths)
        for strategy in STRATEGIES:
            settings = {"model": SingleBoxDetector(), "dataloader_strategy": strategy}
            predict = partial(deepscan.predict_tile, directory, **settings)
            repeats = [
                [measure_call(predict, workers=count)[0] for count in worker_counts]
                for _ in range(args.repeats)
            ]
            print_row(name, strategy, *np.min(repeats, axis=0), decode_seconds)


def measure_devices(args):
    """Time `deepscan predict` with the bundled model, on one device and on two."""
    output = args.scratch / "devices.gpkg"
    print_row("input", "strategy", "one", "two")
    for name, directory in iter_surveys(args):
        for strategy in STRATEGIES:
            arguments = directory, output, f"dataloader_strategy={strategy}"
            seconds = [
                measure_predict_command(*arguments, f"devices={count}").seconds for count in (1, 2)
            ]
            print_row(name, strategy, *seconds)


def measure_outputs(args):
    """Write 64 objects for each window, in each format and as each geometry.

    The baseline is the same prediction without a file, plus GeoPandas writing its result.
    """
    writer_methods = {"parquet": "to_parquet", "csv": "to_csv"}
    variants = [("boxes", suffix) for suffix in ("parquet", "gpkg", "fgb", "shp", "geojson", "csv")]
    variants += [("points", "gpkg"), ("masks", "gpkg")]
    print_row("side", "geometry", "format", "objects", "seconds", "no file", "GeoPandas")
    for size in (1000, 10_000):
        path = write_square(args, size)
        for kind, suffix in variants:
            model, output = DenseDetector(kind), args.scratch / f"deepscan.{suffix}"
            seconds, _ = measure_fastest_call(
                args.repeats, deepscan.predict_to_file, path, output, model=model, overwrite=True
            )
            predict_seconds, detections = measure_fastest_call(
                args.repeats, deepscan.predict_tile, path, model=model
            )
            baseline_output = args.scratch / f"geopandas.{suffix}"
            baseline_output.unlink(missing_ok=True)
            frame = gpd.GeoDataFrame(detections)  # A result's methods would also write a sidecar.
            write = getattr(frame, writer_methods.get(suffix, "to_file"))
            write_seconds, _ = measure_call(write, baseline_output)
            print_row(size, kind, suffix, len(detections), seconds, predict_seconds, write_seconds)


def measure_commands(args):
    """Time each command in a new process, and the equivalent call in this process."""
    directory = args.scratch / "commands"
    result_path, check_path = directory / "detections.gpkg", directory / "check.gpkg"
    table_path, plot_path = directory / "grid.csv", directory / "detections.png"
    new_result_path = directory / "new.gpkg"
    print_row("side", "command", "process", "Python", "decoding once")
    for size in (400, 10_000):
        path = write_square(args, size)
        deepscan.predict_to_file(path, result_path, overwrite=True)
        commands = {
            "predict": ([path, "-o", new_result_path], partial(deepscan.predict_tile, path)),
            "inspect": ([path], partial(deepscan.inspect, path)),
            "sample": (
                [result_path, "plots=8", "plot_size=10", "-o", check_path],
                partial(
                    deepscan.sample, result_path, check_path, plots=8, plot_size=10, overwrite=True
                ),
            ),
            "evaluate": (
                [result_path, result_path],
                partial(deepscan.evaluate, result_path, result_path),
            ),
            "summarize": (
                [result_path, "cell_size=20", "-o", table_path],
                partial(deepscan.summarize, result_path, cell_size=20),
            ),
            "plot": (
                [result_path, "-o", plot_path],
                partial(deepscan.plot, result_path, output=plot_path, overwrite=True),
            ),
        }
        for name, (arguments, function) in commands.items():
            new_result_path.unlink(missing_ok=True)
            process = measure_command(name, *arguments, "--overwrite")
            call_seconds, _ = measure_fastest_call(args.repeats, function)
            decode_seconds, _ = measure_call(decode_rasters, [path])
            print_row(size, name, process.seconds, call_seconds, decode_seconds)


def measure_checked_plots(args):
    """Estimate a total from 20 and from 200 checked plots, in 100 ha with 64 objects per window."""
    result_path, check_path = args.scratch / "many.gpkg", args.scratch / "check.gpkg"
    path, total_path = write_square(args, 10_000), args.scratch / "total.csv"
    deepscan.predict_to_file(path, result_path, model=DenseDetector(), overwrite=True)
    sample = partial(deepscan.sample, result_path, check_path, plot_size=20, overwrite=True)
    print_row("plots", "command", "process", "Python", "reading the objects")
    for plot_count in (20, 200):
        commands = {
            "sample": (
                [result_path, f"plots={plot_count}", "plot_size=20", "-o", check_path],
                partial(sample, plots=plot_count),
            ),
            "summarize": (
                [result_path, "--checked", check_path, "-o", total_path],
                partial(deepscan.summarize, result_path, checked=check_path),
            ),
            "evaluate": (
                [result_path, check_path],
                partial(deepscan.evaluate, result_path, check_path),
            ),
        }
        for name, (arguments, function) in commands.items():
            process = measure_command(name, *arguments, "--overwrite")
            call_seconds, _ = measure_fastest_call(args.repeats, function)
            read_seconds, _ = measure_call(gpd.read_file, result_path)
            print_row(plot_count, name, process.seconds, call_seconds, read_seconds)
            if name == "sample":  # A check file without edits gives no estimate.
                objects = gpd.read_file(check_path, layer="objects")
                objects.sample(frac=0.9, random_state=0).to_file(check_path, layer="objects")


def measure_small_tiles(args):
    """Predict 2,000 tiles with a stub model, interleaved with only decoding them."""
    directory = write_small_tiles(args)
    repeats = []
    for _ in range(args.repeats):
        seconds, _ = measure_call(deepscan.predict_tile, directory, model=SingleBoxDetector())
        decode_seconds, _ = measure_call(decode_rasters, directory.iterdir())
        repeats.append((seconds, decode_seconds))
    seconds, decode_seconds = np.min(repeats, axis=0)
    print_row("seconds", "decoding once", "ratio")
    print_row(seconds, decode_seconds, seconds / decode_seconds)


def measure_call_overhead(args):
    """Measure seconds per tile with a loaded model: 16 calls of one tile, and one call of 16."""
    paths = sorted(write_small_tiles(args).iterdir())[:16]

    def predict_separately(model):
        return [deepscan.predict_tile(path, model=model) for path in paths]

    print_row("model", "in a loop", "in a list")
    for name in list_model_names(args):
        model = deepscan.load_model(name)
        loop_seconds, _ = measure_fastest_call(args.repeats, predict_separately, model)
        list_seconds, _ = measure_fastest_call(
            args.repeats, deepscan.predict_tile, paths, model=model
        )
        print_row(Path(name).name, loop_seconds / len(paths), list_seconds / len(paths))


def measure_inspect(args):
    """Run `inspect` on a directory of 2,000 tiles."""
    directory = write_small_tiles(args)
    print_row("process", "Python", "decoding once")
    call_seconds, _ = measure_fastest_call(args.repeats, deepscan.inspect, directory)
    process = measure_command("inspect", directory)
    decode_seconds, _ = measure_call(decode_rasters, directory.iterdir())
    print_row(process.seconds, call_seconds, decode_seconds)


def measure_training(args):
    """Time one step of fine-tuning the bundled model, and its forward and backward passes alone."""
    labels_path, output = Path(args.scene).with_suffix(".xml"), args.scratch / "model"
    for preload in (None, False):
        train = partial(deepscan.train, labels_path, output, overwrite=True, preload_images=preload)
        # The difference of two run lengths excludes the fixed costs.
        short_seconds, _ = measure_fastest_call(2, train, max_steps=2)
        long_seconds, _ = measure_fastest_call(2, train, max_steps=22)
        print_row(f"preload_images={preload}", (long_seconds - short_seconds) / 20)
    network = deepscan.load_model("crowns-v2").network.train()
    network.stages[0].requires_grad_(False)
    images = torch.rand(6, 3, 192, 192)

    def run_step():
        with torch.autocast("cpu", torch.bfloat16):
            network(images).sum().backward()

    step_seconds, _ = measure_fastest_call(10, run_step)
    print_row("forward and backward alone", step_seconds)


CASES = {
    "layouts": measure_layouts,
    "resampling": measure_resampling,
    "strategies": measure_strategies,
    "devices": measure_devices,
    "outputs": measure_outputs,
    "commands": measure_commands,
    "checking": measure_checked_plots,
    "small": measure_small_tiles,
    "loop": measure_call_overhead,
    "inspecting": measure_inspect,
    "training": measure_training,
}

if __name__ == "__main__":
    run_cases(__doc__, CASES)
