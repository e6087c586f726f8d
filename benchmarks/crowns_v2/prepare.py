"""Collect the training labels of crowns-v2 in one table, and generate its additional images.

    python benchmarks/crowns_v2/prepare.py DATA WORK

DATA has the directories that the model card lists. This writes WORK/labels.csv and WORK/images/.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import rasterio
from PIL import Image
from scipy.spatial import KDTree
from synthetic_towns import TownRenderer, resize_image, to_uint8

import deepscan

BOX_COLUMNS = ["xmin", "ymin", "xmax", "ymax"]
SYNTHETIC_TOWN_COUNT = 2400
#: NEON sites whose closed broadleaf canopy is used as the foliage texture of one large crown.
BROADLEAF_SITES = ["HARV", "GRSM", "MLBS", "CLBJ"]
#: The 60 cm NAIP tiles are upsampled by this factor, so that their crowns have forest pixel sizes.
NAIP_SCALE = 3


def read_image(path, band_count=3):
    """Return H x W x `band_count` float32 values in 0 to 1."""
    with warnings.catch_warnings(action="ignore"), rasterio.open(path) as raster:
        return raster.read()[:band_count].transpose(1, 2, 0).astype("f4") / 255


def read_table(path):
    """Read a CSV file, and resolve its `image_path` column against the file's directory."""
    table = pd.read_csv(path)
    return table.assign(image_path=[str(path.parent / name) for name in table["image_path"]])


def save_example(image, path, boxes, source, label="Tree"):
    """Write `image`, in uint8 or in floats from 0 to 1, and return its rows of the label table."""
    pixels = image if image.dtype == np.uint8 else to_uint8(image)
    Image.fromarray(pixels).save(path, quality=92)
    if not len(boxes):  # An ignored one-pixel box gives the image a row that records its source.
        boxes, label = [[0, 0, 1, 1]], "ignore"
    table = pd.DataFrame(boxes, columns=BOX_COLUMNS)
    return table.assign(image_path=str(path), label=label, source=source)


def read_neon_labels(data_directory):
    """Read NeonTreeEvaluation's boxes. Each `source` tells whether a tile is fully labelled."""
    labels = read_table(data_directory / "neon/train/annotations.csv")
    is_complete = labels.pop("quality") == "complete"
    return labels.assign(source=labels["site"] + np.where(is_complete, "-drawn", "-loose"))


def read_deepforest_labels(data_directory):
    """Read the boxes that DeepForest predicted on the training plots."""
    labels = read_table(data_directory / "plots/train/deepforest.csv")
    labels["source"] = labels["site"].replace("SJER", "SJER-drawn")
    # Some plots have black nodata corners. Drop the boxes that are mostly in them.
    for path, rows in labels.groupby("image_path"):
        is_valid = read_image(path).max(axis=2) > 0.05
        boxes = rows[BOX_COLUMNS].to_numpy(int)
        for row_index, (x0, y0, x1, y1) in zip(rows.index, boxes, strict=True):
            if is_valid[y0 : y1 + 1, x0 : x1 + 1].mean() < 0.5:
                labels.loc[row_index, "label"] = None
    return labels.dropna(subset="label")


def generate_palm_examples(data_directory, image_directory):
    """Recolor the false-color plantation images in green. Yield each image's labels."""
    labels, rng = read_table(data_directory / "palms/annotations.csv"), np.random.default_rng(0)
    for path, rows in labels.groupby("image_path"):
        gray = read_image(path).mean(axis=2, keepdims=True)
        gray = (gray / gray.mean()) ** rng.uniform(0.7, 1.1) * rng.uniform(0.3, 0.5)
        image = gray * [rng.uniform(0.7, 0.95), 1, rng.uniform(0.55, 0.85)]
        output_path = image_directory / f"palms-{Path(path).name}"
        yield save_example(image, output_path, rows[BOX_COLUMNS].to_numpy(), "palms")


def generate_naip_examples(data_directory, image_directory):
    """Upsample the urban NAIP tiles, and convert their points to boxes. Yield their labels."""
    points = deepscan.read_annotations(data_directory / "urban-points/train")
    for path, rows in points.groupby("image_path"):
        image = read_image(path, band_count=4)
        height, width = image.shape[:2]
        image = resize_image(image, width * NAIP_SCALE, height * NAIP_SCALE)
        boxes, is_reliable = estimate_crown_boxes(image, rows[["x", "y"]].to_numpy() * NAIP_SCALE)
        output_path = image_directory / f"naip-{Path(path).stem}.jpg"
        labels = np.where(is_reliable, "Tree", "ignore")
        yield save_example(image[..., :3], output_path, boxes, "naip", labels)


def estimate_crown_boxes(image, points):
    """Grow a region from each point, over the pixels with similar NDVI and brightness.

    Args:
        image: A square H x W x 4 image of red, green, blue and near infrared.
        points: K x 2 x and y of the trees, in pixels.

    Returns:
        K x 4 xyxy boxes, and K flags that are true where a crown of plausible size was found.
    """
    red, green, infrared = image[..., 0], image[..., 1], image[..., 3]
    ndvi = (infrared - red) / (infrared + red + 1e-3)
    pixel_centers = np.indices(ndvi.shape)[::-1].transpose(1, 2, 0) + 0.5
    distances, nearest_indices = KDTree(points).query(pixel_centers, distance_upper_bound=60)
    boxes, is_reliable = [], []
    for index, point in enumerate(points):
        in_cell = nearest_indices == index  # The point's Voronoi cell.
        cell_distances, cell_ndvi, cell_green = distances[in_cell], ndvi[in_cell], green[in_cell]
        is_core = cell_distances < 6
        if not is_core.any():
            boxes.append([*(point - 12), *(point + 12)])
            is_reliable.append(False)
            continue
        core_ndvi, core_green = np.median(cell_ndvi[is_core]), np.median(cell_green[is_core])
        # A lawn has the NDVI of a crown, but is brighter.
        is_foliage = (cell_ndvi > core_ndvi - 0.16) & (cell_green < core_green * 1.25 + 0.01)
        # The radius ends at the first ring, two pixels wide, that is less than half foliage.
        ring_indices = (cell_distances // 2).astype(int)
        ring_fractions = np.bincount(ring_indices, is_foliage) / np.bincount(ring_indices).clip(1)
        radius = 2 * (2 + np.argmax(np.r_[ring_fractions[2:], 0] < 0.5))
        in_crown = (is_foliage & (cell_distances < radius * 1.25)) | is_core
        low, high = np.percentile(pixel_centers[in_cell][in_crown], [1, 99], axis=0)
        is_plausible = 8 <= radius < 56 and core_ndvi > 0.05
        margin = 1 if is_plausible else 6
        boxes.append([*(low - margin), *(high + margin)])
        is_reliable.append(is_plausible)
    return np.clip(boxes, 0, len(image)), np.array(is_reliable)


def generate_town_examples(forest_labels, ground_paths, image_directory):
    """Render synthetic towns with crowns from the forest images. Yield each image's labels."""
    crown_images, canopy_images = [], []
    for path, rows in forest_labels.groupby("image_path"):
        image = read_image(path)
        if rows["site"].iloc[0] in BROADLEAF_SITES and len(rows) > len(image) ** 2 / 3500:
            canopy_images.append(image)
        is_reliable = rows["source"].str.endswith("drawn") | (rows["score"] > 0.5)
        for x0, y0, x1, y1 in rows[is_reliable][BOX_COLUMNS].to_numpy(int):
            is_inside = min(x0, y0) > 2 and max(x1, y1) < len(image) - 2
            if is_inside and min(x1 - x0, y1 - y0) >= 30:
                crown_images.append(image[y0:y1, x0:x1])
    ground_images = [read_image(path) for path in ground_paths]
    for seed in range(SYNTHETIC_TOWN_COUNT):
        image, boxes = TownRenderer(seed, crown_images, canopy_images, ground_images).render()
        yield save_example(image, image_directory / f"town-{seed}.jpg", boxes, "drawn-towns")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    args = parser.parse_args()
    data_directory, image_directory = args.data.resolve(), args.work.resolve() / "images"
    image_directory.mkdir(parents=True, exist_ok=True)
    forest_labels = pd.concat(
        [read_neon_labels(data_directory), read_deepforest_labels(data_directory)],
        ignore_index=True,
    )
    images = read_table(data_directory / "plots/train/images.csv")
    treeless_images = images.query("treeless")[["image_path"]]
    tables = [
        forest_labels,
        treeless_images,
        *generate_palm_examples(data_directory, image_directory),
        *generate_naip_examples(data_directory, image_directory),
        *generate_town_examples(forest_labels, treeless_images["image_path"], image_directory),
    ]
    pd.concat(tables).round(3).to_csv(args.work / "labels.csv", index=False)


if __name__ == "__main__":
    main()
