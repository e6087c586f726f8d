"""`Detections`, a columnar container of detected objects, and the mapping of labels to names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

import numpy as np
import shapely
from numpy.typing import ArrayLike

from deepscan.errors import InputError
from deepscan.geo.geometry import Array, is_axis_aligned_box, translate_geometries

#: What a model outputs. "segmentation" is a class map, and the others are objects.
OutputKind = Literal["boxes", "points", "polygons", "segmentation"]
BOX_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
#: The value of nodata pixels in a class map.
NODATA_CLASS = 255


@dataclass(frozen=True)
class Detections:
    """N objects of one kind, as parallel arrays.

    The coordinate frame (model input, window or raster pixels) is not recorded: each function that
    takes or returns detections documents it. Indexing selects rows from every column.

    Attributes:
        kind: The geometry type of all the objects.
        bounds: (N, 4) float64 xmin, ymin, xmax, ymax. A point has zero width and height.
        scores: (N,) confidence scores.
        labels: (N,) integer class IDs.
        window_indices: (N,) index of the window in which each object was detected.
        polygons: (N,) shapely polygons, or `None` for boxes and points.
        row_indices: (N,) row of each object in the caller's table, if it came from one.
    """

    kind: OutputKind
    bounds: Array
    scores: Array
    labels: Array
    window_indices: Array
    polygons: Array | None = None
    row_indices: Array | None = None

    @classmethod
    def create_empty(cls, kind: OutputKind = "boxes") -> Detections:
        """Create an instance with no rows."""
        integers = np.empty(0, np.int64)
        polygons = np.empty(0, object) if kind == "polygons" else None
        return cls(kind, np.empty((0, 4)), np.empty(0, np.float32), integers, integers, polygons)

    @classmethod
    def concatenate(cls, parts: Sequence[Detections]) -> Detections:
        """Concatenate `parts` in order. The kind is that of the first non-empty part, if any."""
        non_empty = [part for part in parts if len(part)]
        if not non_empty:
            return parts[0] if parts else cls.create_empty()
        first = non_empty[0]
        if len(non_empty) == 1:
            return first
        columns = {
            name: np.concatenate([getattr(part, name) for part in non_empty])
            for name in first._get_columns()
        }
        return first._replace_columns(columns)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Array | slice) -> Detections:
        columns = {name: column[index] for name, column in self._get_columns().items()}
        return self._replace_columns(columns)

    @property
    def centers(self) -> Array:
        """The (N, 2) centers of the bounding boxes."""
        return (self.bounds[:, :2] + self.bounds[:, 2:]) / 2

    def to_geometries(self) -> Array:
        """Return (N,) shapely polygons, points or boxes, in the coordinate frame of `bounds`."""
        if self.polygons is not None:
            return self.polygons
        if self.kind == "points":
            return shapely.points(self.bounds[:, :2])
        return shapely.box(*self.bounds.T)

    def transform(self, scale: ArrayLike = (1, 1), offset: ArrayLike = (0, 0)) -> Detections:
        """Return a copy with each coordinate mapped to `xy * scale + offset`.

        Args:
            scale: The (x, y) factors.
            offset: One (x, y) offset for all objects, or (N, 2) offsets.
        """
        offsets = np.broadcast_to(offset, (len(self), 2))
        polygons = self.polygons
        if self.kind == "polygons":
            polygons = translate_geometries(self.to_geometries(), offsets, scale)
        bounds = self.bounds * np.tile(scale, 2) + np.tile(offsets, 2)
        return replace(self, bounds=bounds, polygons=polygons)

    def _get_columns(self) -> dict[str, Array]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def _replace_columns(self, columns: dict[str, Array]) -> Detections:
        return replace(self, **cast(dict[str, Any], columns))


def infer_output_kind(geometries: Array) -> OutputKind:
    """Return "points", "boxes" if all `geometries` are axis-aligned rectangles, or "polygons".

    An empty array gives "boxes".

    Raises:
        InputError: Some of the geometries are points and some are not.
    """
    is_point = shapely.get_dimensions(geometries) == 0
    if is_point.any():
        if not is_point.all():
            raise InputError("The objects mix points with boxes or polygons. Keep one kind.")
        return "points"
    return "boxes" if is_axis_aligned_box(geometries).all() else "polygons"


def normalize_label_dict(label_dict: Mapping[str, int] | Mapping[int, str]) -> dict[int, str]:
    """Return a mapping from class ID to name, given a mapping in either direction."""
    class_names = {}
    for key, value in label_dict.items():
        class_id, name = (key, value) if isinstance(key, int) else (value, key)
        class_names[int(class_id)] = str(name)
    return class_names


def map_label_names(labels: Array, class_names: dict[int, str]) -> Array:
    """Map (N,) class IDs to an object array of names. An ID without a name becomes its digits."""
    class_ids, inverse = np.unique(labels, return_inverse=True)
    names = [class_names.get(class_id, str(class_id)) for class_id in class_ids.tolist()]
    return np.array(names, object)[inverse]
