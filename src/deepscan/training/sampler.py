"""Deterministic sampling: the order of the samples, and the locations of a detector's windows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely
from numpy.random import Generator
from torch.utils.data import Sampler

from deepscan.errors import SettingsError
from deepscan.geo.geometry import Array
from deepscan.settings.training import TrainSettings
from deepscan.training.data import LabeledRaster

#: Entries of a seed sequence that keep the two uses of random numbers independent.
_SHUFFLE_STREAM, _AUGMENT_STREAM = 0, 1


class SampleKey(NamedTuple):
    """The index of a training dataset. It fully determines one augmented sample.

    Attributes:
        item_index: The dataset item, from 0 to the dataset's length.
        seed: The run's seed.
        position: The sample's index in the sequence that all ranks share.
    """

    item_index: int
    seed: int
    position: int

    def create_rng(self) -> Generator:
        """Create the sample's random generator, the same in any worker and after a resume."""
        return np.random.default_rng([self.seed, _AUGMENT_STREAM, self.position])


@dataclass(frozen=True)
class InfiniteSampler(Sampler[SampleKey]):
    """Yields keys without end, with a new permutation of the items for each epoch.

    All ranks share one sequence, of which each takes every `world_size`th position. A position
    alone determines its sample, so `start` is the only state that a resumed run needs.

    Attributes:
        size: The number of items in an epoch.
        seed: The run's seed.
        rank: This process's rank.
        world_size: The number of ranks.
        start: The number of samples that all ranks together have already consumed.
    """

    size: int
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    start: int = 0

    def __iter__(self) -> Iterator[SampleKey]:
        shuffled_epoch = -1
        for position in count(self.start + self.rank, self.world_size):
            epoch, offset = divmod(position, self.size)
            if epoch != shuffled_epoch:
                rng = np.random.default_rng([self.seed, _SHUFFLE_STREAM, epoch])
                permutation = rng.permutation(self.size)
                shuffled_epoch = epoch
            yield SampleKey(int(permutation[offset]), self.seed, position)


class WindowSampler:
    """Samples the point that a window must contain: an object's center, or any labeled location.

    All objects are equally probable, unless `source_column` balances the windows between sources.

    Args:
        rasters: The training rasters.
        object_indices: N x 2: each object's raster index, and its row in that raster's labels.
        scales: For each raster, its pixels per model pixel in x and y.
        settings: The run's settings.

    Raises:
        SettingsError: `source_weights` names an unknown source, or all its weights are 0.
    """

    def __init__(
        self,
        rasters: Sequence[LabeledRaster],
        object_indices: Array,
        scales: Sequence[Array],
        settings: TrainSettings,
    ) -> None:
        self._rasters = rasters
        self._object_indices = object_indices
        self._balances_sources = bool(settings.source_column)
        self._labeled_regions = [_compute_labeled_region(raster) for raster in rasters]
        if self._balances_sources:
            weights = _compute_source_weights(rasters, settings)
        else:
            weights = self._compute_labeled_areas(scales)
        self._raster_probabilities = weights / sum(weights) if weights.any() else None
        #: By raster index: the T x 3 x 2 triangles of its labeled region, and their area fractions.
        self._triangulations: dict[int, tuple[Array, Array]] = {}

    def sample_location(self, item_index: int, rng: Generator) -> tuple[int, Array]:
        """Return a raster index, and x and y in that raster's pixels.

        An `item_index` below the number of objects gives an object, and any other a random point.
        """
        is_object_item = item_index < len(self._object_indices)
        if is_object_item and not self._balances_sources:
            raster_index, row = self._object_indices[item_index]
        else:
            raster_index = rng.choice(len(self._rasters), p=self._raster_probabilities)
            object_count = len(self._rasters[raster_index].bounds)
            if not (is_object_item and object_count):
                return raster_index, self._sample_labeled_point(raster_index, rng)
            row = rng.integers(object_count)
        return raster_index, self._rasters[raster_index].bounds[row].reshape(2, 2).mean(axis=0)

    def _compute_labeled_areas(self, scales: Sequence[Array]) -> Array:
        """Return each raster's labeled area, in the model's pixels."""
        areas = []
        for raster, scale, region in zip(self._rasters, scales, self._labeled_regions, strict=True):
            if region is None:
                areas.append((raster.size / scale).prod())
            else:
                areas.append(shapely.area(region) / scale.prod())
        return np.array(areas)

    def _sample_labeled_point(self, raster_index: int, rng: Generator) -> Array:
        """Return x and y, uniformly distributed over the raster's labeled region."""
        region = self._labeled_regions[raster_index]
        if region is None or region.is_empty:
            return rng.random(2) * self._rasters[raster_index].size
        # Rejection sampling would seldom hit a few plots in a large mosaic.
        if raster_index not in self._triangulations:
            triangles = shapely.get_parts(shapely.constrained_delaunay_triangles(region))
            vertices = shapely.get_coordinates(triangles).reshape(-1, 4, 2)[:, :3]
            areas = shapely.area(triangles)
            self._triangulations[raster_index] = vertices, areas / areas.sum()
        vertices, probabilities = self._triangulations[raster_index]
        barycentric_weights = rng.dirichlet(np.ones(3))
        return barycentric_weights @ rng.choice(vertices, p=probabilities)


def _compute_labeled_region(raster: LabeledRaster) -> shapely.Geometry | None:
    """Return the part of the raster that is not ignored, or `None` if nothing is ignored."""
    if raster.ignored_geometry is None:
        return None
    return shapely.difference(shapely.box(0, 0, *raster.size), raster.ignored_geometry)


def _compute_source_weights(rasters: Sequence[LabeledRaster], settings: TrainSettings) -> Array:
    """Divide each source's weight among its rasters, by the square root of their object counts."""
    sources = pd.Series([raster.source_name for raster in rasters])
    source_weights = settings.source_weights or {}
    if unknown_sources := sorted(source_weights.keys() - set(sources)):
        raise SettingsError(
            f"source_weights names {', '.join(unknown_sources)}, which no training image has as "
            f"its {settings.source_column}. There are {', '.join(sources.unique()[:20])}."
        )
    root_counts = pd.Series(np.sqrt([1 + len(raster.labels) for raster in rasters]))
    source_totals = root_counts.groupby(sources).transform("sum")
    raster_weights = sources.map(source_weights).fillna(1) * root_counts / source_totals
    if not raster_weights.any():
        raise SettingsError("source_weights gives every source a weight of 0. Raise at least one.")
    return raster_weights.to_numpy(float)
