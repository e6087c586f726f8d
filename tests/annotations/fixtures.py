"""Builders of annotation files, map features and images. Photos default to 200 x 100 pixels."""

import json

import geopandas as gpd
import numpy as np
import shapely
from PIL import ExifTags, Image, ImageOps
from scipy import ndimage
from shapely.affinity import affine_transform

from tests import scenes

#: The same box in pixels and as a YOLO line.
BOX = (20, 10, 60, 40)
YOLO_LINE = "0 0.2 0.25 0.2 0.3\n"
#: The object in `write_exif_photo`, in stored pixels.
STORED_BOX = (10, 20, 30, 50)


def write_files(root, files):
    """Write `{name: content}` under `root`: a photo for `None`, text for a string, else JSON."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.fromarray(scenes.draw_boxes([BOX], 200, 100).transpose(1, 2, 0)).save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
    return root


def build_labelme(*shapes, image="a.png", size=(200, 100)):
    """Build Labelme JSON from shapes of `(shape_type, points)` and an optional dict of keys."""
    defaults = {"label": "Oak", "group_id": None, "description": "", "flags": {}, "mask": None}
    entries = [
        defaults | {"shape_type": shape_type, "points": points} | dict(*extra_keys)
        for shape_type, points, *extra_keys in shapes
    ]
    return {"shapes": entries, "imagePath": image, "imageWidth": size[0], "imageHeight": size[1]}


def build_cvat(*images, size=(200, 100)):
    """Build CVAT XML from `(XML attributes, XML of the shapes)` for each image."""
    size_fields = f'width="{size[0]}" height="{size[1]}"'
    body = "".join(
        f"<image {attributes} {size_fields}>{shapes}</image>" for attributes, shapes in images
    )
    return f"<annotations><version>1.1</version>{body}</annotations>"


def build_studio_result(id="r", name="label", size=(200, 100), **value):
    """Build one Label Studio result, from the control `name`."""
    size_fields = {"original_width": size[0], "original_height": size[1]}
    return {"id": id, "from_name": name, "value": value, **size_fields}


def build_studio_task(*results, image="a.png"):
    return {"id": 1, "data": {"image": image}, "annotations": [{"result": list(results)}]}


def create_map_features(shapes, transform=scenes.TRANSFORM, **columns):
    """Convert pixel geometries, or `(xmin, ymin, xmax, ymax)` tuples, to `scenes.CRS`."""
    shapes = [shapely.box(*shape) if isinstance(shape, tuple) else shape for shape in shapes]
    shapes = [affine_transform(shape, transform.to_shapely()) for shape in shapes]
    return gpd.GeoDataFrame(columns, geometry=shapes, crs=scenes.CRS)


def write_tile(path, x=0, **options):
    """Write a raster of 100 x 100 pixels, offset `x` pixels east, and return its path."""
    options = {"transform": scenes.shift_transform(x, 0), **options}
    return scenes.write_raster(path, scenes.draw_boxes(width=100, height=100), **options)


def write_exif_photo(path, orientation=1, box=STORED_BOX):
    """Write a photo of 120 x 80 stored pixels, and return its upright size and upright `box`."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image = Image.fromarray(np.moveaxis(scenes.draw_boxes([box], 120, 80), 0, 2))
    options = {"quality": 98, "subsampling": 0} if path.suffix == ".jpg" else {}
    image.save(path, exif=exif, **options)
    image.info["exif"] = exif.tobytes()
    upright = ImageOps.exif_transpose(image)
    ((rows, columns),) = ndimage.find_objects((np.array(upright)[..., 0] > 128).astype(int))
    return upright.size, (columns.start, rows.start, columns.stop, rows.stop)
