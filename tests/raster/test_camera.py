"""A photo's resolution when its tags conflict, and a CRS that its coordinates contradict."""

import math

import pytest
from affine import Affine
from PIL import ExifTags, Image

import deepscan
from tests import scenes
from tests.detectors import BlobDetector

#: At 60 m with a 24 mm equivalent lens, a frame of 1200 x 800 has these meters per pixel.
FRAME_GSD = 0.075
DIMENSIONS = {"ExifImageWidth": 1200, "ExifImageHeight": 800}
CENTER = {"CalibratedOpticalCenterX": 605, "CalibratedOpticalCenterY": 398}
SENSOR = {"FocalLength": 8.0, "FocalPlaneXResolution": 100.0, "FocalPlaneResolutionUnit": 4}


def write_photo(path, size, exif_tags, xmp_tags):
    exif = Image.Exif()
    for name, value in {"FocalLengthIn35mmFilm": 24, **exif_tags}.items():
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base[name]] = value
    xmp_tags = {"RelativeAltitude": "+60.0", "GimbalPitchDegree": "-90.0", **xmp_tags}
    attributes = " ".join(f'drone-dji:{name}="{value}"' for name, value in xmp_tags.items())
    xmp = f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description {attributes}/></x:xmpmeta>'
    pixels = scenes.draw_boxes([(20, 20, 60, 60)], *size).transpose(1, 2, 0)
    Image.fromarray(pixels).save(path, exif=exif, xmp=xmp.encode(), quality=95)
    return path


@pytest.mark.parametrize(
    ("size", "exif_tags", "xmp_tags", "factor", "warning"),
    [
        ((1200, 800), DIMENSIONS | SENSOR, CENTER, 1, None),
        ((800, 1200), DIMENSIONS, CENTER, 1, None),
        ((1200, 675), {}, CENTER, 1, None),
        ((1200, 800), {"DigitalZoomRatio": 1.0}, {"CalibratedOpticalCenterX": 0}, 1, None),
        ((300, 280), DIMENSIONS, {}, 1, "taken to be cropped"),
        ((400, 300), DIMENSIONS, {}, 1, "taken to be cropped"),
        ((300, 280), {"ExifImageWidth": 300, "ExifImageHeight": 280}, CENTER, 1, "be cropped"),
        ((300, 280), SENSOR, {}, 1, "taken to be cropped"),
        ((300, 280), {}, {"CalibratedFocalLength": 800}, 1, "taken to be cropped"),
        ((1020, 1020), {}, {}, 1, "shape of a crop"),
        ((600, 400), DIMENSIONS, {}, 2, "taken to be resized"),
        ((600, 400), {"ExifImageWidth": 1200}, {"CalibratedFocalLength": 800}, 2, "be resized"),
        ((600, 400), SENSOR, {}, 2, "taken to be resized"),
        ((1200, 800), {"DigitalZoomRatio": 2.0}, {}, 0.5, "digital zoom"),
        ((1200, 800), {}, {"GimbalPitchDegree": -70}, 1 / math.cos(math.radians(20)), None),
        ((1200, 800), {}, {"GimbalPitchDegree": -45}, math.sqrt(2), "tilted"),
        ((1200, 800), {}, {"GimbalPitchDegree": "+0.00"}, 1, "tilted"),
        ((1200, 800), {}, {"LRFStatus": "Normal", "LRFTargetDistance": 66}, 1.1, None),
        ((1200, 800), {}, {"LRFStatus": "Normal", "LRFTargetDistance": 150}, 2.5, "laser"),
        ((1200, 800), {}, {"LRFStatus": "TooFar", "LRFTargetDistance": 1200}, 1, None),
    ],
)
def test_gsd_is_checked_against_other_tags(
    tmp_path, caplog, size, exif_tags, xmp_tags, factor, warning
):
    path = write_photo(tmp_path / "a.jpg", size, exif_tags, xmp_tags)
    detections = deepscan.predict_tile(path, model=BlobDetector(), gsd=0.1)
    assert detections["size_x_m"].tolist() == pytest.approx([40 * FRAME_GSD * factor], rel=0.08)
    if warning:
        assert warning in caplog.text and "image_gsd" in caplog.text
    else:
        assert not caplog.text
    assert deepscan.inspect(path)["resolution"][0] == pytest.approx(FRAME_GSD * factor, rel=0.015)


AIRY_WITHOUT_DATUM = (
    "+proj=tmerc +lat_0=49 +lon_0=-2 +k=0.9996012717 +x_0=400000 +y_0=-100000 +ellps=airy"
)


@pytest.mark.parametrize(
    ("stated_crs", "transform", "actual_crs", "warning"),
    [
        ("EPSG:3857", Affine(1e-6, 0, -81, 0, -1e-6, 40), "EPSG:4326", "do not fit"),
        ("EPSG:32617", Affine(5e-6, 0, -81, 0, -5e-6, 30), "EPSG:4326", "do not fit"),
        ("EPSG:4326", scenes.TRANSFORM, scenes.CRS, "do not fit"),
        (AIRY_WITHOUT_DATUM, Affine(0.1, 0, 530_000, 0, -0.1, 180_000), "EPSG:27700", "datum"),
    ],
)
def test_unreliable_crs_warns_and_yields_to_image_crs(
    tmp_path, caplog, stated_crs, transform, actual_crs, warning
):
    image = scenes.draw_boxes([(20, 20, 60, 60)], 100, 100)
    path = scenes.write_raster(tmp_path / "a.tif", image, transform, stated_crs)
    deepscan.predict_tile(path, model=BlobDetector())
    assert warning in caplog.text and "image_crs" in caplog.text
    caplog.clear()
    detections = deepscan.predict_tile(path, model=BlobDetector(), image_crs=actual_crs)
    assert detections.crs == actual_crs and not caplog.text
    assert detections.geometry[0].centroid.coords[0] == pytest.approx(transform @ (40, 40), 1e-9)


@pytest.mark.parametrize(
    "crs", ["EPSG:27700", "EPSG:26717", "+proj=utm +zone=17 +ellps=GRS80", "ESRI:54008"]
)
def test_reliable_crs_is_not_replaced_by_image_crs(tmp_path, caplog, crs):
    transform = Affine(0.1, 0, 400_000, 0, -0.1, 300_000)
    path = scenes.write_raster(tmp_path / "a.tif", scenes.draw_boxes([], 64, 64), transform, crs)
    detections = deepscan.predict_tile(path, model=BlobDetector(), image_crs="EPSG:4326")
    assert detections.crs.is_projected
    assert [message.split(".")[0] for message in caplog.messages] == ["image_crs is not used"]
