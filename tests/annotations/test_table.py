"""Annotations in delimited text files."""

import numpy as np
import pandas as pd
import pytest

import deepscan
from deepscan.annotations.annotation_set import list_labeled_images
from deepscan.errors import InputError
from tests import scenes

COMMA_CSV = """image_path,xmin,ymin,xmax,ymax,label,site
a.tif,10.5,20,1030.25,40,Épicéa,007
b.tif,5,6,70,80.125,NA,TEAK
"""
SEMICOLON_CSV = (
    COMMA_CSV.replace(",", ";").replace(".5", ",5").replace(".25", ",25").replace(".1", ",1")
)
HEADER = "image_path,xmin,ymin,xmax,ymax,label\n"


@pytest.fixture
def read_csv_text(tmp_path):
    def read_csv_text(text, **options):
        path = tmp_path / "labels.csv"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return deepscan.read_annotations(path, **options)

    return read_csv_text


@pytest.mark.parametrize(
    "text",
    [
        COMMA_CSV,
        SEMICOLON_CSV,
        "\ufeff" + SEMICOLON_CSV.replace("\n", "\r\n"),
        "sep=;\n" + SEMICOLON_CSV,
        SEMICOLON_CSV.replace("1030", "1.030"),
        SEMICOLON_CSV.replace("1030", "1\u202f030"),
        COMMA_CSV.replace("1030.25", '"1,030.25"'),
        COMMA_CSV.replace(",", "\t"),
        COMMA_CSV.replace(",", " , "),
        COMMA_CSV.replace("\n", ",,\r"),
        COMMA_CSV.replace("image_path,xmin,ymin", "Image Path,XMIN,y_min").replace(
            "label", "Class"
        ),
        "Survey of 2024\n\n" + COMMA_CSV.replace("007\n", "007\n\n,,,,,,\n# checked\n"),
        COMMA_CSV.replace("007\n", "007\n" + COMMA_CSV.splitlines()[0] + "\n"),
        COMMA_CSV + "Total,15.5,26,1100.25,120.125,,\n",
        f"```csv\n{COMMA_CSV}```\n",
    ],
)
def test_spreadsheet_dialects_give_same_rows(read_csv_text, text):
    frame = read_csv_text(text)
    assert frame.drop(columns="geometry").to_numpy().tolist() == [
        ["a.tif", 10.5, 20, 1030.25, 40, "Épicéa", "007"],
        ["b.tif", 5, 6, 70, 80.125, "NA", "TEAK"],
    ]
    assert list_labeled_images(frame) == ["a.tif", "b.tif"]


def test_columns_are_matched_by_name(read_csv_text):
    frame = read_csv_text("image_path,xmin,xmax,ymin,ymax,label\na.tif,10,30,20,40,Tree\n")
    assert frame[scenes.BOX_COLUMNS].to_numpy().tolist() == [[10, 20, 30, 40]]
    assert frame.geometry[0].bounds == (10, 20, 30, 40)
    assert frame.crs is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a.tif,1,2,3,4,Tree\n", "needs a header"),
        (COMMA_CSV.encode("cp1252"), "CSV UTF-8"),
        (COMMA_CSV.encode("utf-16"), "CSV UTF-8"),
        (HEADER + "\na.tif,1,2,about 3,4,Tree\n", "line 3: xmax is 'about 3'"),
        (HEADER + "a.tif,1,,3,4,Tree\n", "line 2: one of xmin"),
        (HEADER + "a.tif,50,60,10,10,Tree\n", "not a width and height"),
        (HEADER + "a.tif,1,5,2,5,3,4,Tree\n", "line 2: 8 cells under 6"),
        (HEADER + 'a.tif,1,2,"1,030",4,Tree\n', "decimal mark or a thousands"),
        ("image_path;x;y\na.tif;1.030;4\n", "decimal mark or a thousands"),
        (HEADER + "a.tif,1,2,3,4,Tree\n,1,2,3,4,Tree\n", "line 3: image_path is blank"),
        (HEADER + 'a.tif,1,2,3,4,"Oak\nb.tif,1,2,3,4,Oak\n', "never closed"),
        ("x,y,X\n1,2,3\n", "more than one column named x"),
        ("image_path,geometry\na.tif,POLYGON ((0 0\n", "not valid WKT"),
    ],
)
def test_invalid_csv_error_names_cause(read_csv_text, text, message):
    with pytest.raises(InputError, match=message):
        read_csv_text(text)


def test_zero_or_blank_box_marks_image_empty(read_csv_text):
    frame = read_csv_text(
        HEADER + "a.tif,1,2,3,4,Oak\nb.tif,0,0,0,0,Oak\nc.tif,,,,,\na.tif,0,0,0,0,Oak\n"
    )
    assert frame["image_path"].tolist() == ["a.tif"]
    assert frame.attrs["empty_images"] == ["b.tif", "c.tif"]


def test_csv_parses_points_and_polygons(read_csv_text):
    points = read_csv_text("image_path,x,y\na.tif,0,4.5\n")
    assert points.drop(columns="geometry").to_numpy().tolist() == [["a.tif", 0, 4.5, "Tree"]]
    shapes = read_csv_text('image_path,geometry\na.tif,"POLYGON ((0 0, 10 0, 5 8, 0 0))"\n')
    assert (shapes.area[0], shapes.xmax[0], shapes.ymax[0]) == (40, 10, 8)


def test_label_column_selects_classes(read_csv_text, caplog):
    text = "x,y,label,Species,year\n1,1,'=Oak,ACRU,2019\n2,2,,3,2020\n3,3,=oak,3,2020\n"
    assert read_csv_text(text)["label"].tolist() == ["=Oak", "Unknown", "=oak"]
    assert "1 objects have no label" in caplog.text and "separate classes" in caplog.text
    frame = read_csv_text(text, label_column="species")
    assert frame["label"].tolist() == ["ACRU", "3", "3"]
    assert frame["year"].tolist() == [2019, 2020, 2020]
    with pytest.raises(InputError, match="no column 'genus'"):
        read_csv_text(text, label_column="genus")


@pytest.mark.parametrize("box", ["400001,3279996,400003,3279998", "0.1,0.2,0.3,0.4"])
def test_map_or_normalized_coordinates_are_rejected(read_csv_text, tmp_path, box):
    scenes.write_raster(tmp_path / "a.tif", scenes.draw_boxes(width=50, height=50))
    with pytest.raises(InputError, match="are not pixels"):
        read_csv_text(f"{HEADER}a.tif,{box},Tree\n")


@pytest.mark.parametrize("seed", range(4))
def test_random_table_round_trips_in_each_dialect(read_csv_text, seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 5000, (30, 2)).round(seed)
    table = pd.DataFrame(np.hstack([corners, corners + 10.25]), columns=scenes.BOX_COLUMNS)
    table["label"] = rng.choice(["a,b", "a;b", 'say "x"', "1", "nan"], 30)
    table["image_path"] = "a (1), b.tif"
    for sep, decimal in (",.", ",,", ";,", ";.", "\t,"):
        shuffled = table[rng.permutation(table.columns)]
        frame = read_csv_text(shuffled.to_csv(sep=sep, decimal=decimal))
        pd.testing.assert_frame_equal(frame[table.columns], table)
