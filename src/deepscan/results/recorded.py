"""Rasters rebuilt from a result's records, so that counting needs no access to the files."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Self, override

from affine import Affine

from deepscan.geo.crs import format_crs, get_crs_wkt, parse_crs_setting
from deepscan.io.image_resolver import ImageResolver
from deepscan.io.sidecar import JsonObject, parse_footprint
from deepscan.raster.footprint import StoredFootprint
from deepscan.raster.joining import build_surface
from deepscan.raster.profile import RasterProfile
from deepscan.raster.read_config import ReadConfig
from deepscan.raster.sources import RasterSource
from deepscan.results.reader import Predictions


class RecordedImageResolver(ImageResolver):
    """A resolver of the grids and footprints that a result stores. Its rasters have no pixels.

    The resolved path of each raster is its name.
    """

    def __init__(
        self,
        records: Mapping[str, JsonObject],
        footprints: Mapping[str, StoredFootprint],
        frame_crs: str,
    ) -> None:
        super().__init__(records=records)
        self._footprints = footprints

        @cache
        def convert_to_wkt(crs: str) -> str | None:
            # An identical string lets coordinate transforms skip the reprojection.
            return frame_crs if crs == format_crs(frame_crs) else parse_crs_setting("crs", crs)

        for name, record in records.items():
            width, height, *coefficients = record["grid"]
            self._profiles[name] = RasterProfile(
                RasterSource(name),
                width,
                height,
                band_count=0,
                dtype="uint8",
                band_colors=(),
                transform=Affine(*coefficients),
                crs=convert_to_wkt(record["crs"]["value"]),
            )

    @classmethod
    def from_predictions(cls, predictions: Predictions) -> Self | None:
        """Return the resolver, or `None` unless each raster has a stored CRS and footprint."""
        frame, metadata = predictions.frame, predictions.metadata
        frame_crs = get_crs_wkt(frame)
        if not (frame_crs and metadata.images):
            return None
        records, footprints = {}, {}
        for name in {*metadata.images, *frame["image_path"].unique()} - {""}:
            record = records[name] = metadata.rasters.get(name, {})
            footprint = parse_footprint([record])
            if not (footprint and record["crs"]["value"]):
                return None
            footprints[name] = footprint
        return None if "" in metadata.images else cls(records, footprints, frame_crs)

    @override
    def resolve_paths(self, names: Iterable[str], *_: object, **__: object) -> dict[str, str]:
        return {name: name for name in names}

    @override
    def with_records(self, records: Mapping[str, JsonObject]) -> Self:
        return self

    @override
    def has_image(self, path: str) -> bool:
        return path in self._profiles

    @override
    def get_joined_profiles(self, paths: Iterable[str]) -> list[RasterProfile]:
        tiles_by_surface = defaultdict(list)
        for path in paths:
            tiles_by_surface[self._records[path].get("surface", path)].append(self._profiles[path])
        return [
            build_surface(tiles) if len(tiles) > 1 else tiles[0]
            for tiles in tiles_by_surface.values()
        ]

    @override
    def get_read_config(
        self, profile: RasterProfile, bands: Sequence[int] | None = None
    ) -> ReadConfig:
        footprints = [self._footprints[member.source.name] for member in profile.members]
        regions = [region for footprint in footprints for region in footprint.regions]
        return ReadConfig(
            profile,
            (),
            footprint=StoredFootprint(regions, footprints[0].warning),
            white_point=1,
            pixel_size_m=None,
            provenance={},
        )
