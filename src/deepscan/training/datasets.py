"""Training datasets, which are indexed by a `SampleKey`, and the loader that batches them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np
import shapely
import torch
from numpy.random import Generator
from rasterio import Affine
from rasterio.features import rasterize
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset

from deepscan.geo.geometry import Array, compute_box_areas
from deepscan.models.accelerate.thread_groups import create_torch_thread_pool
from deepscan.models.base import TrainingBatch
from deepscan.models.classifier import CropConfig
from deepscan.models.preprocessing import resample_images
from deepscan.raster.decoder import RasterDecoder
from deepscan.raster.nodata import PixelRect
from deepscan.raster.read_config import ReadConfig
from deepscan.raster.reader import WindowReader
from deepscan.settings.training import TrainSettings
from deepscan.training import augment
from deepscan.training.data import POINT_BOX_SIZE, LabeledRaster
from deepscan.training.sampler import InfiniteSampler, SampleKey, WindowSampler

#: A box that the window's edge clips is kept if this fraction of its area is visible.
_MIN_VISIBLE_FRACTION = 0.3
#: The largest amount that is added to the log zoom of one axis and subtracted from the other's.
_MAX_LOG_STRETCH = 0.12
#: The most that each side of a classifier's box moves inward, as a fraction of the box's size.
_MAX_BOX_JITTER = 0.12
#: The range of a close-up's enlargement, in addition to `zoom`.
_CLOSEUP_ZOOM = (1.6, 2.8)
#: How often a window is sampled, at most, to find one that is not entirely nodata.
_MAX_WINDOW_ATTEMPTS = 8
#: The limit on decoded imagery in memory when `preload_images` is unset.
_DEFAULT_PRELOAD_BYTES = 2**30
#: A raster whose blocks have fewer rows than this is striped, or is decoded sequentially.
_MIN_TILE_HEIGHT = 64


class TrainingSample(NamedTuple):
    """One window or crop, with its N objects.

    Attributes:
        image: C x H x W floats in 0 to 1.
        boxes: N x 4 in the image's pixels. It is empty for a classifier.
        labels: N class indices.
        confidences: N values in 0 to 1.
        ignore_mask: H x W, true where a pixel must not be learned as background. It is empty for
            a classifier.
    """

    image: Tensor
    boxes: Tensor
    labels: Tensor
    confidences: Tensor
    ignore_mask: Tensor


def collate_samples(samples: Sequence[TrainingSample]) -> TrainingBatch:
    """Stack the images and masks of `samples`, and list their per-object tensors."""
    images, boxes, labels, confidences, ignore_masks = map(list, zip(*samples, strict=True))
    return TrainingBatch(torch.stack(images), boxes, labels, confidences, torch.stack(ignore_masks))


class TrainingDataset(Dataset[TrainingSample]):
    """Base of the training datasets. It keeps no file open, so it can be pickled for a rank.

    Attributes:
        object_indices: N x 2: each object's raster index, and its row in that raster's labels.
    """

    def __init__(self, rasters: Sequence[LabeledRaster], settings: TrainSettings) -> None:
        self.rasters = rasters
        self.settings = settings
        self.object_indices = np.array(
            [
                (raster_index, row)
                for raster_index, raster in enumerate(rasters)
                for row in range(len(raster.labels))
            ]
        )

    def __len__(self) -> int:
        return len(self.object_indices)

    def _select_rasters_to_preload(self, pixel_counts: Sequence[int]) -> list[int]:
        """Return the indices of the rasters to keep decoded, given the pixels that each needs."""
        free_bytes: float = _DEFAULT_PRELOAD_BYTES
        if self.settings.preload_images is not None:
            free_bytes = np.inf if self.settings.preload_images else 0
        configs = [raster.read_config for raster in self.rasters]
        is_tiled = [config.profile.block_size[1] >= _MIN_TILE_HEIGHT for config in configs]
        selected = []
        # Untiled rasters come first: each sample decodes them from the top, or in whole rows.
        for index in sorted(range(len(configs)), key=lambda index: is_tiled[index]):
            byte_count = pixel_counts[index] * configs[index].bytes_per_pixel
            if byte_count <= free_bytes:
                selected.append(index)
                free_bytes -= byte_count
        return selected


class DetectionDataset(TrainingDataset):
    """Augmented square windows for a detector, read directly from the rasters.

    An epoch has one window around each object. The fraction `background` of its windows are
    additional ones, placed uniformly by area.

    Args:
        rasters: The training rasters.
        settings: The run's settings.
        window_size: The side of a window, in the model's pixels.
        gsd: The model's meters per pixel, or `None` to keep each raster's resolution.
        as_points: Replace each object by a box of `POINT_BOX_SIZE` around its center.
    """

    def __init__(
        self,
        rasters: Sequence[LabeledRaster],
        settings: TrainSettings,
        window_size: int,
        gsd: float | None = None,
        as_points: bool = False,
    ) -> None:
        super().__init__(rasters, settings)
        self.window_size = window_size
        self.as_points = as_points
        #: For each raster, its pixels per model pixel in x and y.
        self._scales = [
            gsd / raster.pixel_size_m if gsd and raster.pixel_size_m is not None else np.ones(2)
            for raster in rasters
        ]
        self._window_sampler = WindowSampler(rasters, self.object_indices, self._scales, settings)
        #: Fine rasters are decimated as they are read, from overviews if they have any. As in
        #: prediction, a factor of two is left to the antialiasing filter.
        self._decimations = [
            int(max(1, min(scale.min() / max(1.95, settings.zoom[1]), raster.size.min())))
            for raster, scale in zip(rasters, self._scales, strict=True)
        ]
        self._decimated_sizes = [
            raster.size // decimation
            for raster, decimation in zip(rasters, self._decimations, strict=True)
        ]
        self._preloaded: dict[int, Array] = {}
        pixel_counts = [size.prod() for size in self._decimated_sizes]
        for index in self._select_rasters_to_preload(pixel_counts):
            width, height = (self._decimated_sizes[index] * self._decimations[index]).tolist()
            self._preloaded[index] = self._read_pixels(index, (0, 0, width, height))

    def __len__(self) -> int:
        return round(len(self.object_indices) / (1 - self.settings.background))

    def __getitem__(self, key: SampleKey) -> TrainingSample:
        rng, settings = key.create_rng(), self.settings
        image, boxes, labels, confidences, ignore_mask = self._sample_window(key.item_index, rng)
        image = self._augment_colors(image, boxes, rng)
        # The mask goes through the geometric augmentations as an extra channel.
        channels = torch.cat([image, ignore_mask[None]])
        if settings.flips:
            channels, boxes = augment.flip_randomly(channels, boxes, rng)
        if settings.rotate and rng.random() < settings.rotate:
            channels, boxes = augment.rotate_randomly(channels, boxes, rng)
            boxes, is_visible = self._clip_boxes(boxes.numpy(), np.full(2, self.window_size))
            labels, confidences = labels[is_visible], confidences[is_visible]
        return TrainingSample(channels[:-1], boxes, labels, confidences, channels[-1] > 0.5)

    def _augment_colors(self, image: Tensor, boxes: Tensor, rng: Generator) -> Tensor:
        """Apply the augmentations that move no box."""
        settings = self.settings
        is_nodata = image.amax(dim=0) == 0
        if rng.random() < settings.undergrowth:
            object_index = int(rng.integers(len(self.object_indices)))
            canopy = self._sample_window(object_index, rng).image
            image = augment.add_shrubs(image, boxes, canopy, rng)
        if rng.random() < settings.undergrowth and len(image) == 3:
            image = augment.add_grass(image, boxes, rng)
        image = augment.apply_color_jitter(image, settings.colour_jitter, rng)
        if settings.degrade:
            image = augment.apply_degradations(image, settings.degrade, rng)
        # Nodata is black in prediction, whatever the colors around it.
        return image.masked_fill(is_nodata, 0)

    def _sample_window(self, item_index: int, rng: Generator) -> TrainingSample:
        """Read a randomly placed and zoomed window, resample it, and pad it to `window_size`."""
        for _ in range(_MAX_WINDOW_ATTEMPTS):
            raster_index, rect, output_size = self._sample_rect(item_index, rng)
            pixels = self._read_pixels(raster_index, rect)
            if pixels.any():
                break
        raster = self.rasters[raster_index]
        width, height = output_size.tolist()
        zoom = output_size / np.subtract(rect[2:], rect[:2])
        (image,) = resample_images(
            torch.tensor(pixels)[None],
            raster.read_config.value_range,
            (height, width),
            1 / zoom.max(),
        )
        image = F.pad(image, (0, self.window_size - width, 0, self.window_size - height))

        bounds = raster.bounds
        intersects = ((bounds[:, :2] <= rect[2:]) & (bounds[:, 2:] >= rect[:2])).all(axis=1)
        window_boxes = (bounds[intersects] - np.tile(rect[:2], 2)) * np.tile(zoom, 2)
        boxes, is_visible = self._clip_boxes(window_boxes, output_size)
        rows = np.flatnonzero(intersects)[is_visible]
        confidences = np.ones(len(rows)) if raster.confidences is None else raster.confidences[rows]
        return TrainingSample(
            image,
            boxes,
            torch.from_numpy(raster.labels[rows]),
            torch.from_numpy(confidences).float(),
            self._rasterize_region(raster.ignored_geometry, rect, zoom),
        )

    def _sample_rect(self, item_index: int, rng: Generator) -> tuple[int, PixelRect, Array]:
        """Return a raster index, a rectangle in its pixels, and the size to resample that to."""
        settings = self.settings
        raster_index, location = self._window_sampler.sample_location(item_index, rng)
        log_zoom = rng.uniform(*np.log(settings.zoom))
        if settings.closeups and rng.random() < settings.closeups:
            log_zoom += rng.uniform(*np.log(_CLOSEUP_ZOOM))
        log_stretch = min(_MAX_LOG_STRETCH, np.ptp(np.log(settings.zoom))) * rng.uniform(-1, 1)
        zoom = np.exp([log_zoom + log_stretch, log_zoom - log_stretch])

        # These sizes and offsets are in decimated pixels.
        scale, decimation = self._scales[raster_index], self._decimations[raster_index]
        raster_size = self._decimated_sizes[raster_index]
        requested_size = (self.window_size * scale / zoom / decimation).round()
        read_size = np.clip(requested_size, 1, raster_size).astype(int)
        origin = location / decimation - rng.uniform(0.1, 0.9, 2) * read_size
        origin = np.clip(origin, 0, raster_size - read_size).round().astype(int)
        x0, y0 = (origin * decimation).tolist()
        x1, y1 = ((origin + read_size) * decimation).tolist()

        # A small raster is enlarged to fill the window as far as `zoom` allows, and then padded.
        max_zoom = max(settings.zoom[1], np.exp(log_zoom))
        max_size = (read_size * decimation / scale * max_zoom).round().clip(1, self.window_size)
        output_size = np.where(read_size < requested_size, max_size, self.window_size)
        return int(raster_index), (x0, y0, x1, y1), output_size.astype(int)

    def _clip_boxes(self, boxes: Array, size: Array) -> tuple[Tensor, Array]:
        """Return the target boxes of an image of `size`, and a mask of which `boxes` they are."""
        if self.as_points:
            centers = (boxes[:, :2] + boxes[:, 2:]) / 2
            is_visible = ((centers >= 0) & (centers <= size)).all(axis=1)
            boxes = np.hstack([centers - POINT_BOX_SIZE / 2, centers + POINT_BOX_SIZE / 2])
        else:
            # The cap keeps an object that is far larger than the window, and never mostly visible.
            full_areas = np.minimum(compute_box_areas(boxes), self.window_size**2)
            boxes = boxes.clip(0, np.tile(size, 2))
            sides = boxes[:, 2:] - boxes[:, :2]
            has_enough_area = sides.prod(axis=1) > _MIN_VISIBLE_FRACTION * full_areas
            is_visible = has_enough_area & (sides >= 1).all(axis=1)
        return torch.from_numpy(boxes[is_visible]).float(), is_visible

    def _rasterize_region(
        self, region: shapely.Geometry | None, rect: PixelRect, zoom: Array
    ) -> Tensor:
        """Return which pixels of the window at `rect` lie in `region`, given in raster pixels."""
        mask = np.zeros((self.window_size, self.window_size), np.uint8)
        if region is not None:
            clipped = shapely.clip_by_rect(region, *rect)
            if not clipped.is_empty:
                window_to_raster = Affine(1 / zoom[0], 0, rect[0], 0, 1 / zoom[1], rect[1])
                rasterize([clipped], out=mask, transform=window_to_raster)
        return torch.from_numpy(mask).bool()

    def _read_pixels(self, raster_index: int, rect: PixelRect) -> Array:
        """Return the decimated pixels of `rect`, which is in full-resolution pixels."""
        decimation = self._decimations[raster_index]
        if raster_index in self._preloaded:
            x0, y0, x1, y1 = (edge // decimation for edge in rect)
            return self._preloaded[raster_index][:, y0:y1, x0:x1]
        return _decode_pixels(self.rasters[raster_index].read_config, rect, decimation)


class ClassificationDataset(TrainingDataset):
    """An augmented crop of each labeled object, extracted and resized as in prediction."""

    def __init__(
        self, rasters: Sequence[LabeledRaster], settings: TrainSettings, crop_config: CropConfig
    ) -> None:
        super().__init__(rasters, settings)
        self.crop_config = crop_config
        self._rects = [crop_config.compute_rects(raster.bounds, *raster.size) for raster in rasters]
        self._preloaded: dict[tuple[int, int], Array] = {}
        pixel_counts = [compute_box_areas(rects).sum() for rects in self._rects]
        for raster_index in self._select_rasters_to_preload(pixel_counts):
            rects = self._rects[raster_index]
            with WindowReader(rasters[raster_index].read_config) as reader:
                for row in np.argsort(
                    rects[:, 1]
                ).tolist():  # Top to bottom, as the file is stored.
                    rect = tuple(rects[row].tolist())
                    self._preloaded[raster_index, row] = reader.read(rect).pixels

    def __getitem__(self, key: SampleKey) -> TrainingSample:
        rng = key.create_rng()
        raster_index, row = self.object_indices[key.item_index].tolist()
        raster = self.rasters[raster_index]
        pixels = torch.from_numpy(self._read_pixels(raster_index, row)).float()
        # Jitter the box, because a detected box never equals the labeled one.
        height, width = pixels.shape[1:]
        margins = rng.uniform(0, _MAX_BOX_JITTER, (2, 2)) * (height, width)
        (top, left), (bottom, right) = margins.astype(int)
        pixels = pixels[:, top : height - bottom, left : width - right]
        no_boxes = torch.empty(0, 4)
        if self.settings.flips:
            pixels, _ = augment.flip_randomly(pixels, no_boxes, rng)
        image = self.crop_config.resize_crop(pixels, raster.read_config.value_range)
        image = augment.apply_color_jitter(image, self.settings.colour_jitter, rng)
        label = torch.tensor(raster.labels[row : row + 1])
        return TrainingSample(image, no_boxes, label, torch.ones(1), torch.empty(0, 0))

    def _read_pixels(self, raster_index: int, row: int) -> Array:
        if (raster_index, row) in self._preloaded:
            return self._preloaded[raster_index, row]
        rect = tuple(self._rects[raster_index][row].tolist())
        return _decode_pixels(self.rasters[raster_index].read_config, rect)


def _decode_pixels(config: ReadConfig, rect: PixelRect, decimation: int = 1) -> Array:
    """Decode `rect` relative to the black point, without the chunk cache of a `WindowReader`."""
    with RasterDecoder(config, decimation) as decoder:
        return config.subtract_black_point(decoder.decode(rect)).pixels


@dataclass(frozen=True)
class BatchLoader:
    """Yields the batches of `sampler` in order, prefetched by `worker_count` threads, if any.

    A `DataLoader`'s processes would each need a copy of the imagery, and on Windows and macOS they
    would run the caller's script again.
    """

    dataset: TrainingDataset
    sampler: InfiniteSampler
    batch_size: int
    worker_count: int

    def __iter__(self) -> Iterator[TrainingBatch]:
        key_batches = batched(self.sampler, self.batch_size, strict=False)
        if not self.worker_count:
            yield from map(self._load_batch, key_batches)
            return
        with create_torch_thread_pool(self.worker_count, threads_per_worker=1) as pool:
            yield from pool.map(self._load_batch, key_batches, buffersize=self.worker_count)

    def _load_batch(self, keys: Sequence[SampleKey]) -> TrainingBatch:
        return collate_samples([self.dataset[key] for key in keys])
