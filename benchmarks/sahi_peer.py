"""Time SAHI with a YOLO model, run by an interpreter that has sahi and ultralytics.

The only argument is a JSON object with the arguments of `measure_variants`. The last line of stdout
is the result, as JSON.
"""

import json
import os
import sys
import time

import numpy as np
import torch
from PIL import Image

os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}
os.environ["OPENCV_LOG_LEVEL"] = "ERROR"


def measure_variants(path, weights, patch_size, score_thresh, thread_count, variants):
    """Run `get_sliced_prediction` on `path` with each dict of options in `variants`.

    Returns:
        For each variant: (wall-clock seconds, CPU seconds), and one row of xmin, ymin, xmax, ymax
        and score for each detection.
    """
    from sahi import AutoDetectionModel
    from sahi.predict import get_prediction, get_sliced_prediction

    Image.MAX_IMAGE_PIXELS = None
    model = AutoDetectionModel.from_pretrained(
        "ultralytics", model_path=weights, confidence_threshold=score_thresh
    )
    get_prediction(np.zeros((patch_size, patch_size, 3), np.uint8), model)  # Warm-up.
    torch.set_num_threads(thread_count)  # Ultralytics has just reduced it by one core.
    measurements = []
    for options in variants:
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        result = get_sliced_prediction(path, model, patch_size, patch_size, verbose=0, **options)
        seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
        rows = [
            [*map(float, detection.bbox.to_xyxy()), float(detection.score.value)]
            for detection in result.object_prediction_list
        ]
        measurements.append((seconds, rows))
    return measurements


if __name__ == "__main__":
    print(json.dumps(measure_variants(**json.loads(sys.argv[1]))))
