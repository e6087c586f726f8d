import json
from pathlib import Path

import pandas as pd

import deepscan
from deepscan.cli import main
from tests.annotations.fixtures import create_map_features, write_tile
from tests.detectors import BlobDetector
from tests.evaluation.helpers import create_box_row, create_box_table


def test_evaluate_prints_saves_and_draws(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_tile(tmp_path / "imagery" / "a.tif")
    create_box_table(create_box_row(3), score=[0.9, 0.8, 0.1]).to_csv("found.csv")
    create_box_table(create_box_row(4)).to_csv("year=2020 (1).csv", sep=";")
    command = ["evaluate", "found.csv", "year=2020 (1).csv", "score_thresh=0.5", "-o", "out.json"]
    assert main([*command, "--image", "imagery", "--plot", "out.png"]) == 0
    assert "TP 2  FP 0  FN 2" in capsys.readouterr().out
    assert json.loads((tmp_path / "out.json").read_text())["recall"] == 0.5
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")

    assert main(command) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert main([*command, "--overwrite"]) == 0
    assert main([*command, "iou_treshold=0.5"]) == 1
    assert "Did you mean iou_threshold?" in capsys.readouterr().err


def test_plot_draws_a_saved_result_alone_or_against_labels(ortho, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    deepscan.predict_to_file(ortho, "found.gpkg", model=BlobDetector())
    deepscan.predict_tile(ortho, model=BlobDetector())[1:].to_file("labels.gpkg")
    command = ["plot", "found.gpkg", "-o", "out.svg"]
    assert main([*command, "color_by=score", "--title", "North, 2024"]) == 0
    assert "North, 2024" in Path("out.svg").read_text()
    assert main([*command, "labels.gpkg"]) == 1 and "--overwrite" in capsys.readouterr().err
    assert main([*command, "labels.gpkg", "--overwrite"]) == 0
    assert "4 true, 1 false, 0 missed" in Path("out.svg").read_text()


def test_summarize_by_plot_and_by_grid(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_tile(tmp_path / "a.tif")
    create_map_features([(10, 10, 20, 20), (60, 10, 70, 20)], image_path=["a.tif"] * 2).to_file(
        "found.gpkg"
    )
    create_map_features([(0, 0, 50, 50)], plot=["007"]).to_file("plots.gpkg")
    for plots in (["plots.gpkg"], ["--plots", "plots.gpkg", "--overwrite"]):
        assert main(["summarize", "found.gpkg", *plots, "-o", "table.csv"]) == 0
        assert "centre inside" in capsys.readouterr().out
        header, row = (tmp_path / "table.csv").read_text().splitlines()
        assert header.startswith("plot,plot_fid,label,count,") and row.startswith(
            "007,1,Tree,1,399."
        )

    assert main(["summarize", "found.gpkg", "cell_size=5", "by=null", "-o", "grid.csv"]) == 0
    assert pd.read_csv("grid.csv")["count"].tolist() == [1, 1, 0, 0]
    assert main(["summarize", "found.gpkg", "cell_size=-5"]) == 1
    assert "cell_size=-5" in capsys.readouterr().err
