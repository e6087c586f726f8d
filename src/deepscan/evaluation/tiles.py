"""Scoring of objects on the shared edges of tiles that were labeled one by one.

Such an object is predicted once, but has a label on each tile. A predicted box or polygon is
clipped into one fragment per tile, by the tile bounds alone. A point cannot be clipped, so the
label fragments are merged instead. No coordinate of a prediction depends on a label.
"""

from collections.abc import Sequence
from typing import NamedTuple

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely

from deepscan.annotations.annotation_set import add_coordinate_columns, list_labeled_images
from deepscan.evaluation.matching import (
    CandidatePairs,
    GroupedGeometries,
    find_iou_pairs,
    match_pairs,
    query_intersecting_bounds,
)
from deepscan.geo.detections import infer_output_kind
from deepscan.geo.geometry import (
    Array,
    compute_box_areas,
    find_connected_components,
    repair_geometries,
    translate_geometries,
)
from deepscan.io.columns import BOX_COLUMN_NAMES
from deepscan.io.image_paths import match_image_paths, normalize_image_path
from deepscan.io.image_resolver import ImageResolver
from deepscan.raster.profile import RasterProfile

#: Marks a fragment that may have no label. It is scored only if it matches one.
OPTIONAL_COLUMN = "_optional"
#: The geometry of the whole object, in the pixels of the row's tile.
_WHOLE_COLUMN = "_whole"
#: The position of the prediction that a fragment was clipped from, or -1 for any other row.
_PARENT_COLUMN = "_parent"
#: The internal columns that `align_tile_edges` may add.
FRAGMENT_COLUMNS = [OPTIONAL_COLUMN, _WHOLE_COLUMN, _PARENT_COLUMN]
#: A smaller fraction of a box may contain little or nothing of a round object.
_MIN_FRAGMENT_FRACTION = 0.05
#: Pixels by which a drawn box may miss the edge of its tile.
_EDGE_TOLERANCE = 2


class TileAlignment(NamedTuple):
    """Predictions and labels that represent the objects on tile edges in the same way.

    Attributes:
        predictions: The predictions, in the pixels of their tiles.
        truth: The labels, in the pixels of their tiles.
        has_whole_objects: Whether each row is a whole object, which may match across a tile edge.
    """

    predictions: gpd.GeoDataFrame
    truth: gpd.GeoDataFrame
    has_whole_objects: bool


class _TileShapes(NamedTuple):
    """The rows of a frame that lie on a tile, with their tile indices and mosaic-pixel shapes."""

    rows: Array
    tile_indices: Array
    shapes: Array


class _TileIndex:
    """The rasters that adjoin others, each with its mosaic ID and its bounds in that mosaic."""

    def __init__(self, profiles: Sequence[RasterProfile]) -> None:
        mosaics = [mosaic for mosaic in profiles if mosaic.tiles]
        names = [tile.source.name for mosaic in mosaics for tile in mosaic.tiles]
        self.names = np.array([normalize_image_path(name) for name in names], object)
        self.mosaic_ids = np.arange(len(mosaics)).repeat([len(mosaic.tiles) for mosaic in mosaics])
        self.bounds = np.vstack([np.empty((0, 4)), *(mosaic.member_bounds for mosaic in mosaics)])

    def to_mosaic_pixels(self, images: pd.Series, shapes: Array) -> _TileShapes:
        """Return those of `shapes` whose image is a tile, translated to its mosaic."""
        tiles = pd.Index(self.names, dtype="str").get_indexer(images)
        rows = np.flatnonzero(tiles >= 0)
        origins = self.bounds[tiles[rows], :2]
        return _TileShapes(rows, tiles[rows], translate_geometries(shapes[rows], origins))

    def to_tile_pixels(self, shapes: Array, tile_indices: Array) -> Array:
        """Translate `shapes` from mosaic pixels to the pixels of their tiles."""
        return translate_geometries(shapes, -self.bounds[tile_indices, :2])

    def query_other_tiles(self, objects: _TileShapes, margin: float) -> tuple[Array, Array]:
        """Return the (shape, tile) index pairs of shapes within `margin` pixels of another tile."""
        shape_indices, tile_indices = query_intersecting_bounds(
            shapely.bounds(objects.shapes),
            self.mosaic_ids[objects.tile_indices],
            _expand_bounds(self.bounds, margin),
            self.mosaic_ids,
        )
        is_other_tile = objects.tile_indices[shape_indices] != tile_indices
        return shape_indices[is_other_tile], tile_indices[is_other_tile]


def align_tile_edges(
    predictions: gpd.GeoDataFrame,
    truth: gpd.GeoDataFrame,
    images: Sequence[str],
    resolver: ImageResolver,
) -> TileAlignment:
    """Clip `predictions` to tiles, or merge the fragments in `truth`, if it is labeled by tile.

    Args:
        predictions: Rows in the pixels of their `image_path`.
        truth: The labels, from `assign_to_rasters`.
        images: The names of the predicted images.
        resolver: Provides their profiles.
    """
    unchanged = TileAlignment(predictions, truth, has_whole_objects=False)
    if len(images) < 2 or predictions.empty:
        return unchanged
    available_images = [name for name in images if resolver.has_image(name)]
    tiles = _TileIndex(resolver.join_tiles(list(map(resolver.get_profile, available_images))))
    if not len(tiles.names):
        return unchanged
    names = truth["image_path"].map(match_image_paths(list(truth["image_path"].unique()), images))
    labels = tiles.to_mosaic_pixels(names, truth.geometry.to_numpy())
    if len(labels.rows) and _has_whole_objects(labels, tiles):
        return unchanged._replace(has_whole_objects=True)

    object_ids, whole_labels = _merge_label_fragments(labels, tiles)
    geometries = np.array(truth.geometry.to_numpy())
    geometries[labels.rows] = tiles.to_tile_pixels(whole_labels, labels.tile_indices)
    if infer_output_kind(predictions.geometry.to_numpy()) != "points":
        truth = truth.assign(**{_WHOLE_COLUMN: geometries})
        return TileAlignment(_clip_to_tiles(predictions, tiles), truth, has_whole_objects=False)
    if not any(profile.tiles for profile in resolver.get_joined_profiles(available_images)):
        return unchanged  # Each tile was predicted separately, so each fragment has its own point.
    merged = add_coordinate_columns(truth.assign(geometry=geometries))
    is_duplicate = np.zeros(len(truth), bool)
    is_duplicate[labels.rows] = pd.Index(object_ids).duplicated()
    merged = merged[~is_duplicate]
    merged.attrs = truth.attrs | {"empty_images": list_labeled_images(truth)}
    return TileAlignment(predictions, merged, has_whole_objects=True)


def _has_whole_objects(labels: _TileShapes, tiles: _TileIndex) -> bool:
    """Return whether labels at a shared edge cross it at least as often as they end on it."""
    if infer_output_kind(labels.shapes) == "points":
        return True
    indices = np.unique(tiles.query_other_tiles(labels, 0)[0])
    offsets = shapely.bounds(labels.shapes[indices]) - tiles.bounds[labels.tile_indices[indices]]
    overhangs = (offsets * (-1, -1, 1, 1)).max(axis=1)
    crossing_count = (overhangs > _EDGE_TOLERANCE).sum()
    return bool(crossing_count >= max((overhangs >= 0).sum() - crossing_count, 1))


def _merge_label_fragments(labels: _TileShapes, tiles: _TileIndex) -> tuple[Array, Array]:
    """Return an object ID for each label, and the shape of that whole object in mosaic pixels.

    Two labels are fragments of one object if they agree within the strip that their tiles share.
    A label continues in at most one label on each other tile.
    """
    # A view is the part of one label that lies along, or inside, one other tile.
    view_labels, other_tiles = tiles.query_other_tiles(labels, _EDGE_TOLERANCE)
    label_tiles = labels.tile_indices[view_labels]
    tile_bounds = _expand_bounds(tiles.bounds, _EDGE_TOLERANCE)
    strips = _intersect_bounds(tile_bounds[label_tiles], tile_bounds[other_tiles])
    label_bounds = _expand_bounds(shapely.bounds(labels.shapes[view_labels]), _EDGE_TOLERANCE)
    views = _intersect_bounds(label_bounds, strips)
    strip_ids = np.unique(np.sort(np.c_[label_tiles, other_tiles]), axis=0, return_inverse=True)[1]
    first, second = query_intersecting_bounds(views, strip_ids, views, strip_ids)
    areas = compute_box_areas(views)
    shared_areas = compute_box_areas(_intersect_bounds(views[first], views[second]))
    is_candidate = label_tiles[first] < label_tiles[second]
    is_candidate &= shared_areas > np.minimum(areas[first], areas[second]) / 2
    pairs = CandidatePairs(first, second, shared_areas).select(is_candidate)
    iou = pairs.values / (areas[pairs.prediction_rows] + areas[pairs.truth_rows] - pairs.values)
    pairs = pairs.select(np.argsort(-iou, kind="stable"))
    pair_rows = match_pairs(pairs, np.zeros(len(views)))
    first, second, _ = pairs.select(pair_rows[pair_rows >= 0])
    object_ids = find_connected_components(
        len(labels.rows), view_labels[first], view_labels[second]
    )

    whole_shapes = labels.shapes.copy()
    is_boxes = infer_output_kind(labels.shapes) == "boxes"
    indices = np.flatnonzero(np.bincount(object_ids)[object_ids] > 1)
    for members in pd.Series(indices).groupby(object_ids[indices]).indices.values():
        union = shapely.union_all(labels.shapes[indices[members]])
        whole_shapes[indices[members]] = shapely.envelope(union) if is_boxes else union
    return object_ids, whole_shapes


def _clip_to_tiles(predictions: gpd.GeoDataFrame, tiles: _TileIndex) -> gpd.GeoDataFrame:
    """Replace each prediction that extends into another tile by one fragment per tile."""
    objects = tiles.to_mosaic_pixels(predictions["image_path"], predictions.geometry.to_numpy())
    crossing, other_tiles = tiles.query_other_tiles(objects, -0.5)
    split_indices = np.unique(crossing)
    parents = np.r_[split_indices, crossing]
    tile_indices = np.r_[objects.tile_indices[split_indices], other_tiles]
    whole_shapes = repair_geometries(objects.shapes[parents])
    tile_boxes = shapely.box(*tiles.bounds[tile_indices].T)
    shapes = repair_geometries(shapely.intersection(whole_shapes, tile_boxes))
    is_sliver = shapely.area(shapes) < _MIN_FRAGMENT_FRACTION * shapely.area(whole_shapes)
    shapes, parent_rows = tiles.to_tile_pixels(shapes, tile_indices), objects.rows[parents]
    fragments = predictions.iloc[parent_rows].assign(
        image_path=tiles.names[tile_indices],
        geometry=shapes,
        **dict(zip(BOX_COLUMN_NAMES, shapely.bounds(shapes).T, strict=True)),
        **{
            OPTIONAL_COLUMN: is_sliver,
            _WHOLE_COLUMN: tiles.to_tile_pixels(whole_shapes, tile_indices),
            _PARENT_COLUMN: parent_rows,
        },
    )[~shapely.is_empty(shapes)]
    if fragments.empty:
        return predictions
    unsplit_rows = np.setdiff1d(np.arange(len(predictions)), fragments[_PARENT_COLUMN])
    unsplit = predictions.iloc[unsplit_rows].assign(**{OPTIONAL_COLUMN: False, _PARENT_COLUMN: -1})
    order = np.argsort(np.r_[unsplit_rows, fragments[_PARENT_COLUMN]], kind="stable")
    return pd.concat([unsplit, fragments]).iloc[order]


def add_fragment_pairs(
    predictions: gpd.GeoDataFrame,
    truth: gpd.GeoDataFrame,
    pairs: CandidatePairs,
    iou_threshold: float,
    *,
    use_outlines: bool,
) -> tuple[gpd.GeoDataFrame, CandidatePairs]:
    """Add the pairs that the IoU of a fragment misses because a clipped box is not a tight box.

    A fragment also matches a label if their whole objects match. The whole label is unknown beside
    an unlabeled tile, so a sliver of a box is also compared as the tip of its inscribed ellipse.

    Args:
        predictions: The predictions from `align_tile_edges`.
        truth: The labels from `align_tile_edges`, under the same image names.
        pairs: Their pairs by IoU.
        iou_threshold: See `find_iou_pairs`.
        use_outlines: See `find_iou_pairs`.

    Returns:
        `predictions`, in which an unlabeled fragment of a matching object is optional, and all
        pairs. A pair that is found twice has its higher IoU.
    """
    if _PARENT_COLUMN not in predictions:
        return predictions, pairs
    image_names = pd.concat([predictions["image_path"], truth["image_path"]])
    prediction_images, truth_images = np.split(pd.factorize(image_names)[0], [len(predictions)])

    def find_pairs(rows: Array, shapes: Array, label_column: str) -> CandidatePairs:
        row_pairs = find_iou_pairs(
            GroupedGeometries(shapes, prediction_images[rows]),
            GroupedGeometries(truth[label_column].to_numpy(), truth_images),
            iou_threshold,
            use_outlines=use_outlines,
        )
        return row_pairs._replace(prediction_rows=rows[row_pairs.prediction_rows])

    parents, is_sliver = (
        predictions[name].to_numpy() for name in (_PARENT_COLUMN, OPTIONAL_COLUMN)
    )
    shapes, whole_shapes = predictions.geometry.to_numpy(), predictions[_WHOLE_COLUMN].to_numpy()
    rows = np.flatnonzero(parents >= 0)
    whole_pairs = find_pairs(rows, whole_shapes[rows], _WHOLE_COLUMN)
    pair_sets = [pairs, whole_pairs]
    if infer_output_kind(shapes) == "boxes":
        rows = np.flatnonzero(is_sliver)
        tips = _clip_to_inscribed_ellipses(shapes[rows], whole_shapes[rows])
        pair_sets.append(find_pairs(rows, tips, "geometry"))
    pairs = CandidatePairs(*map(np.concatenate, zip(*pair_sets, strict=True)))
    pairs = pairs.select(np.lexsort((pairs.truth_rows, -pairs.values)))
    pairs = pairs.select(~pd.MultiIndex.from_arrays(pairs[:2]).duplicated())

    is_unlabeled = np.isin(parents, parents[whole_pairs.prediction_rows])
    is_unlabeled[pairs.prediction_rows] = False
    return predictions.assign(**{OPTIONAL_COLUMN: is_sliver | is_unlabeled}), pairs


def _clip_to_inscribed_ellipses(fragments: Array, boxes: Array) -> Array:
    """Return the bounding box of the part of each fragment inside its box's inscribed ellipse."""
    corners = shapely.bounds(boxes).reshape(-1, 2, 2)
    centers, radii = corners.mean(axis=1, keepdims=True), np.diff(corners, axis=1) / 2
    unit_corners = (shapely.bounds(fragments).reshape(-1, 2, 2) - centers) / radii
    nearest_points = np.clip(0, unit_corners[:, :1], unit_corners[:, 1:])
    half_chords = np.sqrt((1 - nearest_points[..., ::-1] ** 2).clip(0))
    clipped = unit_corners.clip(-half_chords, half_chords) * radii + centers
    return shapely.box(*clipped.reshape(-1, 4).T)


def _intersect_bounds(first: Array, second: Array) -> Array:
    return np.c_[np.maximum(first[:, :2], second[:, :2]), np.minimum(first[:, 2:], second[:, 2:])]


def _expand_bounds(bounds: Array, margin: float) -> Array:
    return bounds + margin * np.array([-1, -1, 1, 1])
