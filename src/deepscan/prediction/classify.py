"""Crop classification: run classifiers on the pixels under each merged object."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import torch
from torch.nn import functional as F

from deepscan.errors import ModelError
from deepscan.geo.detections import map_label_names, normalize_label_dict
from deepscan.geo.geometry import Array
from deepscan.models.accelerate.tensor_formats import resolve_precision
from deepscan.models.base import InferenceConfig
from deepscan.models.classifier import CropClassifier
from deepscan.models.devices import validate_device
from deepscan.models.fingerprint import compute_fingerprint
from deepscan.models.runner import ModelRunner, get_runner
from deepscan.prediction.merge import DetectionChunk
from deepscan.prediction.plan import Plan
from deepscan.raster.read_config import ReadConfig
from deepscan.raster.reader import WindowReader
from deepscan.system.files import load_or_compute

#: The number of crops in one cache file of a resumable run.
_CROPS_PER_CACHE_FILE = 512
#: If the top two probabilities differ by less, 16-bit arithmetic may swap them.
_AMBIGUITY_MARGIN = 0.1


def classify_chunks(
    chunks: Iterable[DetectionChunk],
    plan: Plan,
    devices: Sequence[torch.device],
    cache_directory: Path | None,
) -> Iterator[DetectionChunk]:
    """Yield each chunk with the `classifications` of the plan's crop classifiers."""
    runners = [
        CropClassifierRunner(model, devices, plan.settings.precision, cache_directory)
        for model in plan.classifiers
    ]
    for chunk in chunks:
        read_config, bounds = chunk.raster.read_config, chunk.detections.bounds
        if plan.model.spec.bands and not plan.settings.bands:
            # The detector's band selection does not apply to a classifier.
            read_config = read_config.select_bands(None, 3)
        classifications = [runner.classify_boxes(read_config, bounds) for runner in runners]
        yield chunk._replace(classifications=classifications)


class CropClassifierRunner:
    """Runs one crop classifier, distributing its batches over the devices of a run.

    Args:
        model: The classifier.
        devices: The devices to use. One that fails its smoke test is replaced by the CPU.
        precision: The `precision` setting. `int8` is treated as `auto`.
        cache_directory: Where to cache results for a resumed run, or `None`.
    """

    def __init__(
        self,
        model: CropClassifier,
        devices: Sequence[torch.device],
        precision: str,
        cache_directory: Path | None,
    ) -> None:
        devices = list(
            dict.fromkeys(validate_device(device, allow_cpu_fallback=True) for device in devices)
        )
        requested_precision = "auto" if precision == "int8" else precision
        precision = resolve_precision(requested_precision, devices[0], model.spec.precisions)
        self._model = model
        self._device_count = len(devices)
        self._batch_size = 16 if devices[0].type == "cpu" else 64
        self._cache_directory = cache_directory
        self._model_fingerprint = ""
        if cache_directory:
            self._model_fingerprint = compute_fingerprint([model, precision, _AMBIGUITY_MARGIN])
        self._float32_runners: dict[torch.device, ModelRunner] = {}
        self._idle_runners: SimpleQueue[tuple[torch.device, ModelRunner]] = SimpleQueue()
        for device in devices:
            config = InferenceConfig(
                device, precision, score_thresh=0, nms_thresh=None, patch_size=0
            )
            self._idle_runners.put((device, get_runner(model, config)))

    def classify_boxes(self, read_config: ReadConfig, bounds: Array) -> tuple[Array, Array]:
        """Classify the crop under each box.

        Args:
            read_config: How to read the raster.
            bounds: N x 4 xmin, ymin, xmax, ymax, in raster pixels.

        Returns:
            The N label names, and the probability of each.
        """
        spec, profile = self._model.spec, read_config.profile
        if spec.bands or len(read_config.bands) != 3:
            read_config = read_config.select_bands(spec.bands, spec.band_count or 3)
        rects = self._model.crop_config.compute_rects(bounds, profile.width, profile.height)
        read_order = np.lexsort([rects[:, 0], rects[:, 1] // 256])  # Row-major, like the blocks.
        results = np.empty((len(rects), 2))
        with WindowReader(read_config) as reader:
            for start in range(0, len(read_order), _CROPS_PER_CACHE_FILE):
                rows = read_order[start : start + _CROPS_PER_CACHE_FILE]
                results[rows] = self._load_or_classify(reader, rects[rows])
        class_indices, probabilities = results[:, 0].astype(int), results[:, 1]
        return map_label_names(class_indices, normalize_label_dict(spec.label_dict)), probabilities

    def _load_or_classify(self, reader: WindowReader, rects: Array) -> Array:
        """Return N x 2 class indices and probabilities, from the cache if possible."""
        if not self._cache_directory:
            return self._classify_rects(reader, rects)
        config = reader.config
        raster_state = config.profile.fingerprint, config.bands, config.stretch_key
        key = compute_fingerprint([self._model_fingerprint, *raster_state, rects])
        content = load_or_compute(
            self._cache_directory / f"crops-{key}",
            lambda: self._classify_rects(reader, rects).tobytes(),
        )
        return np.frombuffer(content, np.float32).reshape(-1, 2)

    def _classify_rects(self, reader: WindowReader, rects: Array) -> Array:
        """Read crops on this thread, while each of several devices runs on its own thread."""
        crop_batches = (
            [reader.read(rect).pixels for rect in batch_rects]
            for batch_rects in batched(rects.tolist(), self._batch_size, strict=False)
        )
        classify_batch = partial(self._classify_batch, value_range=reader.config.value_range)
        if self._device_count == 1:  # A worker thread would start a second OpenMP thread pool.
            return np.concatenate([classify_batch(crops) for crops in crop_batches])
        with ThreadPoolExecutor(self._device_count) as pool:
            results = pool.map(classify_batch, crop_batches, buffersize=2 * self._device_count)
            return np.concatenate(list(results))

    @torch.inference_mode()
    def _classify_batch(self, crops: list[Array], value_range: float) -> Array:
        """Classify bands x h x w crops of any sizes on an idle device. Return N x 2 float32."""
        device, runner = self._idle_runners.get()
        try:
            images = self._preprocess_crops(crops, value_range, device)
            probabilities = self._compute_probabilities(runner, images)
            top_two = probabilities.topk(min(2, probabilities.shape[1])).values
            margins = top_two[:, 0] - top_two[:, -1]
            ambiguous_rows = (margins < _AMBIGUITY_MARGIN).nonzero()[:, 0].tolist()
            if ambiguous_rows and runner.config.precision != "float32":
                if device not in self._float32_runners:
                    config = replace(runner.config, precision="float32")
                    self._float32_runners[device] = ModelRunner(self._model, config)
                probabilities[ambiguous_rows] = self._compute_probabilities(
                    self._float32_runners[device], images[ambiguous_rows]
                )
        finally:
            self._idle_runners.put((device, runner))
        scores, class_indices = probabilities.max(dim=1)
        return torch.stack([class_indices.float(), scores], dim=1).numpy()

    def _preprocess_crops(
        self, crops: list[Array], value_range: float, device: torch.device
    ) -> torch.Tensor:
        # The whole batch is copied to the device at once, in the raster's data type.
        buffer = torch.from_numpy(np.concatenate([crop.ravel() for crop in crops])).to(device)
        flat_crops = buffer.split([crop.size for crop in crops])
        return torch.stack(
            [
                self._model.crop_config.resize_crop(flat_crop.view(crop.shape), value_range)
                for flat_crop, crop in zip(flat_crops, crops, strict=True)
            ]
        )

    def _compute_probabilities(self, runner: ModelRunner, images: torch.Tensor) -> torch.Tensor:
        logits = runner(images)
        spec = self._model.spec
        if not (isinstance(logits, torch.Tensor) and logits.ndim in (1, 2)):
            raise ModelError(f"crop_model={spec.name} should return N x classes logits.")
        logits = logits.float().reshape(len(images), -1)
        class_count = max(logits.shape[1], 2)
        class_indices = set(normalize_label_dict(spec.label_dict))
        if logits.shape[1] == 1:  # The log odds of class 1 against class 0.
            logits = F.pad(logits, (1, 0))
            if class_indices == {0}:
                raise ModelError(
                    f"crop_model={spec.name} returns one logit, which is that of class 1 against "
                    "class 0, but its label_dict names only class 0. Name both classes."
                )
        if max(class_indices, default=0) >= class_count:
            raise ModelError(
                f"crop_model={spec.name} returns logits for classes 0 to {class_count - 1}, but "
                f"its label_dict has class {max(class_indices)}."
            )
        return logits.softmax(dim=1).cpu()
