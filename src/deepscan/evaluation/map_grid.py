"""A pixel grid on the map that replaces missing rasters, so that evaluation needs none."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self, override

import geopandas as gpd
import numpy as np
import shapely
from affine import Affine

from deepscan.annotations.annotation_set import AnnotationSet
from deepscan.geo.crs import reproject_frame, select_metric_crs
from deepscan.io.image_paths import match_image_paths
from deepscan.io.image_resolver import ImageResolver
from deepscan.io.sidecar import JsonObject
from deepscan.raster.coordinates import transform_to_map
from deepscan.raster.profile import RasterProfile
from deepscan.raster.sources import RasterSource
from deepscan.results.reader import Predictions

#: The name of the only image if the rows cannot be paired by their own image names.
_MAP_IMAGE_NAME = "map"
_PIXEL_SIZE_M = 0.01
#: The grid extends this far beyond the objects, to contain the plots that have none.
_MARGIN_M = 10_000


class MapGridResolver(ImageResolver):
    """Resolves every image name to one metric grid, which has no pixel values.

    Args:
        frames: Frames with a CRS. The grid contains all their geometry.
    """

    def __init__(self, frames: Sequence[gpd.GeoDataFrame]) -> None:
        super().__init__()
        site_frame = next((frame for frame in frames if len(frame)), frames[0])
        site = next(iter(site_frame.geometry), shapely.Point(0, 0))
        crs = select_metric_crs(site_frame.crs.to_wkt(), site)
        corners = np.vstack([reproject_frame(frame, crs).total_bounds for frame in frames])
        corners = corners[np.isfinite(corners).all(axis=1)].reshape(-1, 2)
        if not len(corners):
            corners = np.zeros((1, 2))
        minima, maxima = corners.min(axis=0) - _MARGIN_M, corners.max(axis=0) + _MARGIN_M
        width, height = ((maxima - minima) / _PIXEL_SIZE_M).astype(int).tolist()
        transform = Affine(_PIXEL_SIZE_M, 0, minima[0], 0, -_PIXEL_SIZE_M, maxima[1])
        self._grid = RasterProfile(
            RasterSource(_MAP_IMAGE_NAME), width, height, 0, "uint8", (), transform, crs
        )

    @override
    def has_image(self, path: str) -> bool:
        return bool(path)

    @override
    def get_profile(self, path: str) -> RasterProfile:
        return self._profiles.setdefault(path, replace(self._grid, source=RasterSource(path)))

    @override
    def with_images(self, paths: Sequence[str]) -> Self:
        resolver = copy.copy(self)
        resolver.explicit_sources = {path: RasterSource(path) for path in paths}
        resolver.single_image = _MAP_IMAGE_NAME if list(paths) == [_MAP_IMAGE_NAME] else None
        return resolver

    @override
    def resolve_paths(
        self,
        names: Iterable[str],
        file: Path | None,
        records: Mapping[str, JsonObject] | None = None,
        original_directory: Path | None = None,
    ) -> dict[str, str]:
        paths = {name: name for name in names if name}
        return paths | match_image_paths(list(paths), list(self.explicit_sources))

    def convert_to_map(self, frame: gpd.GeoDataFrame) -> gpd.GeoDataFrame:
        """Return `frame` with its geometry converted from the grid's pixels to the grid's CRS."""
        crs = self._grid.crs
        geometries = transform_to_map(frame.geometry.to_numpy(), self._grid, crs)
        return frame.set_geometry(geometries, crs=crs)


def substitute_map_grid(
    result: Predictions, annotation_sets: Sequence[AnnotationSet]
) -> tuple[Predictions, list[AnnotationSet], MapGridResolver]:
    """Return inputs that have a CRS, with a resolver that replaces their rasters by one grid.

    A row without an image name cannot be assigned to a missing raster. If there is one, all rows
    are assigned to a single image.
    """
    frame = result.frame[~(result.frame.geometry.isna() | result.frame.is_empty)]
    plots = [labels.check_file.plots for labels in annotation_sets if labels.check_file]
    resolver = MapGridResolver([frame, *(labels.frame for labels in annotation_sets), *plots])
    has_image_names = (frame["image_path"] != "").any() and all(
        all(labels.image_names or [""]) for labels in annotation_sets
    )
    if has_image_names and not plots:
        return replace(result, frame=frame), list(annotation_sets), resolver
    result = replace(
        result,
        frame=frame.assign(image_path=_MAP_IMAGE_NAME),
        metadata=replace(result.metadata, images=[_MAP_IMAGE_NAME]),
    )
    annotation_sets = [
        replace(
            labels,
            frame=labels.frame.assign(image_path=_MAP_IMAGE_NAME),
            empty_images=(_MAP_IMAGE_NAME,),
            skipped_images=(),
        )
        for labels in annotation_sets
    ]
    return result, annotation_sets, resolver.with_images([_MAP_IMAGE_NAME])
