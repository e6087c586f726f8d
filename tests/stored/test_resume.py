"""Resuming the unfinished runs that version 0.2.0 left on disk. They are never regenerated."""

import json
import lzma
import shutil
import zipfile
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
import torch
from safetensors.torch import load_file, save_file

import deepscan
from tests import scenes
from tests.training.helpers import write_plots

STORED_DIRECTORY = Path(__file__).parent
ROWS, COLUMNS = np.mgrid[:96, :480]
IMAGE = np.uint8([40 + (ROWS % 48 * (COLUMNS % 48) * band // 17) % 160 for band in (2, 3, 1)])
#: The `aoi` excludes the last of the five windows. A classifier's path is part of its fingerprint.
PREDICT_SETTINGS = {
    "model": "crowns-v2",
    "crop_model": "classifier",
    "aoi": shapely.box(0, 0, 300, 96),
    "patch_size": 96,
    "patch_overlap": 0,
    "precision": "float32",
    "accelerator": "cpu",
    "score_thresh": 0.02,
}
#: The stored checkpoint is from step 2.
TRAIN_SETTINGS = {
    "model": "start",
    "holdout": {"site": "B"},
    "max_steps": 4,
    "checkpoint_every": 1,
    "window_size": 64,
    "batch_size": 2,
    "zoom": (1, 1),
    "precision": "float32",
    "accelerator": "cpu",
}


def write_classifier(directory):
    """Write the stored classifier, with a non-default value for each key under `network`."""
    source = STORED_DIRECTORY / "models-1/classifier"
    config = json.loads((source / "config.json").read_text())
    config["network"] = {
        "size": [32, 48],
        "expand": 2,
        "interpolation": "bicubic",
        "normalise": {"mean": [0.5, 0.25, 0.5], "std": [0.25, 0.5, 0.25]},
    }
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config))
    compressed = (source / "model.safetensors.xz").read_bytes()
    (directory / "model.safetensors").write_bytes(lzma.decompress(compressed))


def write_sparse_detector(directory):
    """Write a detector of the crowns-v2 architecture whose training checkpoint compresses well.

    Its weights are periodic, and the ReLUs of its pyramid pass two channels of the finest level
    only. Nearly all gradients, and so nearly all of the optimizer's state, are therefore zero.
    """
    source = Path(str(files("deepscan"))) / "bundled/crowns-v2"
    weights = load_file(source / "model.safetensors")
    for name, tensor in weights.items():
        is_pyramid_norm = ".norm." in name and not name.startswith("stages.")
        if not is_pyramid_norm:
            tensor.copy_(((torch.arange(tensor.numel()) % 7 - 3) / 32).view(tensor.shape))
            continue
        tensor.fill_(1 if name.endswith("running_var") else 0)
        if name in ("lateral.0.norm.weight", "fine.norm.weight"):
            tensor[:2] = 1
    directory.mkdir()
    save_file(weights, directory / "model.safetensors")
    shutil.copy(source / "config.json", directory)


def read_head_weights(model):
    return deepscan.load_model(model).state_dict()["network.head.conv.weight"]


@pytest.fixture
def run_directory(tmp_path, monkeypatch):
    """A run that was stopped while writing: a file for each window, and the classified crops."""
    monkeypatch.chdir(tmp_path)
    write_classifier(tmp_path / "classifier")
    return shutil.copytree(STORED_DIRECTORY / "run-1-crops", tmp_path / "out.csv.deepscan-run")


def test_resume_predicts_only_the_missing_window(run_directory):
    min(run_directory.glob("part-*.parquet")).unlink()
    summary = deepscan.predict_to_file(IMAGE, "out.csv", **PREDICT_SETTINGS)
    assert (summary.windows, summary.windows_run) == (4, 1)
    expected = deepscan.predict_tile(IMAGE, **PREDICT_SETTINGS)
    assert len(expected) > 4
    scenes.assert_boxes(pd.read_csv("out.csv"), expected[scenes.BOX_COLUMNS], tolerance=0.1)


def test_resume_reuses_saved_windows_and_crop_scores(run_directory):
    # Only a saved result can have this score.
    marker_score = 0.125
    for path in run_directory.glob("crops-*"):
        with zipfile.ZipFile(path) as archive:
            classes_and_scores = np.frombuffer(archive.read("value"), np.float32).copy()
        classes_and_scores[1::2] = marker_score
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("value", classes_and_scores.tobytes())
    summary = deepscan.predict_to_file(IMAGE, "out.csv", **PREDICT_SETTINGS)
    assert (summary.windows, summary.windows_run) == (4, 0)
    assert set(pd.read_csv("out.csv")["cropmodel_score"]) == {marker_score}


def test_training_resumes_from_the_stored_step(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    labels = write_plots(tmp_path, count=2)
    write_sparse_detector(tmp_path / "start")
    compressed = (STORED_DIRECTORY / "training-1/checkpoint.ckpt.xz").read_bytes()
    (tmp_path / "resumed").mkdir()
    (tmp_path / "resumed/checkpoint.ckpt").write_bytes(lzma.decompress(compressed))
    with caplog.at_level("INFO", "deepscan"):
        resumed = deepscan.train(labels, "resumed", **TRAIN_SETTINGS)
    assert "Continuing after step 2." in caplog.text
    assert "Step 2: loss" not in caplog.text and "Step 3: loss" in caplog.text
    # A resumed run does not validate step 0 again, so that entry is from the checkpoint.
    assert [metrics["step"] for metrics in resumed.history] == [0, 4]

    # The checkpoint's steps ran on another CPU, so the weights agree only approximately.
    expected = read_head_weights(deepscan.train(labels, "uninterrupted", **TRAIN_SETTINGS))
    update_norm = (expected - read_head_weights("start")).norm()
    assert (read_head_weights(resumed) - expected).norm() < 0.1 * update_norm
