"""Choosing a layer of a vector file, in each argument that takes such a file."""

import re
import zipfile

import geopandas as gpd
import pytest

import deepscan
from deepscan.errors import InputError, OutputError
from tests.annotations.fixtures import create_map_features
from tests.checking import build_survey, select_centered_in
from tests.detectors import BlobDetector
from tests.scenes import draw_boxes, write_raster

BOXES = [(10, 10, 30, 30), (110, 40, 130, 60), (150, 70, 170, 90)]
WEST, EAST = (0, 0, 100, 100), (100, 0, 200, 100)


def predict(raster, **settings):
    return deepscan.predict_tile(raster, model=BlobDetector(), progress=False, **settings)


def parse_remedy(error):
    return re.search(r'as in "(.+)"', str(error.value))[1]


@pytest.fixture
def raster(tmp_path):
    return write_raster(tmp_path / "a.tif", draw_boxes(BOXES, 200, 100))


@pytest.fixture
def site(tmp_path):
    path = tmp_path / "site.gpkg"
    create_map_features([EAST]).to_file(path, layer="east: 2024")
    create_map_features([WEST]).to_file(path, layer="west")
    return path


def test_suggested_layer_works_in_each_argument(raster, site):
    result, labels = predict(raster), create_map_features(BOXES)
    for run, expected in [
        (lambda path: len(predict(raster, aoi=path)), 2),
        (lambda path: deepscan.summarize(result, path)["count"].sum(), 2),
        (lambda path: deepscan.evaluate(result[1:], labels, aoi=path).recall, 1),
        (lambda path: len(deepscan.read_annotations(path, raster)), 1),
        (lambda path: deepscan.summarize(path, image=raster)["count"].sum(), 1),
        (lambda path: len(deepscan.plot(result, plots=path).axes), 1),
    ]:
        with pytest.raises(InputError, match="layers east: 2024, west") as error:
            run(site)
        assert run(parse_remedy(error)) == expected


def test_layer_is_chosen_by_qgis_source_or_setting(raster, site):
    assert len(result := predict(raster, aoi=f"{site}|layername=west")) == 1
    assert deepscan.plot(result, plots=site, layer="west").axes
    with pytest.raises(InputError, match="none named north"):
        predict(raster, aoi=f"{site}:north")


def test_file_of_chosen_layer_is_never_overwritten(raster, site):
    with pytest.raises(OutputError, match="one of the inputs"):
        deepscan.summarize(predict(raster), f"{site}:west", output=site, overwrite=True)


def test_checked_takes_objects_from_chosen_layer(tmp_path):
    result, truth = build_survey(tmp_path)
    plots = deepscan.sample(result, original := tmp_path / "original.gpkg")
    objects = select_centered_in(truth, plots)
    objects.to_file(original, layer="objects")
    gpd.read_file(original, layer="plots").to_file(path := tmp_path / "check.gpkg", layer="plots")
    objects.to_file(path, layer="corrected")
    with pytest.raises(InputError, match="none named objects") as error:
        deepscan.summarize(result, checked=path)
    actual = deepscan.summarize(result, checked=parse_remedy(error))["estimate"]
    expected = deepscan.summarize(result, checked=original)["estimate"]
    assert actual.notna().all() and actual.tolist() == expected.tolist()


@pytest.mark.parametrize("suffix", [".kml", ".kmz"])
def test_kml_folders_are_one_layer(tmp_path, raster, suffix):
    folders = ""
    for name, bounds in {"West": WEST, "East": EAST}.items():
        vertices = create_map_features([bounds]).to_crs(4326).get_coordinates().to_numpy()
        coordinates = " ".join(f"{x},{y}" for x, y in vertices)
        folders += (
            f"<Folder><name>{name}</name><Placemark><name>{name[0]}1</name><Polygon>"
            f"<outerBoundaryIs><LinearRing><coordinates>{coordinates}</coordinates></LinearRing>"
            "</outerBoundaryIs></Polygon></Placemark></Folder>"
        )
    text = f"<kml><Document>{folders}<Folder><name>Empty</name></Folder></Document></kml>"
    path = tmp_path / f"plots{suffix}"
    if suffix == ".kml":
        path.write_text(text)
    else:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("doc.kml", text)
    table = deepscan.summarize(predict(raster, aoi=path), path)
    rows = table[["Name", "folder", "count"]].to_numpy().tolist()
    assert rows == [["W1", "West", 1], ["E1", "East", 2]]
    assert len(predict(raster, aoi=f"{path}:East")) == 2
