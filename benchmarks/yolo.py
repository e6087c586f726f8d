"""Compare deepscan with SAHI, with the YOLO detector `--model` and interleaved measurements."""

import json
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import (
    BENCHMARK_DIRECTORY,
    BOX_COLUMNS,
    measure_call,
    measure_fastest_call,
    measure_predict_command,
    print_row,
    read_scene,
    run_cases,
    write_square,
)

import deepscan

RASTER_SIZE = 7000


def compare_with_sahi(args):
    """Predict a 7,000 px square after a warm-up, with the same window size and score threshold."""
    scene, path = read_scene(args.scene), write_square(args, RASTER_SIZE)
    model = deepscan.load_model(args.model)
    spec = model.spec
    sahi_variants = {
        "SAHI": {},
        "SAHI, deepscan's overlap and no whole-image pass": {
            "overlap_height_ratio": spec.patch_overlap,
            "overlap_width_ratio": spec.patch_overlap,
            "perform_standard_pred": False,
        },
    }
    deepscan_variants = {"deepscan": {}, "deepscan, float32": {"precision": "float32"}}
    request = {
        "path": str(path),
        "weights": args.model,
        "patch_size": spec.patch_size,
        "score_thresh": spec.score_thresh,
        "thread_count": torch.get_num_threads(),
        "variants": list(sahi_variants.values()),
    }
    sahi_command = [args.peer_python, BENCHMARK_DIRECTORY / "sahi_peer.py", json.dumps(request)]
    warmup_image = scene[:, : spec.patch_size, : spec.patch_size]
    for settings in deepscan_variants.values():
        deepscan.predict_tile(image=warmup_image, model=model, progress=False, **settings)

    # Each duration is a pair of wall-clock seconds and CPU seconds.
    durations = {name: [] for name in sahi_variants | deepscan_variants}
    detections = {}
    for _ in range(args.repeats):
        stdout = subprocess.run(sahi_command, stdout=subprocess.PIPE, check=True).stdout
        reply = json.loads(stdout.splitlines()[-1])
        for name, (duration, rows) in zip(sahi_variants, reply, strict=True):
            durations[name].append(duration)
            detections[name] = pd.DataFrame(rows, columns=[*BOX_COLUMNS, "score"])
        for name, settings in deepscan_variants.items():
            cpu_start = time.process_time()
            seconds, detections[name] = measure_call(
                deepscan.predict_tile, path, model=model, progress=False, **settings
            )
            durations[name].append((seconds, time.process_time() - cpu_start))

    constant_columns = {"image_path": str(path), "label": "Tree"}
    labels = read_repeated_labels(args.scene, scene.shape).assign(**constant_columns)
    sahi_duration = np.min(durations["SAHI"], axis=0)
    print_row("run", "seconds", "CPU seconds", "times SAHI", "in CPU seconds", "boxes", "F1")
    for name, repeats in durations.items():
        duration = np.min(repeats, axis=0)
        boxes = detections[name][[*BOX_COLUMNS, "score"]].assign(**constant_columns)
        f1 = deepscan.evaluate(boxes, labels).f1
        print_row(name, *duration, *(sahi_duration / duration), len(boxes), f"{f1:.3f}")


def compare_backends(args):
    """Run `--model` and the .onnx file of the same stem, on two squares of 1:10 in area."""
    output = args.scratch / "yolo.gpkg"

    def predict(path, model):
        output.unlink(missing_ok=True)
        return deepscan.predict_to_file(path, output, model=model, progress=False)

    print_row("side", "file", "process", "Python", "of which the model", "boxes")
    for size in (2200, RASTER_SIZE):
        path = write_square(args, size)
        for model_path in (Path(args.model), Path(args.model).with_suffix(".onnx")):
            model = deepscan.load_model(model_path)
            seconds, summary = measure_fastest_call(args.repeats, predict, path, model)
            process = measure_predict_command(path, output, "--model", model_path)
            model_seconds = summary.seconds["model"]
            print_row(
                size, model_path.suffix, process.seconds, seconds, model_seconds, summary.detections
            )


def read_repeated_labels(scene_path, scene_shape):
    """Return the scene's boxes at each of its copies in the square, clipped to the square."""
    labels = deepscan.read_annotations(Path(scene_path).with_suffix(".xml"))
    scene_boxes = labels[BOX_COLUMNS].to_numpy()
    _, height, width = scene_shape
    origins = [(x, y) for x in range(0, RASTER_SIZE, width) for y in range(0, RASTER_SIZE, height)]
    boxes = np.concatenate([scene_boxes + np.tile(origin, 2) for origin in origins])
    boxes = boxes.clip(0, RASTER_SIZE)
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return pd.DataFrame(boxes[has_area], columns=BOX_COLUMNS)


if __name__ == "__main__":
    run_cases(__doc__, {"sliced": compare_with_sahi, "files": compare_backends})
