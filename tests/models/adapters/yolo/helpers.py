"""Build small Ultralytics networks, and compare deepscan's detections with Ultralytics' own."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import shapely
import torch
from rasterio.features import rasterize
from torchvision.ops import box_convert

import deepscan
from deepscan.errors import MissingExtraError
from deepscan.models.adapters.yolo.layers import import_ultralytics
from tests import scenes

IMAGE_SIZE = 96
CLASS_NAMES = {0: "Nest", 1: "Égret"}
#: Random blocks of 4 x 4 pixels.
IMAGE = np.random.default_rng(0).integers(0, 256, (3, IMAGE_SIZE // 4, IMAGE_SIZE // 4), np.uint8)
IMAGE = IMAGE.repeat(4, axis=1).repeat(4, axis=2)
#: By the head's class name: its task, and its arguments after the number of classes.
HEADS = {
    "Detect": ("detect", []),
    "v10Detect": ("detect", []),
    "OBB": ("obb", [1]),
    "OBB26": ("obb", [1]),
    "Segment": ("segment", [8, 16]),
    "Segment26": ("segment", [8, 16]),
    "Pose": ("pose", [[2, 2]]),
}

_CONFIG_DIRECTORY = tempfile.TemporaryDirectory()
os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "ORT_DISABLE_TELEMETRY": "1"}
os.environ["YOLO_CONFIG_DIR"] = _CONFIG_DIRECTORY.name
try:
    import_ultralytics("This test")
except MissingExtraError:
    pytest.skip("needs ultralytics", allow_module_level=True)
from ultralytics import YOLO  # noqa: E402


def build_yolo(head, directory, band_count=3, one_to_one=False):
    """Return an untrained `YOLO` object with seven layers and the head class named `head`."""
    task, head_arguments = HEADS[head]
    strided_conv = [-1, 1, "Conv", [16, 3, 2]]
    architecture = {
        "nc": len(CLASS_NAMES),
        "kpt_shape": [2, 2],
        "backbone": [strided_conv, strided_conv, [-1, 1, "C2f", [16, True]], strided_conv],
        "head": [
            [-1, 1, "RepConv", [16, 16]],
            strided_conv,
            strided_conv,
            [[4, 5, 6], 1, head, ["nc", *head_arguments]],
        ],
    }
    if one_to_one or head.endswith("26"):
        architecture |= {"end2end": True, "reg_max": 1}
    path = Path(directory, "small.yaml")
    path.write_text(json.dumps(architecture))
    torch.manual_seed(0)
    yolo = YOLO(path, task=task)
    if band_count != 3:
        yolo.model = type(yolo.model)(path, ch=band_count, verbose=False)
    return yolo


def initialize_for_detections(yolo):
    """Adjust an untrained network's weights so that it detects each class in `IMAGE`."""
    network = yolo.model.requires_grad_(False)
    head, band_count = network.model[-1], next(network.parameters()).shape[1]
    torch.manual_seed(0)
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1  # One batch sets the running statistics.
            layer.weight.uniform_(0.3, 0.6)
    blocks = torch.rand(4, band_count, IMAGE_SIZE // 4, IMAGE_SIZE // 4)
    network.train()(blocks.repeat_interleave(4, 2).repeat_interleave(4, 3))
    for name, branch in head.named_children():
        if "cv" not in name:
            continue
        is_box_branch, is_class_branch = "cv2" in name, "cv3" in name
        for tower in branch:
            output_conv = tower[-1]
            if not is_box_branch or head.reg_max > 1:  # The outputs are not raw distances.
                output_conv.weight *= 6
            if is_class_branch:
                output_conv.bias.fill_(-2.2)
            elif is_box_branch and head.reg_max > 1:  # Boxes of a few cells.
                output_conv.bias.copy_(-torch.arange(head.reg_max).repeat(4) / 2)
    network.eval().names = {index: CLASS_NAMES.get(index, str(index)) for index in network.names}
    return yolo


def save_checkpoint(yolo, path, **overrides):
    """Write `yolo` in the format of Ultralytics' trainer, and return `path`."""
    content = {"model": yolo.model.half(), "train_args": {"imgsz": IMAGE_SIZE}, "ema": None}
    torch.save(content | overrides, path)
    yolo.model.float()
    return path


def create_checkpoint(head, directory, one_to_one=False):
    """Write a small network that has detections in `IMAGE` to `directory`/best.pt."""
    yolo = initialize_for_detections(build_yolo(head, directory, one_to_one=one_to_one))
    return save_checkpoint(yolo, directory / "best.pt")


def assert_matches_ultralytics(model, yolo, image=IMAGE, tolerance=0.01, settings=None, **options):
    """Assert that deepscan's detections with `model` equal those of `yolo.predict`.

    Args:
        model: The `model` argument of `predict_tile`.
        yolo: The `YOLO` object that gives the expected detections.
        image: C x H x W uint8 pixels.
        tolerance: The limit on the distance between boxes in pixels, and 50 times that on scores.
            Masks may differ by one pixel.
        settings: More arguments for `predict_tile`.
        **options: More arguments for `yolo.predict`.
    """
    actual = deepscan.predict_tile(image=image, model=model, precision="float32", **settings or {})
    bgr_pixels = np.ascontiguousarray(image[::-1].transpose(1, 2, 0))
    options = {"imgsz": IMAGE_SIZE} | options
    (result,) = yolo.predict(bgr_pixels, verbose=False, device="cpu", **options)
    if result.obb is None:
        expected = result.boxes
        expected_shapes = shapely.box(*expected.xyxy.numpy().T)
        # An untrained network can predict a negative width or height.
        expected_shapes[(expected.xywh[:, 2:] < 0).any(dim=1).numpy()] = None
    else:
        expected = result.obb
        _, height, width = image.shape
        polygons = shapely.polygons(expected.xyxyxyxy.numpy())
        expected_shapes = shapely.clip_by_rect(polygons, 0, 0, width, height)
    visible_indices = np.flatnonzero(shapely.area(expected_shapes) > 0)
    assert len(actual) == len(visible_indices) > 3, (len(actual), len(visible_indices))
    for index in visible_indices:
        has_same_score = (actual.score - float(expected.conf[index])).abs() < tolerance / 50
        has_same_label = actual.label == result.names[int(expected.cls[index])]
        candidates = actual[has_same_score & has_same_label].geometry.to_numpy()
        if result.masks is None:
            assert shapely.hausdorff_distance(candidates, expected_shapes[index]).min() < tolerance
        else:
            mask = result.masks.data[index].numpy()
            assert min((rasterize([shape], mask.shape) != mask).sum() for shape in candidates) <= 1


def train_yolo(directory):
    """Return a `YOLO` object that is trained to detect the red squares of `scenes` as "Nest"."""
    from ultralytics.cfg import get_cfg

    yolo = build_yolo("Detect", directory)
    step_count, batch_size, size = 200, 4, 64
    network = yolo.model.train().requires_grad_()
    network.args, network.names = get_cfg(), CLASS_NAMES
    optimizer = torch.optim.AdamW(network.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=step_count)
    for step in range(step_count):
        seeds = range(batch_size * step, batch_size * (step + 1))
        boxes_by_image = [scenes.generate_boxes(seed, 3, size, size, (14, 26)) for seed in seeds]
        images = np.stack([scenes.draw_boxes(boxes, size, size, step) for boxes in boxes_by_image])
        image_indices = [index for index, boxes in enumerate(boxes_by_image) for _ in boxes]
        normalized_boxes = torch.tensor(np.concatenate(boxes_by_image)) / size
        batch = {
            "img": torch.from_numpy(images) / 255,
            "batch_idx": torch.tensor(image_indices),
            "cls": torch.zeros(len(normalized_boxes)),
            "bboxes": box_convert(normalized_boxes, "xyxy", "cxcywh"),
        }
        optimizer.zero_grad()
        network.loss(batch)[0].sum().backward()
        optimizer.step()
        scheduler.step()
    network.eval()
    return yolo
