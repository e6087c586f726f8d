"""Synthetic labeled plots, and helpers that train on them for a few steps."""

import json
import logging
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file, save_file
from torchvision.models.detection import retinanet_resnet50_fpn

import deepscan
from tests import scenes

CLASS_COLORS = {"Red": (230, 60, 40), "Blue": (50, 90, 230)}
QUICK = {"window_size": 64, "batch_size": 2, "max_steps": 2, "accelerator": "cpu"}


def write_plots(directory, count=4, size=128, classes=("Red",), bands=3, **options):
    """Write rasters of bright boxes and return their CSV. The last is at site B, the rest at A."""
    rows = []
    for plot_index in range(count):
        image = scenes.draw_boxes(width=size, height=size, seed=plot_index)
        name = f"plot{plot_index}.tif"
        site = "B" if plot_index == count - 1 else "A"
        boxes = scenes.generate_boxes(plot_index, 9, size, size, (16, 26))
        for box_index, (x0, y0, x1, y1) in enumerate(boxes):
            label = classes[box_index % len(classes)]
            image[:, y0:y1, x0:x1] = np.array(CLASS_COLORS[label])[:, None, None]
            rows.append((name, x0, y0, x1, y1, label, site))
        transform = scenes.shift_transform(1000 * plot_index, 0)
        scenes.write_raster(
            directory / name, image[[0, 1, 2, 0][:bands]], **{"transform": transform, **options}
        )
    table = pd.DataFrame(rows, columns=["image_path", *scenes.BOX_COLUMNS, "label", "site"])
    table.to_csv(directory / "labels.csv", index=False)
    return directory / "labels.csv"


def write_deepforest_model(directory):
    """Write DeepForest's detector with random weights, and return the weights."""
    network = retinanet_resnet50_fpn(weights_backbone=None, num_classes=1)
    weights = {
        name: tensor for name, tensor in network.state_dict().items() if "num_batches" not in name
    }
    for name in weights:
        if name.endswith("bn3.weight"):
            weights[name].fill_(0.1)  # Random blocks at full gain overflow.
    directory.mkdir()
    save_file(
        {f"model.{name}": tensor for name, tensor in weights.items()},
        directory / "model.safetensors",
    )
    (directory / "config.json").write_text(json.dumps({"label_dict": {"Red": 0}}))
    return weights


def train(labels, output, **settings):
    """Call `deepscan.train`, by default for two small steps on the CPU."""
    return deepscan.train(labels, output, **{**QUICK, **settings})


def read_weights(model):
    """Return all the tensors in a model directory as one vector."""
    tensors = load_file(Path(model, "model.safetensors"))
    return torch.cat([tensors[name].float().flatten() for name in sorted(tensors)])


@contextmanager
def call_after_step(step, callback):
    """Call `callback` when the run logs the loss of `step`."""

    class StepHandler(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith(f"Step {step}: loss"):
                callback()

    logger, handler = logging.getLogger("deepscan"), StepHandler()
    previous_level = logger.level
    logger.setLevel("INFO")
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def raise_memory_error():
    raise MemoryError
