"""Models and checkpoints from an earlier release. The stored files must never be regenerated."""

import lzma
import shutil
from importlib.resources import files

import pandas as pd
import pytest
import torch

import deepscan
from deepscan.errors import OutputError
from tests import scenes
from tests.stored.test_formats import HERE, IMAGE
from tests.training.helpers import (
    call_after_step,
    raise_memory_error,
    read_weights,
    train,
    write_plots,
)

TRAIN_SETTINGS = {"max_steps": 6, "checkpoint_every": 2, "precision": "float32", "zoom": (1, 1)}
#: The fingerprint that version 0.1 computed for that run.
VERSION_0_1_FINGERPRINT = "80ddb7a5c7b4ce3e1842dee97c18b5531d578915bb92fc03f22293c58487fad6"


@pytest.fixture
def models(tmp_path):
    """A detector with the weights of crowns-v1, and a classifier."""
    directory = shutil.copytree(HERE / "models-1", tmp_path / "models")
    bundled = files("deepscan") / "bundled" / "crowns-v1" / "model.safetensors"
    (directory / "detector/model.safetensors").write_bytes(bundled.read_bytes())
    compressed = (directory / "classifier/model.safetensors.xz").read_bytes()
    (directory / "classifier/model.safetensors").write_bytes(lzma.decompress(compressed))
    return directory


def test_format_1_models_reproduce_stored_detections(models):
    detections = deepscan.predict_tile(
        IMAGE, model=models / "detector", crop_model=models / "classifier", precision="float32"
    )
    expected = pd.read_csv(models / "found.csv")
    scenes.assert_boxes(detections, expected[scenes.BOX_COLUMNS], tolerance=0.01)
    for column in ("label", "cropmodel_label"):
        assert sorted(detections[column]) == sorted(expected[column])
    for column in ("score", "cropmodel_score"):
        assert sorted(detections[column]) == pytest.approx(sorted(expected[column]), abs=2e-4)


def test_version_0_1_training_checkpoint_resumes(tmp_path, caplog):
    labels = write_plots(tmp_path, classes=("Red", "Blue"))
    settings = {**TRAIN_SETTINGS, "model": "crowns-v1"}
    with call_after_step(2, raise_memory_error), pytest.raises(MemoryError):
        train(labels, tmp_path / "model", **settings)
    # A real checkpoint is too large for the repository, so convert this one to the 0.1 layout.
    path = tmp_path / "model/checkpoint.ckpt"
    checkpoint = torch.load(path)
    del checkpoint["state_dict"]["average.n_averaged"]
    state = {
        k.replace("average.module.", "average."): v for k, v in checkpoint["state_dict"].items()
    }
    torch.save({**checkpoint, "state_dict": state, "fingerprint": VERSION_0_1_FINGERPRINT}, path)

    with pytest.raises(OutputError, match="--model crowns-v1"):
        train(labels, tmp_path / "model", **TRAIN_SETTINGS, seed=1)
    with caplog.at_level("INFO", "deepscan"):
        resumed_weights = read_weights(train(labels, tmp_path / "model", **settings))
    assert "Continuing after step 2." in caplog.text
    assert torch.equal(
        resumed_weights, read_weights(train(labels, tmp_path / "uninterrupted", **settings))
    )
