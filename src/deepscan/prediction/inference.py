"""Inference: the Lightning module that preprocesses a batch, runs the model and postprocesses."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, count, groupby
from typing import NamedTuple

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torch.nn import functional as F

from deepscan.errors import ModelError
from deepscan.models.base import InferenceConfig
from deepscan.models.devices import is_out_of_memory, list_available_devices, validate_device
from deepscan.models.runner import ModelRunner, get_runner
from deepscan.prediction.checkpoint import WindowResults
from deepscan.prediction.datasets import Batch, PredictionDataset
from deepscan.prediction.postprocess import (
    build_class_scores,
    get_segmentation_scores,
    parse_detections,
    transform_detections,
)
from deepscan.prediction.prefetch import Window

logger = logging.getLogger(__name__)


class _WindowStack(NamedTuple):
    """N x bands x h x w pixels, and their N windows."""

    pixels: Tensor
    windows: list[Window]


class PredictionModule(LightningModule):
    """A Lightning module that runs a dataset's model over its windows.

    Use it as `Trainer(callbacks=[PartWriter(output)]).predict(PredictionModule(dataset))`. The
    results go to the `PartWriter`, and `predict` returns nothing. If the device runs out of memory,
    the module continues with smaller batches.

    Args:
        dataset: A `SingleImage`, `MultiImage` or `TiledRaster`, which holds the model and settings.
    """

    def __init__(self, dataset: PredictionDataset) -> None:
        super().__init__()
        self.dataset, self.plan = dataset, dataset.plan
        # Not a submodule, so that Lightning neither broadcasts nor moves the weights.
        self._runner: ModelRunner | None = None
        #: Unlimited until the device runs out of memory.
        self._max_batch_size = 2**30

    def setup(self, stage: str) -> None:
        validate_device(self.trainer.strategy.root_device, allow_cpu_fallback=False)
        self.trainer.predict_loop.return_predictions = False  # They would accumulate in memory.

    def predict_dataloader(self) -> Iterable[Batch]:
        device = self.trainer.strategy.root_device
        batches = self.dataset.iter_batches(device)
        return _prefetch_to_gpu(batches, device) if device.type == "cuda" else batches

    def transfer_batch_to_device(
        self, batch: Batch, device: torch.device, dataloader_idx: int
    ) -> Batch:
        return batch._replace(stacks=[stack.to(device) for stack in batch.stacks])

    def predict_step(self, batch: Batch, *_: object) -> list[WindowResults]:
        """Return the results of every window in `batch`, grouped by raster, in raster pixels."""
        results = [
            WindowResults(list(windows))
            for _, windows in groupby(batch.skipped, lambda window: window.raster_index)
        ]
        # Stacks with the same preprocessing are concatenated before they are converted to floats.
        stacks = map(_WindowStack, batch.stacks, batch.windows, strict=True)
        inputs = (
            self._preprocess(_concatenate_stacks(group))
            for _, group in groupby(stacks, self._get_preprocessing_key)
        )
        for _shape, group in groupby(inputs, lambda stack: stack.pixels.shape[1:]):
            results += self._predict_images(*_concatenate_stacks(group))
        return results

    def _get_preprocessing_key(self, stack: _WindowStack) -> object:
        raster = self.plan.rasters[stack.windows[0].raster_index]
        sizes = stack.pixels.shape[1:], raster.input_size, raster.padded_size
        return stack.pixels.dtype, raster.read_config.value_range, raster.scale, sizes

    def _preprocess(self, stack: _WindowStack) -> _WindowStack:
        """Scale, resample and pad decoded pixels to the model's input."""
        raster = self.plan.rasters[stack.windows[0].raster_index]
        images = raster.resample(stack.pixels)
        width, height = raster.input_size
        padded_width, padded_height = raster.padded_size
        if (width, height) != raster.padded_size:
            images = F.pad(images, (0, padded_width - width, 0, padded_height - height))
        return _WindowStack(images, stack.windows)

    def _predict_images(self, images: Tensor, windows: list[Window]) -> list[WindowResults]:
        """Predict preprocessed images, halving the batch size each time that memory runs out."""
        if len(images) <= self._max_batch_size:
            try:
                outputs, precision = self._run_model(images)
                results = self._postprocess(outputs, images.shape[2:], windows)
                return [result._replace(precision=precision) for result in results]
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if len(images) == 1:
                    raise ModelError(
                        "One window does not fit in memory. Lower patch_size."
                    ) from error
            self._max_batch_size = len(images) // 2
            logger.warning("Out of memory; continuing with batches of %d.", self._max_batch_size)
        results, batch_size = [], self._max_batch_size
        for start in range(0, len(images), batch_size):
            stop = start + batch_size
            results += self._predict_images(images[start:stop], windows[start:stop])
        return results

    def _run_model(self, images: Tensor) -> tuple[object, str]:
        """Apply `transform` and the model. Return the outputs, and the precision that was used."""
        transform = self.plan.settings.transform
        try:
            if transform:
                expected_shape = images.shape[2:]
                images = transform(images.clone())
                if images.shape[2:] != expected_shape:
                    raise ModelError("transform changed the size of the windows. Use gsd for that.")
            if self._runner is None:
                self._runner = get_runner(self.plan.model, self._build_inference_config())
            outputs = self._runner(images)
            return outputs, self._runner.config.precision
        except StopIteration as error:  # Lightning would treat it as the end of the data.
            raise ModelError("The model raised StopIteration.") from error

    def _build_inference_config(self) -> InferenceConfig:
        """Return the plan's configuration, in float32 if it was planned for another device type."""
        config = self.plan.build_inference_config(self.device)
        planned_device = list_available_devices(self.plan.settings)[0]
        if self.device.type != planned_device.type:
            return replace(config, precision="float32")
        return config

    def _postprocess(
        self, outputs: object, padded_shape: Sequence[int], windows: list[Window]
    ) -> list[WindowResults]:
        """Split a batch's outputs by raster, and convert them to raster pixels."""
        plan, scores = self.plan, get_segmentation_scores(outputs)
        if plan.is_segmentation and scores is None:
            raise ModelError("The model finds objects, so write a .gpkg, not a .tif.")
        if scores is not None and not plan.is_segmentation:
            raise ModelError(
                "The model returns a class for each pixel. Write a .tif, with predict_to_file."
            )
        if scores is None:
            batch_detections = parse_detections(outputs, len(windows), plan.score_tiers[-1])
        results, start = [], 0
        for raster_index, group in groupby(windows, lambda window: window.raster_index):
            raster, raster_windows = plan.rasters[raster_index], list(group)
            stop = start + len(raster_windows)
            # Results stay in memory until the next checkpoint, so they must not retain the masks.
            finished_windows = [replace(window, nodata_mask=None) for window in raster_windows]
            if scores is None:
                rows = slice(*np.searchsorted(batch_detections.window_indices, [start, stop]))
                detections = batch_detections[rows]
                detections = replace(detections, window_indices=detections.window_indices - start)
                detections = transform_detections(detections, raster, raster_windows)
                results.append(WindowResults(finished_windows, detections))
            else:
                keep_all_scores = plan.settings.probabilities
                class_scores = build_class_scores(
                    scores[start:stop], padded_shape, raster, raster_windows, keep_all_scores
                )
                results.append(WindowResults(finished_windows, class_scores=class_scores))
            start = stop
        return results


def _concatenate_stacks(stacks: Iterable[_WindowStack]) -> _WindowStack:
    tensors, window_lists = zip(*stacks, strict=True)
    if len(tensors) == 1:
        pixels = tensors[0]
    elif tensors[0].is_cpu:  # As in `to_model_input`, NumPy avoids waking torch's thread pool.
        pixels = torch.from_numpy(np.concatenate([tensor.numpy() for tensor in tensors]))
    else:
        pixels = torch.cat(tensors)
    return _WindowStack(pixels, list(chain.from_iterable(window_lists)))


def _prefetch_to_gpu(batches: Iterator[Batch], device: torch.device) -> Iterator[Batch]:
    """Yield `batches` on `device`, copying the next on a separate thread and CUDA stream."""
    copy_stream = torch.cuda.Stream(device)

    def upload_next_batch(_: int) -> Batch | None:
        # The iterator advances here, so that collating and pinning also overlap the model.
        with torch.cuda.device(device), torch.cuda.stream(copy_stream):
            batch = next(batches, None)
            if batch is None:
                return None
            stacks = [stack.to(device, non_blocking=True) for stack in batch.stacks]
            copy_stream.synchronize()
        return batch._replace(stacks=stacks)

    with ThreadPoolExecutor(1, "deepscan-upload") as executor:
        for batch in executor.map(upload_next_batch, count(), buffersize=1):
            if batch is None:
                return
            for stack in batch.stacks:
                stack.record_stream(torch.cuda.current_stream(device))
            yield batch
