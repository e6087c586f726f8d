"""Each test provokes a message, types the remedy that it offers, and expects success."""

import ast
import inspect
import re
import shlex
from pathlib import Path

import geopandas as gpd
import numpy as np
import pytest
import shapely

import deepscan
from deepscan.cli import COMMANDS, main
from deepscan.settings.slurm import SlurmSettings
from tests import scenes
from tests.annotations.fixtures import build_labelme, create_map_features, write_files
from tests.detectors import BlobDetector

BOXES = [(10, 10, 30, 30), (60, 50, 80, 70)]
MODEL = "model._target_=tests.detectors.BlobDetector"
LOCAL_CRS = 'LOCAL_CS["site",UNIT["metre",1]]'


@pytest.fixture(autouse=True)
def create_survey(tmp_path, monkeypatch):
    """Write a raster, its result, and labels and plots in map coordinates."""
    monkeypatch.chdir(tmp_path)
    write_survey("a.tif", "result.gpkg")
    create_map_features(BOXES, label=["Tree"] * 2).to_file("labels.gpkg")
    create_map_features([(0, 0, 50, 50)]).to_file("plots.gpkg")


def write_survey(raster, result, **options):
    scenes.write_raster(Path(raster), scenes.draw_boxes(BOXES, 100, 100), **options)
    deepscan.predict_to_file(raster, result, model=BlobDetector(), progress=False)


@pytest.fixture
def run_command(capsys):
    """Return a function that runs a command line, and returns its exit code and its output."""

    def run(command):
        try:
            exit_code = main(shlex.split(command))
        except SystemExit as error:
            exit_code = error.code
        return exit_code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def assert_remedy(run_command):
    """Return a function that asserts that appending `remedy` resolves the message `pattern`.

    `remedy` may refer to the groups of `pattern`, to type exactly what the message offers.
    """

    def check(command, pattern, remedy):
        _, output = run_command(command)
        match = re.search(pattern, output)
        assert match, output
        exit_code, output = run_command(f"{command} {match.expand(remedy)} --overwrite")
        assert exit_code == 0 and not re.search(pattern, output), output
        return output

    return check


@pytest.mark.parametrize(
    "command",
    [
        "evaluate result.gpkg {}",
        "evaluate {} labels.gpkg --image a.tif",
        "evaluate result.gpkg labels.gpkg --aoi {}",
        "evaluate result.gpkg labels.gpkg aoi={}",
        "plot result.gpkg -o a.png --plots {}",
        "summarize result.gpkg {}",
        f"predict a.tif -o b.gpkg {MODEL} --aoi {{}}",
    ],
)
def test_layer_is_chosen_as_offered(run_command, command):
    for layer in ("north", "south"):
        create_map_features(BOXES).to_file("layers.gpkg", layer=layer)
    exit_code, output = run_command(command.format("layers.gpkg"))
    assert exit_code == 1
    exit_code, output = run_command(command.format(re.search(r'as in (".*")', output)[1]))
    assert exit_code == 0, output


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("evaluate local.gpkg labels.gpkg", "TP 2"),
        ("evaluate local.gpkg labels.gpkg --aoi plots.gpkg", "TP 1"),
        ("plot local.gpkg labels.gpkg -o a.png", ""),
        ("plot local.gpkg --plots plots.gpkg -o a.png", ""),
        ("summarize local.gpkg plots.gpkg", ""),
        (f"predict local.tif -o b.gpkg {MODEL} --aoi plots.gpkg", ""),
    ],
)
@pytest.mark.parametrize("crs", [LOCAL_CRS, None], ids=["local", "missing"])
@pytest.mark.filterwarnings("ignore:'crs' was not provided")
def test_image_crs_names_the_grid(run_command, command, expected, crs):
    write_survey("local.tif", "local.gpkg", crs=crs)
    exit_code, output = run_command(command)
    assert exit_code == 0 or "image_crs" in output, output
    exit_code, output = run_command(f"{command} image_crs={scenes.CRS} --overwrite")
    assert exit_code == 0 and expected in output, output


@pytest.mark.parametrize("remedy", ["image=moved", "--image moved/b.tif"])
@pytest.mark.parametrize(
    "command", ["plot result.gpkg -o a.png", "evaluate result.gpkg labels.gpkg"]
)
def test_moved_raster_is_passed_as_image(assert_remedy, command, remedy):
    Path("moved").mkdir()
    Path("a.tif").rename("moved/b.tif" if remedy.endswith(".tif") else "moved/a.tif")
    assert_remedy(command, "as image", remedy)


@pytest.mark.parametrize("group", [1, 2])
@pytest.mark.parametrize(
    "command", ["summarize result.gpkg -o a.csv", "sample result.gpkg -o plots.gpkg plot_size=2"]
)
def test_overwrite_is_accepted_in_both_spellings(run_command, command, group):
    Path("a.csv").write_text("existing")
    match = re.search(r"Pass (\S+) \(in Python, (\S+)\)", run_command(command)[1])
    assert run_command(f"{command} {match[group]}")[0] == 0


@pytest.mark.parametrize(
    ("command", "pattern", "remedy"),
    [
        ("evaluate points.csv points.csv compare=boxes", r"Set (compare=\w+)", r"\1"),
        ("evaluate result.gpkg points.csv label_column=x1", r"Set (\w+) to one.* (Art)", r"\1=\2"),
        ("evaluate result.gpkg points.csv", r"in (Art), .* (label_column)", r"\2=\1"),
        ("evaluate result.gpkg resized.json", r"set (drawn_on=\w+)", r"\1"),
        ("plot result.gpkg resized.json -o a.png", r"set (drawn_on=\w+)", r"\1"),
        ("plot result.gpkg -o a.png color_by=z", r"not among .*(score)", r"color_by=\1"),
        ("summarize result.gpkg centers.gpkg", r"set (plot_radius)", r"\1=2"),
        ("summarize result.gpkg by=z", r"not a column.* (label)", r"by=\1"),
        (f"predict bands.tif -o b.gpkg {MODEL}", r"Set (bands=\S+)", r"\1"),
        (f"inspect bands.tif {MODEL}", r"Set (bands=\S+)", r"\1"),
        (f"predict a.tif -o b.gpkg {MODEL} bands=[1,2,7]", r"from 1 to (\d)", r"bands=[1,2,\1]"),
        (f"predict coarse.tif -o b.gpkg {MODEL} gsd=0.1", r"anyway with (gsd=[\d.]*\d)", r"\1"),
    ],
)
def test_setting_resolves_message(assert_remedy, command, pattern, remedy):
    write_files(
        Path(),
        {
            "points.csv": "image_path,x,y,Art\na.tif,20,20,Eiche\na.tif,70,60,Esche\n",
            "resized.json": build_labelme(
                ("rectangle", [[10, 10], [30, 30]]), image="a.tif", size=(50, 50)
            ),
        },
    )
    create_map_features(BOXES).centroid.to_file("centers.gpkg")
    image = scenes.draw_boxes(BOXES, 100, 100)
    scenes.write_raster(Path("bands.tif"), np.tile(image, (2, 1, 1)).astype(np.uint16))
    scenes.write_raster(Path("coarse.tif"), image, scenes.TRANSFORM @ scenes.TRANSFORM.scale(300))
    assert_remedy(command, pattern, remedy)


def test_checked_layer_is_chosen_as_offered(run_command):
    deepscan.sample("result.gpkg", "check.gpkg", plots=4, plot_size=5)
    objects = gpd.read_file("check.gpkg", layer="objects")
    gpd.read_file("check.gpkg", layer="plots").to_file("edited.gpkg", layer="plots")
    objects.to_file("edited.gpkg", layer="corrected")
    _, output = run_command("summarize result.gpkg --checked edited.gpkg")
    remedy = re.search(r'as in (".*")', output)[1]
    exit_code, output = run_command(f"summarize result.gpkg --checked {remedy}")
    assert exit_code == 0, output


@pytest.mark.filterwarnings("ignore")  # The raster and the aoi have no georeferencing.
def test_aoi_in_pixels_is_offered_for_a_photo(run_command):
    scenes.write_raster(Path("photo.tif"), scenes.draw_boxes(BOXES, 100, 100), None, None)
    command = f"predict photo.tif -o b.csv {MODEL} --aoi"
    _, output = run_command(f"{command} plots.gpkg")
    assert "an aoi in pixels" in output and "image_crs" not in output
    gpd.GeoSeries([shapely.box(0, 0, 50, 50)]).to_file("pixels.gpkg")
    assert run_command(f"{command} pixels.gpkg")[0] == 0
    assert len(deepscan.read_annotations("b.csv")) == 1


def test_training_accepts_image_and_layer_as_offered(run_command):
    Path("labels").mkdir()
    for layer in ("north", "south"):
        create_map_features(BOXES).to_file("labels/layers.gpkg", layer=layer)
    command = "train -o model window_size=64 batch_size=2 max_steps=1 accelerator=cpu workers=0"
    _, output = run_command(f"{command} labels/layers.gpkg")
    command += " " + re.search(r'as in (".*")', output)[1]
    assert "as image" in run_command(command)[1]
    exit_code, output = run_command(f"{command} image=a.tif")
    assert exit_code == 0, output


def test_label_column_is_not_offered_for_predictions(run_command):
    rows = "a.tif,20,20,Eiche\na.tif,70,60,Esche\n"
    Path("other.csv").write_text(f"image_path,x,y,Art\n{rows}")
    _, output = run_command("summarize other.csv")
    assert "rename it to label" in output and "label_column" not in output
    Path("other.csv").write_text(f"image_path,x,y,label\n{rows}")
    assert "Esche" in run_command("summarize other.csv")[1]


def test_text_with_comma_is_quoted_as_offered(run_command):
    _, output = run_command("plot title=North,2024 --print-config")
    remedy = re.search(r'text is (".*")', output)[1]
    assert "title: North,2024" in run_command(f"plot {remedy} --print-config")[1]


@pytest.mark.parametrize("command", COMMANDS)
def test_unknown_option_suggests_only_what_the_command_accepts(run_command, command):
    values = {"score-thresh": "0.5", "aoii": "a", "layer": "a", "partition": "a", "ouput": "a"}
    for option, value in (values | {"aoi": "plots.gpkg"}).items():
        if COMMANDS[command].schema is None:
            assert "=VALUE" not in run_command(f"{command} --x{option}")[1]
            continue
        exit_code, output = run_command(f"{command} --{option}={value} --print-config")
        if match := re.search(r"Did you mean (\S+?)(?:=VALUE)?\?", output):
            exit_code, output = run_command(f"{command} {match[1]}={value} --print-config")
            assert exit_code == 0, output
        else:
            assert exit_code == 0 or f"deepscan {command} --help" in output


def test_messages_name_only_existing_settings_and_options():
    """Covers every message of the package, including those that no test can provoke."""
    names = {*SlurmSettings.model_fields}
    for command in COMMANDS.values():
        names |= {*vars(command.build_parser().parse_args([])), "help"}
        names |= {*(command.schema.model_fields if command.schema else ())}
    for function in filter(
        inspect.isfunction, [getattr(deepscan, name) for name in deepscan.__all__]
    ):
        names |= {*inspect.signature(function).parameters}
    pattern = re.compile(
        r"\b(?:[Ss]et|[Uu]se|[Pp]ass|[Tt]ry|[Aa]dd) (?:--([\w-]+)|(\w+)=|(\w+_\w+))"
    )
    offered = {
        "".join(groups).replace("-", "_")
        for file in Path(deepscan.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        for groups in pattern.findall(node.value)
    }
    assert len(offered) > 10 and not offered - names
