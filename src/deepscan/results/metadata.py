"""The metadata of a result: the predicted rasters, how each was read, the AOI and the CRS.

The rows alone do not distinguish an image with no detections from one that was never predicted, and
densities and recall depend on that distinction. The metadata is therefore stored with the rows: in
a frame's `attrs`, and in a file's sidecar.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Self

import pandas as pd
import shapely

from deepscan.io.aoi import AreaOfInterest
from deepscan.io.sidecar import JsonObject

logger = logging.getLogger(__name__)

#: The path and the pixel grid of a raster.
type _RasterIdentity = tuple[str | None, tuple[float, ...]]


class _SharedRecords(dict[str, JsonObject]):
    """Read-only raster records, exempt from the deep copy of `attrs` in each pandas operation."""

    def __deepcopy__(self, _: object) -> Self:
        return self


@dataclass(frozen=True)
class ResultMetadata:
    """What a result covers. The stored keys are fixed in `_serialize` and `from_attrs`.

    Attributes:
        images: The names of the predicted images, or `None` if they are unknown.
        images_with_rows: The images that had detections before the user filtered any rows.
        aoi: The area of interest, as WKT in `crs`.
        crs: The CRS of the rows, as WKT.
        rasters: The record of each image by name; see `build_raster_records`.
        trained_on: The IDs of the checked plots that the model was trained on.
        gsd: The model's input resolution in meters per pixel, if the rasters were resampled.
    """

    images: list[str] | None = None
    images_with_rows: list[str] = field(default_factory=list)
    aoi: str | None = None
    crs: str | None = None
    rasters: Mapping[str, JsonObject] = field(default_factory=dict)
    trained_on: list[str] = field(default_factory=list)
    gsd: float | None = None

    @classmethod
    def from_attrs(cls, attrs: JsonObject) -> ResultMetadata:
        """Read the metadata from a frame's `attrs`. Missing keys take their defaults."""
        return cls(
            images=attrs.get("images"),
            images_with_rows=attrs.get("images_with_rows", []),
            aoi=attrs.get("aoi"),
            crs=attrs.get("crs"),
            rasters=attrs.get("rasters", {}),
            trained_on=attrs.get("trained_on", []),
            gsd=attrs.get("gsd"),
        )

    @classmethod
    def from_sidecar(cls, output: Path, sidecar: JsonObject) -> ResultMetadata:
        """Read the metadata from the sidecar content of `output`, making raster paths absolute."""
        directory = output.resolve().parent
        if "rasters" in sidecar:
            rasters = _map_paths(
                sidecar["rasters"], lambda path: os.path.normpath(directory / path)
            )
        else:
            # The first release recorded only the settings of the run.
            settings = sidecar.get("settings", {})
            record = {
                "bands": {"value": settings.get("bands"), "basis": "setting"},
                "white": {"value": settings.get("value_scale"), "basis": "setting"},
                "resolution": {"value": settings.get("image_gsd"), "basis": "setting"},
            }
            rasters = dict.fromkeys(sidecar.get("images", ()), record)
        return cls.from_attrs(sidecar | {"rasters": rasters})

    @classmethod
    def merge(cls, items: Sequence[ResultMetadata]) -> ResultMetadata:
        """Combine the metadata of results whose rows are concatenated.

        Only `trained_on` is kept if the areas of interest differ, or if no item lists its images.
        """
        trained_on = _concatenate_unique(item.trained_on for item in items)
        items = [item for item in items if item.images is not None]
        if len({item.aoi for item in items}) != 1:
            return cls(trained_on=trained_on)
        named_records = [pair for item in items for pair in item.rasters.items()]
        rasters = dict(named_records)
        for name, record in named_records:
            if _get_identity(record) != _get_identity(rasters[name]):
                logger.warning(
                    "These results call different rasters %s, so their rows cannot be told apart "
                    "and densities will be wrong. Predict each by a path that includes its "
                    "directory.",
                    name,
                )
                break
        return replace(
            items[0],
            images=_concatenate_unique(item.images or () for item in items),
            images_with_rows=_concatenate_unique(item.images_with_rows for item in items),
            rasters=rasters,
            trained_on=trained_on,
        )

    def rename_images(self, new_names: Mapping[str, str]) -> ResultMetadata:
        """Return the metadata with each image name in `new_names` replaced by its value."""
        if self.images is None or not new_names:
            return self

        def rename(name: str) -> str:
            return new_names.get(name, name)

        def rename_surface(record: JsonObject) -> JsonObject:
            if record.get("surface") not in new_names:
                return record
            return record | {"surface": new_names[record["surface"]]}

        return replace(
            self,
            images=list(map(rename, self.images)),
            images_with_rows=list(map(rename, self.images_with_rows)),
            rasters={rename(name): rename_surface(item) for name, item in self.rasters.items()},
        )

    def to_attrs(self) -> JsonObject:
        """Return the entries of a frame's `attrs`: at most `trained_on` if `images` is unknown."""
        if self.images is None:
            return {"trained_on": self.trained_on} if self.trained_on else {}
        return self._serialize(_SharedRecords(self.rasters))

    def to_sidecar(self, output: Path) -> JsonObject:
        """Return the entries of the sidecar of `output`.

        Raster paths are relative to the directory of `output`, so that the files can move together.
        """
        directory = output.resolve().parent

        def to_relative_path(path: str) -> str:
            try:
                return Path(os.path.relpath(path, directory)).as_posix()
            except ValueError:  # On Windows, the raster may be on another drive.
                return path

        return self._serialize(_map_paths(self.rasters, to_relative_path))

    def _serialize(self, rasters: dict[str, JsonObject]) -> JsonObject:
        # These keys are part of the stored formats, and must not change.
        return {
            "images": self.images,
            "images_with_rows": self.images_with_rows,
            "aoi": self.aoi,
            "crs": self.crs,
            "rasters": rasters,
            "trained_on": self.trained_on,
            "gsd": self.gsd,
        }

    def get_aoi(self, crs: str | None) -> AreaOfInterest | None:
        """Return the prediction's area of interest reprojected to `crs`, or `None`."""
        if not self.aoi:
            return None
        stored_aoi = AreaOfInterest(shapely.from_wkt(self.aoi), self.crs or crs)
        return AreaOfInterest(stored_aoi.to_crs(crs), crs)

    def to_crs(self, crs: str | None) -> ResultMetadata:
        """Return the metadata of the same rows after their reprojection to `crs`."""
        aoi = self.get_aoi(crs)
        return replace(self, aoi=aoi.geometry.wkt if aoi else None, crs=crs)

    def find_emptied_images(self, frame: pd.DataFrame) -> list[str]:
        """Return the predicted images that had detections, but have no row in `frame`."""
        emptied = set(self.images_with_rows) - set(frame["image_path"].unique())
        return [name for name in self.images or () if name in emptied]


def disambiguate_image_names(items: Sequence[ResultMetadata]) -> list[dict[str, str]]:
    """For each of `items`, return a new name for each image whose name denotes several rasters.

    The new name is the raster's absolute path. A raster without a path of its own, such as an array
    or a file that was replaced between the predictions, gets a number after its name.
    """
    identities_by_name: dict[str, dict[_RasterIdentity, None]] = defaultdict(dict)
    for item in items:
        for name, record in item.rasters.items():
            identities_by_name[name][_get_identity(record)] = None
    new_names = {}
    for name, identities in identities_by_name.items():
        if len(identities) == 1:
            continue
        paths = [path or name for path, _ in identities]
        for index, (identity, path) in enumerate(zip(identities, paths, strict=True)):
            number = paths[: index + 1].count(path)
            while number > 1 and f"{path} ({number})" in identities_by_name:
                number += len(paths)
            new_names[name, identity] = path if number == 1 else f"{path} ({number})"
    return [
        {
            name: new_name
            for name, record in item.rasters.items()
            if (new_name := new_names.get((name, _get_identity(record))))
        }
        for item in items
    ]


def _get_identity(record: JsonObject) -> _RasterIdentity:
    return record.get("path"), tuple(record.get("grid", ()))


def _map_paths(
    rasters: Mapping[str, JsonObject], convert: Callable[[str], str]
) -> dict[str, JsonObject]:
    """Return the records with `convert` applied to each `path`."""
    return {
        name: record | {"path": convert(record["path"])} if record.get("path") else record
        for name, record in rasters.items()
    }


def _concatenate_unique(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(groups)))
