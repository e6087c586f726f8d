"""A worker that times DeepForest and SAHI, run by an interpreter that has them installed.

Each line on stdin is a JSON request: `task` names a function in `TASKS`, and the other keys are its
arguments. Each reply is one line of JSON. The process persists, so its models stay loaded while
its measurements are interleaved with deepscan's.
"""

import contextlib
import functools
import json
import logging
import os
import sys
import time
import warnings
from pathlib import Path

import torch
from PIL import Image
from stub_models import SingleBoxDetector

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"


@functools.cache
def load_deepforest(checkpoint, use_stub=False, batch_size=None):
    """Load DeepForest from `checkpoint`. If `use_stub` is true, replace its network with a stub."""
    import deepforest.main
    from torchvision.models import _api, resnet50

    # DeepForest downloads ImageNet weights, only to overwrite them with the checkpoint's.
    _api.load_state_dict_from_url = lambda *_, **__: resnet50().state_dict()
    config = {"model": {"name": checkpoint}}
    if batch_size:
        config["batch_size"] = batch_size
    model = deepforest.main.deepforest(config_args=config)
    if use_stub:
        model.model = SingleBoxDetector()
    return model


def measure_deepforest(path, checkpoint, use_stub=False, batch_size=None, **options):
    """Return the seconds of `predict_tile(path, **options)`, and its boxes and scores by column."""
    model = load_deepforest(checkpoint, use_stub, batch_size)
    source = [path] if options.get("dataloader_strategy") == "batch" else path
    start = time.perf_counter()
    detections = model.predict_tile(path=source, **options)
    seconds = time.perf_counter() - start
    return seconds, detections[["xmin", "ymin", "xmax", "ymax", "score"]].to_dict("list")


def measure_sahi(path):
    """Return SAHI's seconds and detection count, with a stub model and DeepForest's windows."""
    from sahi.models.base import DetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.prediction import ObjectPrediction

    class StubModel(DetectionModel):
        def load_model(self):
            self.model = SingleBoxDetector()

        def perform_inference(self, image):
            self._original_predictions = self.model([image])

        def _create_object_prediction_list_from_original_predictions(self, shift_amount_list, **_):
            box = self._original_predictions[0]["boxes"][0].tolist()
            shift = torch.tensor(shift_amount_list).flatten()[:2].tolist()
            detection = ObjectPrediction(box, 0, "Tree", score=0.9, shift_amount=shift)
            self._object_prediction_list_per_image = [[detection]]

    Image.MAX_IMAGE_PIXELS = None
    model = StubModel(device="cpu")
    start = time.perf_counter()
    result = get_sliced_prediction(
        path,
        model,
        slice_height=400,
        slice_width=400,
        overlap_height_ratio=0.05,
        overlap_width_ratio=0.05,
        perform_standard_pred=False,
        verbose=0,
    )
    return time.perf_counter() - start, len(result.object_prediction_list)


@functools.cache
def build_classifier():
    """Return a DeepForest `CropModel`: a pretrained ResNet-50 with the two classes A and B."""
    import timm
    from deepforest.model import CropModel

    torch.manual_seed(0)
    classifier = CropModel()
    classifier.create_model(2)
    weights = timm.create_model("resnet50.a1_in1k", pretrained=True).state_dict()
    # Two ImageNet classes that are each predicted for a large fraction of real crowns.
    head_weights = {name: weights[name][[937, 998]] for name in ("fc.weight", "fc.bias")}
    classifier.model.load_state_dict(weights | head_weights)
    classifier.label_dict = {"A": 0, "B": 1}
    classifier.numeric_to_label_dict = {0: "A", 1: "B"}
    return classifier.eval()


def save_classifier(directory):
    """Write the result of `build_classifier` in the format that DeepForest publishes."""
    from deepforest.model import CropModel
    from omegaconf import OmegaConf

    classifier = build_classifier()
    config = OmegaConf.to_container(classifier.config, resolve=True, enum_to_str=True)
    config["cropmodel"]["label_dict"] = classifier.label_dict
    CropModel.save_pretrained(classifier, directory, config=config)


def measure_classifier(path, checkpoint, boxes):
    """Return the seconds of DeepForest's crop classification, and its label for each box."""
    import pandas as pd
    from deepforest import predict

    table = pd.DataFrame(boxes).assign(image_path=Path(path).name)
    trainer, classifier = load_deepforest(checkpoint).trainer, build_classifier()
    start = time.perf_counter()
    result = predict._predict_crop_model_(classifier, trainer, table, path, is_single_model=True)
    return time.perf_counter() - start, result["cropmodel_label"].tolist()


def measure_evaluation(detections, labels):
    """Return the seconds of DeepForest's evaluation, and its true positive count."""
    from deepforest import evaluate

    detections, labels = _to_deepforest_frame(detections), _to_deepforest_frame(labels)
    start = time.perf_counter()
    scores = evaluate.evaluate_boxes(detections, labels, iou_threshold=0.4)
    return time.perf_counter() - start, round(scores["box_recall"] * len(labels))


def _to_deepforest_frame(columns):
    import pandas as pd
    from deepforest import utilities

    table = pd.DataFrame(columns).assign(image_path="a.png", label="Tree")
    return utilities.read_file(table, root_dir=".")


TASKS = {
    "measure_deepforest": measure_deepforest,
    "measure_sahi": measure_sahi,
    "save_classifier": save_classifier,
    "measure_classifier": measure_classifier,
    "measure_evaluation": measure_evaluation,
}


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for line in sys.stdin:
        request = json.loads(line)
        task = TASKS[request.pop("task")]
        # stdout carries the replies, so the libraries' own output is discarded.
        with Path(os.devnull).open("w") as null_file, contextlib.redirect_stdout(null_file):
            reply = task(**request)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
