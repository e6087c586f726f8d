import inspect
import json
import os
from pathlib import Path

import geopandas as gpd
import hydra
import pytest
import torch
import yaml

import deepscan
from deepscan.cli import COMMANDS, main
from deepscan.settings.prediction import PredictSettings
from tests import scenes
from tests.commands import start_python, wait_for_exit
from tests.detectors import BlobDetector

BLOBS = "model._target_=tests.detectors.BlobDetector"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, ortho):
    monkeypatch.chdir(tmp_path)


def get_printed_config(capsys, *arguments):
    assert main(["predict", "--print-config", *arguments]) == 0
    return yaml.safe_load(capsys.readouterr().out)


def test_command_and_python_share_names_and_defaults(capsys):
    parameters = inspect.signature(deepscan.predict_tile).parameters
    for name, default in PredictSettings():
        assert parameters[name].default == default
        assert PredictSettings.describe_setting(name) in deepscan.predict_tile.__doc__
    assert get_printed_config(capsys).items() >= PredictSettings().model_dump().items()


def test_overrides_take_precedence_over_user_yaml(capsys):
    Path("mine.yaml").write_text(
        "patch_size: 300\nbatch_size: 2\nlabel_dict: {Chêne: 0}\n", "utf-8-sig"
    )
    config = get_printed_config(capsys, "-c", "mine.yaml", "batch_size=4", "bands=[3,2,1]")
    assert (config["patch_size"], config["batch_size"], config["bands"]) == (300, 4, [3, 2, 1])
    assert config["label_dict"] == {"Chêne": 0}
    Path("again.yaml").write_text(yaml.safe_dump(config))
    assert get_printed_config(capsys, "-c", "again.yaml") == config


def test_printed_settings_are_utf8_in_any_terminal():
    Path("mine.yaml").write_text("label_dict: {Chêne 杉: 0}\n", "utf-8")
    arguments = "-m", "deepscan", "predict", "-c", "mine.yaml", "--print-config"
    printed, _ = wait_for_exit(start_python(*arguments, PYTHONIOENCODING="ascii"))
    assert yaml.safe_load(printed)["label_dict"] == {"Chêne 杉": 0}


def test_paths_outside_the_override_grammar_are_accepted(tmp_path):
    names = ["forêt (1),v=2.TIF", "year=2020/a.tif", "2024_01", "${x}.tif"]
    image = scenes.draw_boxes([(10, 20, 30, 40)], 100, 100)
    for index, name in enumerate(names):
        scenes.write_raster(tmp_path / name, image, scenes.shift_transform(500 * index, 0))
    assert main(["predict", *names[:2], "-o", "a,b.gpkg", BLOBS, *names[2:], "batch_size=4"]) == 0
    assert list(gpd.read_file("a,b.gpkg").image_path) == names


def test_targets_instantiate_model_and_transform():
    torch.save(BlobDetector(level=0.1).state_dict(), "low.pt")
    darken = [
        "transform._target_=torchvision.transforms.Normalize",
        "transform.mean=0",
        "transform.std=4",
    ]
    assert (
        main(
            [
                "predict",
                "ortho.tif",
                "-o",
                "a.gpkg",
                BLOBS,
                *darken,
                "label_dict={Bird:0}",
                "--weights",
                "low.pt",
            ]
        )
        == 0
    )
    detections = gpd.read_file("a.gpkg")
    scenes.assert_boxes(detections, scenes.SQUARES)
    assert set(detections.label) == {"Bird"}
    assert main(["predict", "ortho.tif", "-o", "b.gpkg", BLOBS, *darken]) == 0
    assert gpd.read_file("b.gpkg").empty


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["patch_sise=300"], "Did you mean patch_size?"),
        (["batch_size=four"], "batch_size='four' is not valid"),
        (["score_thresh=1.5"], "less than or equal to 1"),
        (["patch_overlap=0,05"], "comma"),
        (["dataloader_strategy=tiled"], "'single', 'batch' or 'window'"),
        (["bands=[1,2"], "Cannot read the settings"),
        (["devices=0"], "devices=[0]"),
        (["output_crs=EPSG:0"], "not a CRS"),
        (["shard=array"], "needs a SLURM job array"),
        (["gone.tif"], "no file or folder 'gone.tif'"),
        (["--model", "./gone"], "no model './gone'"),
        (["model._target_=gone.Model"], "Cannot build model=gone.Model"),
        (["-c", "gone.yaml"], "gone.yaml"),
        (["-o", "out.kml"], "Cannot tell a format"),
    ],
)
def test_invalid_argument_logs_one_line_and_writes_nothing(capsys, tmp_path, arguments, message):
    assert main(["predict", "ortho.tif", "-o", "out.gpkg", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["ortho.tif"]


def test_failed_raster_exits_with_partial_code(capsys):
    Path("bad.tif").write_text("not a raster")
    assert main(["predict", ".", "-o", "out.gpkg", BLOBS, "--plot"]) == 3
    assert "bad.tif" in capsys.readouterr().err and Path("out.plot.png").exists()
    assert len(gpd.read_file("out.gpkg")) == len(scenes.SQUARES)
    (failed,) = json.loads(Path("out.gpkg.deepscan.json").read_text())["failures"]
    assert failed == f".{os.sep}bad.tif"


def test_run_logs_only_its_summary():
    stdout, stderr = wait_for_exit(
        start_python("-m", "deepscan", "predict", "ortho.tif", "-o", "out.gpkg", BLOBS)
    )
    summary, wrote = stderr.splitlines()
    assert "16 windows, 0 skipped" in summary and "ha/s (reading" in summary
    assert (stdout, wrote) == ("", "Wrote out.gpkg.")


def test_quiet_logs_nothing(capsys):
    assert main(["predict", "ortho.tif", "-o", "out.gpkg", BLOBS, "-q"]) == 0
    assert capsys.readouterr() == ("", "")


def test_help_imports_no_numerical_library():
    script = (
        "import contextlib, sys, deepscan.cli\n"
        f"for arguments in [['--version'], *([name, '--help'] for name in {list(COMMANDS)})]:\n"
        "    with contextlib.suppress(SystemExit): deepscan.cli.main(arguments)\n"
        "assert not {'torch', 'numpy', 'hydra', 'pandas'} & sys.modules.keys()\n"
    )
    assert wait_for_exit(start_python("-c", script))[0].startswith(
        f"deepscan {deepscan.__version__}\n"
    )


def test_python_calls_work_inside_a_users_hydra_app():
    with hydra.initialize(version_base="1.3"):
        scenes.assert_boxes(
            deepscan.predict_tile("ortho.tif", model=BlobDetector()), scenes.SQUARES
        )


def test_demo_writes_result_and_plot(capsys):
    assert main(["demo"]) == 0
    assert "synthetic" in capsys.readouterr().err
    crowns = gpd.read_file("deepscan-demo/crowns.gpkg")
    assert len(crowns) > 50 and crowns.crs.is_projected
    assert Path("deepscan-demo/crowns.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_plot_in_input_directory_is_skipped(suffix):
    detections = deepscan.predict_tile(".", model=BlobDetector())
    deepscan.plot(detections, output=f"any name.{suffix}")
    assert deepscan.predict_tile(".", model=BlobDetector()).attrs["images"] == [
        f".{os.sep}ortho.tif"
    ]


def test_an_output_never_replaces_an_input(capsys):
    assert main(["predict", "ortho.tif", "-o", "a.gpkg", BLOBS]) == 0
    before = Path("a.gpkg").read_bytes()
    assert main(["predict", "ortho.tif", "--aoi", "a.gpkg", "-o", "a.gpkg", "--overwrite"]) == 1
    assert main(["summarize", "a.gpkg", "cell_size=50", "-o", "./a.gpkg", "--overwrite"]) == 1
    assert capsys.readouterr().err.count("one of the inputs") == 2
    assert Path("a.gpkg").read_bytes() == before


def test_result_finds_rasters_after_parent_directory_moves(tmp_path):
    scenes.write_raster(
        tmp_path / "old/imagery/a.tif", scenes.draw_boxes([(10, 20, 30, 40)], 100, 100)
    )
    deepscan.predict_to_file("old/imagery", "old/crowns.gpkg", model=BlobDetector())
    Path("old").rename("new")
    assert list(deepscan.summarize("new/crowns.gpkg")["count"]) == [1]


def test_silent_misuse_raises_or_warns(caplog):
    with pytest.raises(deepscan.DeepscanError, match="Pass score_thresh="):
        deepscan.load_model("crowns-v1").score_thresh = 0.6
    detections = deepscan.predict_tile("ortho.tif", model=BlobDetector(), label_dict={"Oak": 1})
    deepscan.evaluate(detections.drop(columns="score"), detections)
    deepscan.summarize(detections[:0])
    for warning in ("no name for class 0", "are they swapped", "Rows were filtered out"):
        assert warning in caplog.text
