"""Time `read_annotations` for each annotation format, against only parsing the same files.

Each `export_*` function takes a dict from an image's filename to its xyxy boxes in pixels, and
yields the filename and the text of each annotation file.
"""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import geopandas as gpd
import numpy as np
import pandas as pd
import shapely
from common import (
    BOX_COLUMNS,
    measure_command,
    measure_fastest_call,
    print_row,
    read_scene,
    run_cases,
    write_repeated_scene,
)

import deepscan

TILE_SIZE = 400
BOXES_PER_TILE = 50
#: The distance between the origins of consecutive tiles, in meters.
TILE_SPACING = 100


def build_table(boxes_by_image):
    rows = [(name, *box, "Tree") for name, boxes in boxes_by_image.items() for box in boxes]
    return pd.DataFrame(rows, columns=["image_path", *BOX_COLUMNS, "label"])


def export_csv(boxes_by_image):
    yield "labels.csv", build_table(boxes_by_image).to_csv(index=False)


def export_geojson(boxes_by_image):
    origins = [(5e5 + TILE_SPACING * index, 5e6) * 2 for index in range(len(boxes_by_image))]
    pixel_bounds = np.array(list(boxes_by_image.values()))
    map_bounds = pixel_bounds * (0.1, -0.1, 0.1, -0.1) + np.array(origins)[:, None]
    geometries = shapely.box(*map_bounds.reshape(-1, 4).T)
    yield "labels.geojson", gpd.GeoDataFrame(geometry=geometries, crs=32612).to_json()


def export_voc(boxes_by_image):
    size = f"<size><width>{TILE_SIZE}</width><height>{TILE_SIZE}</height></size>"
    template = (
        "<object><name>Tree</name><bndbox>"
        "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
        "</bndbox></object>"
    )
    for name, boxes in boxes_by_image.items():
        objects = "".join(template.format(*box) for box in boxes)
        text = f"<annotation><filename>{name}</filename>{size}{objects}</annotation>"
        yield f"{Path(name).stem}.xml", text


def export_coco(boxes_by_image):
    document = {
        "images": [
            {"id": image_id, "file_name": name, "width": TILE_SIZE, "height": TILE_SIZE}
            for image_id, name in enumerate(boxes_by_image)
        ],
        "categories": [{"id": 1, "name": "Tree"}],
        "annotations": [
            {"image_id": image_id, "category_id": 1, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for image_id, boxes in enumerate(boxes_by_image.values())
            for x0, y0, x1, y1 in boxes
        ],
    }
    yield "labels.json", json.dumps(document)


def export_yolo(boxes_by_image):
    yield "classes.txt", "Tree\n"
    for name, boxes in boxes_by_image.items():
        top_left, bottom_right = np.hsplit(np.divide(boxes, TILE_SIZE), 2)
        centers, sizes = (top_left + bottom_right) / 2, bottom_right - top_left
        rows = np.hstack([centers, sizes]).round(6).tolist()
        text = "".join(f"0 {x} {y} {width} {height}\n" for x, y, width, height in rows)
        yield f"{Path(name).stem}.txt", text


def export_labelme(boxes_by_image):
    size = {"imageWidth": TILE_SIZE, "imageHeight": TILE_SIZE}
    for name, boxes in boxes_by_image.items():
        shapes = [
            {"label": "Tree", "shape_type": "rectangle", "points": [box[:2], box[2:]]}
            for box in boxes
        ]
        yield f"{Path(name).stem}.json", json.dumps({"shapes": shapes, "imagePath": name, **size})


def export_cvat(boxes_by_image):
    template = '<box label="Tree" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
    images = []
    for name, boxes in boxes_by_image.items():
        objects = "".join(template.format(*box) for box in boxes)
        attributes = f'name="{name}" width="{TILE_SIZE}" height="{TILE_SIZE}"'
        images.append(f"<image {attributes}>{objects}</image>")
    yield "annotations.xml", f"<annotations><version>1.1</version>{''.join(images)}</annotations>"


def export_label_studio(boxes_by_image):
    def build_region(region_id, x0, y0, x1, y1):
        pixels = {"x": x0, "y": y0, "width": x1 - x0, "height": y1 - y0}
        percentages = {key: 100 * length / TILE_SIZE for key, length in pixels.items()}
        return {
            "id": region_id,
            "value": percentages | {"rectanglelabels": ["Tree"]},
            "from_name": "label",
            "original_width": TILE_SIZE,
            "original_height": TILE_SIZE,
        }

    tasks = []
    for name, boxes in boxes_by_image.items():
        regions = [build_region(index, *box) for index, box in enumerate(boxes)]
        tasks.append({"data": {"image": name}, "annotations": [{"result": regions}]})
    yield "tasks.json", json.dumps(tasks)


EXPORTERS = {
    "csv": export_csv,
    "geojson": export_geojson,
    "voc": export_voc,
    "coco": export_coco,
    "yolo": export_yolo,
    "labelme": export_labelme,
    "cvat": export_cvat,
    "label_studio": export_label_studio,
}
PARSERS = {
    ".csv": pd.read_csv,
    ".geojson": gpd.read_file,
    ".xml": ElementTree.parse,
    ".json": lambda path: json.loads(path.read_bytes()),
    ".txt": lambda path: path.read_text().split(),
}


def parse_files(paths):
    for path in paths:
        PARSERS[path.suffix](path)


def measure_formats(args):
    """Read 200 and 2,000 tiles of 50 boxes. The command is `evaluate`, on identical detections."""
    scene = read_scene(args.scene)[:, :TILE_SIZE, :TILE_SIZE]
    export_directory, detections_path = args.scratch / "export", args.scratch / "detections.csv"
    print_row("tiles", "format", "read_annotations", "parsing alone", "command")
    for tile_count in (200, 2000):
        tile_directory = args.scratch / f"tiles-{tile_count}"
        names = [f"{index:04}.tif" for index in range(tile_count)]
        for index, name in enumerate(names):
            write_repeated_scene(tile_directory / name, scene, TILE_SIZE, index * TILE_SPACING)
        rng = np.random.default_rng(0)
        top_left = rng.integers(0, TILE_SIZE - 40, (tile_count, BOXES_PER_TILE, 2))
        boxes = np.dstack([top_left, top_left + 30]).tolist()
        boxes_by_image = dict(zip(names, boxes, strict=True))
        build_table(boxes_by_image).assign(score=1).to_csv(detections_path, index=False)

        for format_name, export in EXPORTERS.items():
            shutil.rmtree(export_directory, ignore_errors=True)
            export_directory.mkdir()
            for name, text in export(boxes_by_image):
                (export_directory / name).write_text(text)
            paths = list(export_directory.iterdir())
            source = paths[0] if len(paths) == 1 else export_directory
            read_seconds, labels = measure_fastest_call(
                args.repeats, deepscan.read_annotations, source, image=tile_directory
            )
            assert len(labels) == tile_count * BOXES_PER_TILE
            process = measure_command(
                "evaluate", detections_path, source, "--image", tile_directory
            )
            parse_seconds, _ = measure_fastest_call(args.repeats, parse_files, paths)
            print_row(tile_count, format_name, read_seconds, parse_seconds, process.seconds)


if __name__ == "__main__":
    run_cases(__doc__, {"formats": measure_formats})
