"""A valid sample of each text format that deepscan parses, and seeded mutations of it."""

import base64
import copy
import io
import json
import re

from PIL import Image

import deepscan
from deepscan.raster.inputs import resolve_inputs
from tests.annotations.fixtures import (
    YOLO_LINE,
    build_cvat,
    build_labelme,
    build_studio_result,
    build_studio_task,
)


def encode_mask(size):
    """Return a full mask of `size` pixels as a base64 PNG, as Labelme stores it."""
    stream = io.BytesIO()
    Image.new("1", size, 1).save(stream, "png")
    return base64.b64encode(stream.getvalue()).decode()


def build_coco(*annotations, **image):
    """Build COCO JSON for one image, whose keys `image` overrides."""
    return {
        "images": [{"id": 1, "file_name": "a.png", "width": 200, "height": 100} | image],
        "categories": [{"id": 1, "name": "Oak"}],
        "annotations": [{"image_id": 1, "category_id": 1} | item for item in annotations],
    }


#: The files that the samples refer to.
SUPPORT_FILES = {"a.png": None, "b.png": None, "images/b.png": None, "labels/b.txt": YOLO_LINE}
TRIANGLE = [[1, 1], [30, 1], [30, 30]]
SAMPLES = {
    "coco.json": build_coco(
        {"bbox": [1, 2, 30, 40], "iscrowd": 0, "score": 0.5, "attributes": {"rotation": 10}},
        {"segmentation": [[0, 0, 10, 0, 0, 10], [20, 0, 22, 0, 22, 2]], "keypoints": [4, 5, 2]},
        {"segmentation": {"size": [20, 20], "counts": [43, 6, 14, 4, 16, 6, 311]}},
        {"segmentation": {"size": [20, 20], "counts": "[16>N22W9"}},
    ),
    "keypoints.json": build_coco({"keypoints": [4, 5, 2, 9, 9, 1]}),
    "labelme.json": build_labelme(
        ("polygon", TRIANGLE, {"group_id": 1, "flags": {"dead": True}}),
        ("mask", [[40, 40], [43, 43]], {"group_id": 1, "mask": encode_mask((4, 4))}),
        ("circle", [[50, 50], [55, 55]]),
        ("rectangle", [[5, 5], [9, 9]]),
    ),
    "studio.json": [
        build_studio_task(
            build_studio_result(x=1, y=2, width=9, height=9, rotation=5, rectanglelabels=["Oak"]),
            build_studio_result(name="health", choices=["dead"]),
            build_studio_result("s", points=TRIANGLE, polygonlabels=["Oak", "Ash"]),
        )
    ],
    "studio-min.json": [
        {
            "image": "/data/local-files/?d=a.png",
            "annotation_id": 1,
            "label": [{"x": 1, "y": 2, "keypointlabels": ["Oak"]}],
        }
    ],
    "cvat.xml": build_cvat(
        (
            'name="a.png" subset="train"',
            '<box label="Oak" xtl="1" ytl="2" xbr="30" ybr="40" rotation="5">'
            '<attribute name="age">7</attribute></box>'
            '<mask label="Oak" rle="1, 4, 1" left="2" top="3" width="3" height="2" group_id="1"/>'
            '<polygon label="Oak" points="1,1;30,1;30,30" group_id="1"/>'
            '<ellipse label="Ash" cx="50" cy="50" rx="5" ry="9"/>',
        )
    ),
    "voc.xml": (
        "<annotation><filename>a.png</filename><size><width>200</width><height>100</height></size>"
        "<object><name>Oak</name><difficult>0</difficult><bndbox><xmin>1</xmin><ymin>2</ymin>"
        "<xmax>30</xmax><ymax>40</ymax></bndbox></object>"
        "<object><name>Ash</name><polygon><x1>1</x1><y1>1</y1><x2>9</x2><y2>1</y2><x3>9</x3>"
        "<y3>9</y3></polygon></object><object><robndbox><cx>50</cx><cy>50</cy><w>9</w><h>5</h>"
        "<angle>1</angle></robndbox></object></annotation>"
    ),
    "a.txt": f"{YOLO_LINE}1 0.1 0.1 0.3 0.1 0.3 0.3 0.9\n",
    "data.yaml": "train: images\nval: [images]\nnc: 1\nnames: {0: Oak}\nkpt_shape: [0, 3]\n",
    "boxes.csv": (
        "image_path,xmin,ymin,xmax,ymax,label,score,width,height,angle\n"
        'a.png,1,2,30,40,Oak,0.5,200,100,0\na.png,5.5,6,70,80,"Ash",0.9,200,100,3\n'
    ),
    "points.csv": "Survey\nfilename;x;y;species\na.png;1,5;2;Oak\na.png;30;40;Ash\n",
    "outlines.csv": 'image_path,geometry\na.png,"POLYGON ((1 1, 30 1, 30 30, 1 1))"\n',
    "list.csv": "site,path\nnorth,a.png\nsouth,b.png\n",
    "list.txt": "# Rasters\na.png\nb.png\n",
}
_JSON_VALUES = [
    *(None, True, -1, 0, 0.5, 10**9, 10**30, 10**400, 1e308, -1e308, float("nan"), float("inf")),
    *("", ".", "x", "\0", "\ud800", "~nobody", "x" * 300, "x/" * 5000, "9" * 5000, "label"),
    *([], [[]], [None], ["x"], [1, 2], [[1, 2]], {}, {"x": {}}, [{}], {"geometry": 1, "": 2}),
]
_TEXT_VALUES = [
    *("", " ", "-1", "0", "1e9", "1e30", "1e308", "1e999", "nan", "inf", "9" * 5000, "x", "٣", "²"),
    *(
        "\0",
        "\r",
        "\n",
        '"',
        "'",
        ",",
        ";",
        "[",
        "[]",
        "{}",
        "[[1]]",
        "*a",
        "&a",
        "~nobody",
        "<a/>",
    ),
    *("x" * 300, "x/" * 5000, "x" * 200_000, "label", "geometry", "width", "lon", "lat", "split"),
    *("EMPTY", "CURVEPOLYGON", "GEOMETRYCOLLECTION", "MULTIPOINT", "LINESTRING", "POLYGON Z"),
]


def read_sample(path):
    """Read a sample with the reader of its format."""
    return resolve_inputs(path) if path.stem == "list" else deepscan.read_annotations(path)


def serialize_sample(content):
    return (content if isinstance(content, str) else json.dumps(content)).encode()


def mutate_sample(name, rng):
    """Return the bytes of `SAMPLES[name]` after one to three mutations of values or of bytes."""
    content = copy.deepcopy(SAMPLES[name])
    mutation_count = rng.choice([1, 1, 2, 3])
    if rng.random() < 0.15:
        data = bytearray(serialize_sample(content))
        for _ in range(mutation_count):
            index = rng.randrange(len(data))
            data[index : index + rng.randrange(4)] = rng.randbytes(rng.randrange(3))
        return bytes(data)
    for _ in range(mutation_count):
        if isinstance(content, str):
            token = rng.choice(list(re.finditer(r'[\w.]+|[",;\n]', content)))
            content = content[: token.start()] + rng.choice(_TEXT_VALUES) + content[token.end() :]
        elif entries := list(_iter_entries(content)):
            container, key = rng.choice(entries)
            if rng.random() < 0.15:
                del container[key]
            else:
                container[key] = copy.deepcopy(rng.choice(_JSON_VALUES))
    return serialize_sample(content)


def _iter_entries(node):
    """Yield the container and the key of every value under a JSON `node`."""
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _iter_entries(node[key])
