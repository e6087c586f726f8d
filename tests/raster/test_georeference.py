"""Sidecar georeferencing, GSD from EXIF, local CRSs and the antimeridian."""

import json
import zipfile

import geopandas as gpd
import numpy as np
import pytest
import shapely
from affine import Affine
from PIL import ExifTags, Image
from pyproj import CRS, Transformer

import deepscan
from deepscan.cli import main
from tests import scenes
from tests.detectors import BlobDetector
from tests.scenes import draw_boxes, write_raster

BOXES = [(100, 60, 140, 100), (380, 200, 420, 240)]
SCENE = draw_boxes(BOXES, 600, 400)
PHOTO = Image.fromarray(SCENE.transpose(1, 2, 0))
WORLD_FILE = "0.05\n0\n0\n-0.05\n400000.025\n3279999.975\n"
PRJ = CRS(scenes.CRS).to_wkt("WKT1_ESRI")
AUX_XML = (
    f"<PAMDataset><SRS>{PRJ}</SRS><GeoTransform>4e5,.05,0,328e4,0,-.05</GeoTransform></PAMDataset>"
)
LOCAL_CRS = 'LOCAL_CS["Local Coordinates (m)",LOCAL_DATUM["Local Datum",0],UNIT["metre",1]]'


def predict(source, **settings):
    return deepscan.predict_tile(source, model=BlobDetector(), **settings)


@pytest.mark.parametrize("zip_prefix", ["", "delivery/", "delivery\\", "./"])
@pytest.mark.parametrize(
    ("image", "sidecars"),
    [
        ("a.tif", {"a.tfw": WORLD_FILE, "a.prj": PRJ}),
        ("Ortho.JPG", {"ortho.Jgw": WORLD_FILE, "ORTHO.PRJ": PRJ}),
        ("a.png", {"a.wld": "\ufeff" + WORLD_FILE.replace(".", ","), "a.prj": scenes.CRS}),
        ("a.tiff", {"a.tifw": WORLD_FILE, "a.tiff.prj": PRJ}),
        ("a\u00a0b.ppm", {"a\u00a0b.wld": WORLD_FILE, "a\u00a0b.prj": PRJ}),
        ("a.png", {"A.PNG.AUX.XML": AUX_XML}),
    ],
)
def test_sidecar_files_are_matched_case_insensitively(tmp_path, image, sidecars, zip_prefix):
    source = tmp_path / image
    options = {"quality": 98, "subsampling": 0} if "JPG" in image else {}
    PHOTO.save(source, **options)
    for name, text in sidecars.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    if zip_prefix:
        source = tmp_path / "all.zip"
        with zipfile.ZipFile(source, "w") as archive:
            for name in (image, *sidecars):
                archive.writestr(zip_prefix + name, (tmp_path / name).read_bytes())
    detections = predict(source)
    assert detections.crs.to_epsg() == 32617
    assert detections.geometry[0].bounds == pytest.approx(
        (400_005, 3_279_995, 400_007, 3_279_997), abs=1e-3
    )
    assert deepscan.summarize(detections)["imaged_ha"][0] == pytest.approx(0.06, rel=0.002)


def test_world_file_without_crs_gives_gsd_and_warns(tmp_path, caplog):
    path = tmp_path / "a.png"
    PHOTO.save(path)
    (tmp_path / "a.pgw").write_text(WORLD_FILE)
    assert predict(path)["size_x_m"].tolist() == [2, 2] and "image_crs" in caplog.text
    assert predict(path, image_crs=scenes.CRS).crs == scenes.CRS
    (tmp_path / "a.pgw").write_text("0.05\n0\n")
    with pytest.raises(deepscan.DeepscanError, match="six numbers"):
        predict(path)


def write_drone_photo(path, xmp, **tags):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif).update(
        {ExifTags.Base[name]: value for name, value in tags.items()}
    )
    packet = (
        f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description {xmp}</rdf:Description></x:xmpmeta>'
    )
    PHOTO.save(path, exif=exif, xmp=packet.encode(), quality=95)
    return path


@pytest.mark.parametrize(
    ("xmp", "tags"),
    [
        ('drone-dji:RelativeAltitude="+8.00">', {"FocalLengthIn35mmFilm": 24}),
        (
            "><Camera:AboveGroundAltitude>8000/1000</Camera:AboveGroundAltitude>",
            {"FocalLength": 8.0, "FocalPlaneXResolution": 500.0, "FocalPlaneResolutionUnit": 3},
        ),
        ('drone-dji:RelativeAltitude="8" drone-dji:CalibratedFocalLength="400">', {}),
        (">", {"SubjectDistance": 8.0, "FocalLengthIn35mmFilm": 24}),
    ],
)
def test_gsd_is_computed_from_exif_and_xmp(tmp_path, caplog, xmp, tags):
    path = write_drone_photo(tmp_path / "a.jpg", xmp, **tags)
    assert predict(path, gsd=0.1)["size_x_m"].tolist() == pytest.approx([0.8, 0.8], rel=0.13)
    assert deepscan.inspect(path)["resolution"][0] == pytest.approx(0.02, rel=0.001)
    assert deepscan.inspect(path, image_gsd=0.03)["resolution"][0] == 0.03
    assert not caplog.text


@pytest.mark.parametrize("pitch", ["-45", "+0.00"])
def test_unknown_or_tilted_gsd_is_logged_once_and_recorded(tmp_path, caplog, pitch):
    for name in "abc":
        write_drone_photo(tmp_path / f"{name}.jpg", ">", FocalLength=8.8)
    tilted_xmp = f'drone-dji:RelativeAltitude="8" drone-dji:GimbalPitchDegree="{pitch}">'
    write_drone_photo(tmp_path / "d.jpg", tilted_xmp, FocalLengthIn35mmFilm=24)
    record = predict(tmp_path, gsd=0.1).attrs["rasters"][str(tmp_path / "a.jpg")]["resolution"]
    assert (record["value"], record["basis"]) == (None, "assumed")
    unknown_warning, tilt_warning = caplog.messages
    assert (
        "a.jpg and 2 more" in unknown_warning
        and "image_gsd" in unknown_warning
        and "deepscan inspect" in unknown_warning
    )
    assert "tilted" in tilt_warning


def to_map_frame(boxes, left, top, crs):
    geometries = [
        shapely.box(left + x0 / 10, top - y1 / 10, left + x1 / 10, top - y0 / 10)
        for x0, y0, x1, y1 in boxes
    ]
    return gpd.GeoDataFrame(geometry=geometries, crs=crs)


def run_all_commands(directory, raster, labels, plot, *settings):
    """Run each CLI command on `plot`, and return its count, imaged hectares, TP and FN."""
    labels.to_file(directory / "labels.gpkg")
    plot.to_file(directory / "plot.gpkg")
    result, truth, plots = (str(directory / f"{name}.gpkg") for name in ("out", "labels", "plot"))
    model = "model._target_=tests.detectors.BlobDetector"
    for arguments in (
        ["predict", raster, "-o", result, "--aoi", plots, model, *settings],
        ["summarize", result, plots, "-o", str(directory / "table.gpkg")],
        ["summarize", result, "cell_size=10"],
        ["evaluate", result, truth, "-o", str(directory / "scores.json")],
        ["plot", result, truth, "--plots", plots, "-o", str(directory / "map.png")],
    ):
        assert main(arguments) == 0
    table = gpd.read_file(directory / "table.gpkg")
    scores = json.loads((directory / "scores.json").read_text())
    return [table["count"][0], table["imaged_ha"][0], scores["tp"], scores["fn"]]


#: Contains only the second of `BOXES`.
PLOT = [(300, 150, 500, 300)]
EXPECTED = pytest.approx([1, 0.03, 1, 0], rel=0.005)


def test_local_crs_works_in_every_command(tmp_path):
    raster = write_raster(tmp_path / "a.tif", SCENE, Affine(0.1, 0, -30, 0, -0.1, 20), LOCAL_CRS)
    labels, plot = (to_map_frame(boxes, -30, 20, LOCAL_CRS) for boxes in (BOXES, PLOT))
    assert run_all_commands(tmp_path, raster, labels, plot) == EXPECTED
    (tmp_path / "centres.csv").write_text("x,y\n10,-2\n")
    table = deepscan.summarize(predict(raster), tmp_path / "centres.csv", plot_radius=5)
    assert table["count"].tolist() == [1]
    with pytest.raises(deepscan.DeepscanError, match="image_crs"):
        predict(raster, aoi=to_map_frame(PLOT, 4e5, 328e4, scenes.CRS))


@pytest.mark.parametrize("file_crs", [None, LOCAL_CRS])
def test_image_crs_is_reused_by_later_commands(tmp_path, file_crs):
    raster = write_raster(tmp_path / "a.tif", SCENE, crs=file_crs)
    labels, plot = (
        to_map_frame(boxes, 4e5, 328e4, scenes.CRS).to_crs(4326) for boxes in (BOXES, PLOT)
    )
    assert run_all_commands(tmp_path, raster, labels, plot, f"image_crs={scenes.CRS}") == EXPECTED
    scenes.assert_boxes(deepscan.read_annotations(labels, raster, image_crs=scenes.CRS), BOXES)
    table = deepscan.summarize(predict(raster), plot, image_crs=scenes.CRS)
    assert table["count"].tolist() == [1]


@pytest.mark.parametrize("settings", [(), ("output_crs=EPSG:4326",)])
@pytest.mark.parametrize("geographic", [False, True])
def test_object_and_plot_on_antimeridian_work_in_every_command(tmp_path, settings, geographic):
    x, y = Transformer.from_crs(4326, 32760, always_xy=True).transform(180, -16.8)
    georeference = Affine(0.1, 0, x - 40, 0, -0.1, y + 20), "EPSG:32760"
    if geographic:
        georeference = (
            Affine(9.381e-7, 0, 180 - 400 * 9.381e-7, 0, -9.036e-7, -16.8 + 200 * 9.036e-7),
            "EPSG:4326",
        )
    raster = write_raster(tmp_path / "a.tif", SCENE, *georeference)
    labels, plot = (
        to_map_frame(boxes, x - 40, y + 20, 32760).to_crs(4326) for boxes in (BOXES, PLOT)
    )
    assert run_all_commands(tmp_path, raster, labels, plot, *settings) == EXPECTED
    assert np.ptp(predict(raster, output_crs=4326).bounds[["minx", "maxx"]], axis=1).max() < 1e-3
