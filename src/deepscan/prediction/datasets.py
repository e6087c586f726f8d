"""Datasets for prediction. They share one grid and one reader, and differ in what they cache."""

import math
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import groupby
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from deepscan.errors import SettingsError
from deepscan.geo.geometry import Array
from deepscan.geo.grid import WindowSpan, shard_spans
from deepscan.models.devices import choose_batch_size, choose_worker_count
from deepscan.prediction.plan import Plan, build_plan, resolve_path_or_image
from deepscan.prediction.prefetch import Window, WindowPrefetcher
from deepscan.settings.base import RasterLike, add_settings_signature
from deepscan.settings.prediction import PredictSettings

#: `dataloader_strategy=auto` caches whole images only up to this decoded size, to bound memory.
SMALL_IMAGE_BYTES = 32 * 2**20
MAX_CACHED_IMAGE_BYTES = 16 * 2**30
#: In decoded pixels, which for fine imagery far outnumber those of the model's input.
_MAX_BATCH_BYTES = 128 * 2**20
#: A batch is yielded once it has this many skipped windows, even if it has no pixels.
_MAX_SKIPPED_PER_BATCH = 256


class Batch(NamedTuple):
    """A batch of windows, grouped by raster.

    Attributes:
        stacks: For each raster, n x bands x h x w decoded pixels in the raster's data type.
        windows: For each stack, its n windows.
        skipped: The windows that are unreadable or entirely nodata, which are not predicted.
    """

    stacks: list[Tensor]
    windows: list[list[Window]]
    skipped: list[Window]


class PredictionDataset(IterableDataset[Batch]):
    """Base of the datasets. It yields each `Batch` in plan order, prefetched by threads.

    It batches by itself, so a `DataLoader` around it needs `batch_size=None`. Under
    `torch.distributed`, and in `DataLoader` workers, each process gets a contiguous shard.
    """

    #: Whether a whole image is decoded at once and kept until its last window.
    caches_images: ClassVar[bool] = False
    #: Whether a batch may hold windows of several images.
    mixes_images: ClassVar[bool] = True

    @add_settings_signature(PredictSettings)
    def __init__(
        self,
        path: RasterLike | None = None,
        image: RasterLike | None = None,
        *,
        segmentation: bool = False,
        **settings: Any,
    ) -> None:
        """Load the model and lay out the windows of the input rasters.

        Args:
            path: The rasters, as for `predict_tile`.
            image: Images in memory, as for `predict_tile`. Pass either `path` or `image`.
            segmentation: Whether the model returns class maps, for a `.tif` output.

        Raises:
            SettingsError: A setting is invalid, or an image exceeds the 16 GB that `SingleImage`
                and `MultiImage` can cache.
            InputError: An input is missing, or no raster is usable.
            ModelError: The model cannot be loaded.
        """
        parsed_settings = PredictSettings.parse(settings)
        plan = build_plan(resolve_path_or_image(path, image), parsed_settings, segmentation)
        self._initialize(plan, None)

    @classmethod
    def from_plan(cls, plan: Plan, spans: list[WindowSpan] | None = None) -> Self:
        """Create a dataset of the windows `spans`, or by default of this rank's shard of `plan`."""
        dataset = cls.__new__(cls)
        dataset._initialize(plan, spans)
        return dataset

    def _initialize(self, plan: Plan, spans: list[WindowSpan] | None) -> None:
        self.plan, self._spans = plan, spans
        if not self.caches_images:
            return
        for raster in plan.rasters:
            if raster.decoded_bytes > MAX_CACHED_IMAGE_BYTES:
                raise SettingsError(
                    f"{raster.profile.source} is {raster.decoded_bytes / 2**30:,.0f} GB decoded, "
                    f"over the limit of {MAX_CACHED_IMAGE_BYTES // 2**30} GB for an image in "
                    "memory. Use dataloader_strategy=window."
                )

    @contextmanager
    def override_spans(self, spans: list[WindowSpan]) -> Iterator[None]:
        """Restrict the dataset to `spans` inside the block, as when a run is resumed."""
        previous_spans, self._spans = self._spans, spans
        try:
            yield
        finally:
            self._spans = previous_spans

    def get_rank_spans(self) -> list[WindowSpan]:
        """Return the windows that this rank predicts."""
        if self._spans is not None:
            return self._spans
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
            return shard_spans(self.plan.spans, rank, world_size)
        return self.plan.spans

    def __iter__(self) -> Iterator[Batch]:
        return self.iter_batches(torch.device("cpu"))

    def iter_batches(self, device: torch.device) -> Iterator[Batch]:
        """Yield batches in host memory, sized for `device` and, for CUDA, pinned."""
        spans = self.get_rank_spans()
        if worker := get_worker_info():
            spans = shard_spans(spans, worker.id, worker.num_workers)
        batch_size = self.plan.settings.batch_size or self._choose_batch_size(device)
        pin_memory = device.type == "cuda" and self.plan.settings.pin_memory is not False
        prefetcher = WindowPrefetcher(
            self.plan.rasters, self._choose_worker_count(), self.caches_images, self.mixes_images
        )
        loaded: list[tuple[Window, Array]] = []
        skipped: list[Window] = []

        def flush_batch() -> Batch:
            batch = _collate_batch(loaded, skipped, pin_memory)
            loaded.clear()
            skipped.clear()
            return batch

        with closing(prefetcher.iter_windows(spans, batch_size)) as windows:
            for window, pixels in windows:
                starts_image = loaded and loaded[0][0].raster_index != window.raster_index
                if starts_image and not self.mixes_images:
                    yield flush_batch()
                if pixels is None:
                    skipped.append(window)
                else:
                    loaded.append((window, pixels))
                if len(loaded) == batch_size or len(skipped) == _MAX_SKIPPED_PER_BATCH:
                    yield flush_batch()
            if loaded or skipped:
                yield flush_batch()

    def _choose_worker_count(self) -> int:
        requested = self.plan.settings.workers
        worker_count = choose_worker_count() if requested is None else requested
        if any(raster.profile.source.is_remote for raster in self.plan.rasters):
            # The main thread could not handle a signal while it was blocked on a server.
            return max(worker_count, 1)
        # Local decoding is CPU-bound, so more threads would only contend for the cores.
        return min(worker_count, 2 * (os.process_cpu_count() or 1))

    def _choose_batch_size(self, device: torch.device) -> int:
        rasters = self.plan.rasters
        input_pixel_count = max(math.prod(raster.padded_size) for raster in rasters)
        max_batch_size = max(1, _MAX_BATCH_BYTES // max(raster.window_bytes for raster in rasters))
        return min(
            max_batch_size, choose_batch_size(device, self.plan.model.spec, input_pixel_count)
        )


def _collate_batch(
    loaded: list[tuple[Window, Array]], skipped: list[Window], pin_memory: bool
) -> Batch:
    batch = Batch(stacks=[], windows=[], skipped=list(skipped))
    for _, group in groupby(loaded, lambda item: item[0].raster_index):
        windows, arrays = zip(*group, strict=True)
        dtype = getattr(torch, arrays[0].dtype.name)
        stack = torch.empty((len(arrays), *arrays[0].shape), dtype=dtype, pin_memory=pin_memory)
        np.stack(arrays, out=stack.numpy())
        batch.stacks.append(stack)
        batch.windows.append(list(windows))
    return batch


class SingleImage(PredictionDataset):
    """A dataset that caches one decoded image at a time, as `dataloader_strategy=single` does.

    Pass it to `PredictionModule`. It yields whole batches, each from one image, so a `DataLoader`
    around it needs `batch_size=None`. Ranks and `DataLoader` workers each get a shard.
    """

    caches_images = True
    mixes_images = False


class MultiImage(PredictionDataset):
    """A dataset that caches several decoded images, as `dataloader_strategy=batch` does.

    Pass it to `PredictionModule`. It yields whole batches, filled across images, so a `DataLoader`
    around it needs `batch_size=None`. Ranks and `DataLoader` workers each get a shard.
    """

    caches_images = True


class TiledRaster(PredictionDataset):
    """A dataset for rasters of any size, as `dataloader_strategy=window` uses.

    It caches only the blocks under the next few windows. Pass it to `PredictionModule`. It yields
    whole batches, so a `DataLoader` around it needs `batch_size=None`. Ranks and `DataLoader`
    workers each get a shard.
    """


_DATASET_BY_STRATEGY: dict[str, type[PredictionDataset]] = {
    "single": SingleImage,
    "batch": MultiImage,
    "window": TiledRaster,
}


def create_dataset(plan: Plan, spans: list[WindowSpan]) -> PredictionDataset:
    """Create the dataset that `dataloader_strategy` names. `auto` chooses by image size."""
    strategy = plan.settings.dataloader_strategy
    if strategy == "auto":
        can_cache_all = all(
            raster.decoded_bytes <= SMALL_IMAGE_BYTES and raster.selection is None
            for raster in plan.rasters
        )
        if not can_cache_all:
            strategy = "window"
        elif len(plan.rasters) == 1:
            strategy = "single"
        else:
            strategy = "batch"
    return _DATASET_BY_STRATEGY[strategy].from_plan(plan, spans)
