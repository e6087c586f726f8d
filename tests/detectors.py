"""Small deterministic models in torchvision's convention."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import shapely
import torch
from filelock import FileLock
from rasterio.features import rasterize
from scipy import ndimage
from torch import nn


def build_output(key, values, scores=None, labels=None):
    count = len(values)
    return {
        key: values,
        "scores": torch.full((count,), 0.9) if scores is None else torch.tensor(scores),
        "labels": torch.zeros(count, dtype=torch.long) if labels is None else torch.tensor(labels),
    }


def as_boxes(rows):
    return torch.tensor(np.array(rows), dtype=torch.float32).reshape(-1, 4)


class BlobDetector(nn.Module):
    """Finds each blob that is bright in one band. Smaller ones score higher, as slivers can."""

    def __init__(self, kind="boxes", band=0, level=0.5):
        super().__init__()
        self.kind, self.band = kind, band
        self.register_buffer("level", torch.tensor(level))

    def forward(self, images):
        return [self.find((image[self.band] > self.level).cpu().numpy()) for image in images]

    def find(self, bright):
        regions, count = ndimage.label(bright)
        boxes = as_boxes(
            [(x.start, y.start, x.stop, y.stop) for y, x in ndimage.find_objects(regions)]
        )
        scores = (0.5 + 0.4 / (boxes[:, 2:] - boxes[:, :2]).prod(dim=1) ** 0.2).tolist()
        if self.kind == "points":
            return build_output("points", (boxes[:, :2] + boxes[:, 2:]) / 2, scores)
        if self.kind == "masks":
            masks = regions == np.arange(1, count + 1)[:, None, None]
            return build_output("masks", torch.from_numpy(masks)[:, None].float(), scores)
        return build_output("boxes", boxes, scores)


class BatchRecorder(nn.Module):
    """Runs another model, and records the shape of each batch in `batches`."""

    def __init__(self, inner=None):
        super().__init__()
        self.inner, self.batches = inner or BlobDetector(), []

    @property
    def window_count(self):
        return sum(shape[0] for shape in self.batches)

    def forward(self, images):
        self.batches.append(tuple(images.shape))
        return self.inner(images)


class FaultInjector(nn.Module):
    """Runs another model, counting windows in the file $WINDOW_COUNTER across processes.

    When the count passes $FAIL_AFTER, it raises or sends itself the signal named in $FAIL_WITH.
    """

    def __init__(self, inner=None):
        super().__init__()
        self.inner = inner or BlobDetector()

    def forward(self, images):
        counter_path = Path(os.environ["WINDOW_COUNTER"])
        time.sleep(float(os.environ.get("WINDOW_SECONDS", 0)) * len(images))
        if counter_path.exists() and counter_path.stat().st_size >= int(
            os.environ.get("FAIL_AFTER", 10**9)
        ):
            if "FAIL_WITH" not in os.environ:
                raise ZeroDivisionError("the model broke")
            if os.environ["FAIL_WITH"] == "SIGKILL":
                os.kill(os.getpid(), 9)
            signal.raise_signal(signal.Signals[os.environ["FAIL_WITH"]])
            time.sleep(5)
        # Concurrent appends can overwrite each other on Windows.
        with FileLock(f"{counter_path}.lock"), counter_path.open("a") as file:
            file.write("." * len(images))
        return self.inner(images)


class GridDetector(nn.Module):
    """Reports a 20 px box in every 40 px cell."""

    def forward(self, images):
        cells = [(x, y, x + 20, y + 20) for y in range(10, 400, 40) for x in range(10, 400, 40)]
        return [build_output("boxes", as_boxes(cells)) for _ in images]


class BrightestBandSegmenter(nn.Module):
    """Segments each pixel by its brightest band."""

    def forward(self, images):
        return {"out": images * 4}


def draw_coordinate_image(width, height):
    """Return an image whose colors encode each pixel's x and y, for `OracleDetector`."""
    y, x = np.mgrid[:height, :width]
    return np.stack([x % 256, y % 256, 1 + x // 256 * 15 + y // 256]).astype(np.uint8)


class OracleDetector(nn.Module):
    """Reports exactly the part of each known shape that lies in a window of a coordinate image."""

    def __init__(self, shapes, kind="boxes", labels=None):
        super().__init__()
        self.shapes, self.kind = np.array(shapes), kind
        self.labels = np.zeros(len(shapes), int) if labels is None else np.array(labels)

    def forward(self, images):
        return [self.predict_window(image) for image in images]

    def predict_window(self, image):
        red, green, blue = (image[:, 0, 0] * 255).round().int().tolist()
        x, y = red + (blue - 1) // 15 * 256, green + (blue - 1) % 15 * 256
        height, width = image.shape[1:]
        window = shapely.box(x, y, x + width, y + height)
        rows = np.flatnonzero(shapely.intersects(self.shapes, window))
        visible = shapely.transform(
            shapely.intersection(self.shapes[rows], window), lambda xy: xy - (x, y)
        )
        if self.kind == "points":
            return build_output("points", torch.tensor(shapely.get_coordinates(visible)))
        labels, visible = (
            column[shapely.area(visible) > 0] for column in (self.labels[rows], visible)
        )
        if self.kind == "polygons":
            return build_output("polygons", list(visible))
        if self.kind == "masks":
            masks = [rasterize([shape], (height, width), dtype="uint8") for shape in visible]
            return build_output("masks", torch.tensor(np.array(masks)).reshape(-1, height, width))
        return build_output("boxes", as_boxes(shapely.bounds(visible)), labels=labels.tolist())
