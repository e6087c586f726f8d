"""`load_model`: names, paths, hub ids and invalid files."""

import json
import re
import shutil
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from omegaconf import OmegaConf
from pytorch_lightning.utilities import AttributeDict

import deepscan
from deepscan.errors import ModelError, SettingsError
from deepscan.models.registry import BUNDLED_DIRECTORY
from tests import scenes


@pytest.fixture(autouse=True)
def forbid_network(monkeypatch):
    def reject_network_call(*_):
        pytest.fail("a local model made a network call")

    monkeypatch.setattr(socket.socket, "connect", reject_network_call)
    monkeypatch.setattr(socket, "getaddrinfo", reject_network_call)


def assert_same_weights(model, network):
    actual = model.network.state_dict()
    assert all(torch.equal(actual[key], value) for key, value in network.state_dict().items())


def test_state_dict_with_legacy_torchvision_names_loads(stock_retinanet, tmp_path):
    def to_legacy_name(name):
        name = re.sub(r"_blocks\.(\d)\.0\.", r"_blocks.\1.", name)
        return re.sub(r"\.conv\.(\d)\.0\.", lambda match: f".conv.{2 * int(match[1])}.", name)

    weights = {to_legacy_name(key): value for key, value in stock_retinanet.state_dict().items()}
    assert weights.keys() != stock_retinanet.state_dict().keys()
    torch.save(weights, tmp_path / "NEON.pt")
    model = deepscan.load_model(tmp_path / "NEON.pt")
    assert_same_weights(model, stock_retinanet)
    assert (model.spec.label_dict, model.spec.score_thresh) == ({"Tree": 0}, 0.1)


class CodeExecutionProbe:
    def __reduce__(self):
        return shutil.copy, ("a.ckpt", "ran")


def test_lightning_checkpoint_loads_without_running_its_code(
    stock_retinanet, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    hyperparameters = AttributeDict(
        config={"score_thresh": 0.25}, old=OmegaConf.create({"a": [1]}), probe=CodeExecutionProbe()
    )
    weights = {f"model.{key}": value for key, value in stock_retinanet.state_dict().items()}
    torch.save(
        {"state_dict": weights, "hyper_parameters": hyperparameters, "label_dict": {"Egret": 0}},
        "a.ckpt",
    )
    model = deepscan.load_model("a.ckpt")
    assert_same_weights(model, stock_retinanet)
    assert (model.spec.label_dict, model.spec.score_thresh) == ({"Egret": 0}, 0.25)
    assert not Path("ran").exists()


def test_hub_id_with_revision_loads_from_cache(deepforest_directory, tmp_path, monkeypatch):
    repo, commit = tmp_path / "models--weecology--deepforest-tree", "ab" * 20
    (repo / "refs").mkdir(parents=True)
    (repo / "refs" / "v2").write_text(commit)
    (repo / "snapshots").mkdir()
    shutil.copytree(deepforest_directory, repo / "snapshots" / commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for arguments in (["weecology/deepforest-tree@v2"], ["weecology/deepforest-tree", "v2"]):
        spec = deepscan.load_model(*arguments).spec
        assert (spec.name, spec.revision, spec.gsd) == ("weecology/deepforest-tree", commit, 0.1)
        assert spec.gsd_warning is None
    with pytest.raises(deepscan.DeepscanError, match="hub did not supply"):
        deepscan.load_model("weecology/deepforest-tree")


def test_invalid_paths_raise_specific_errors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(torch.nn.Linear(1, 1), "module.pt")
    torch.save(torch.nn.Linear(1, 1).state_dict(), "linear.pt")
    torch.save({"head.classification_head.cls_logits.bias": torch.zeros(9)}, "partial.pt")
    Path("text.pt").write_text("version https://git-lfs.github.com/spec/v1")
    Path("truncated.ckpt").write_bytes(Path("linear.pt").read_bytes()[:500])
    Path("models/empty").mkdir(parents=True)
    for name, message in [
        ("module.pt", "state_dict"),
        ("linear.pt", "neither"),
        ("partial.pt", "do not fit"),
        ("text.pt", "damaged"),
        ("truncated.ckpt", "damaged"),
        ("models/empty", "no config.json"),
        ("models/typo", "no model 'models/typo'"),
        ("runs/best.onnx", "no model 'runs/best.onnx'"),
        ("crowns-v9", "crowns-v1"),
        ("bundled:crowns-v9", "crowns-v1"),
    ]:
        with pytest.raises(deepscan.DeepscanError, match=message):
            deepscan.load_model(name)


def test_missing_extra_error_gives_install_command(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "detr"}))
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(deepscan.DeepscanError, match=r'pip install "\.\[transformers\]"'):
        deepscan.load_model(tmp_path)


def test_legacy_yolov5_file_is_rejected_by_name(tmp_path, monkeypatch):
    network = type("DetectionModel", (torch.nn.Module,), {"__module__": "models.yolo"})
    for name in ("models", "models.yolo"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(DetectionModel=network))
    torch.save({"model": network(), "ema": None}, tmp_path / "best.pt")
    with pytest.raises(deepscan.DeepscanError, match="older YOLOv5"):
        deepscan.load_model(tmp_path / "best.pt")


@pytest.fixture
def conflicting_directory(tmp_path, monkeypatch):
    """Enter a directory whose `crowns-v2` subdirectory holds crowns-v1, with `patch_size` 768."""
    shutil.copytree(BUNDLED_DIRECTORY / "crowns-v1", tmp_path / "crowns-v2")
    monkeypatch.chdir(tmp_path)


def test_name_of_bundled_and_local_model_is_rejected_with_both_remedies(conflicting_directory):
    with pytest.raises(ModelError, match=r"Pass \./crowns-v2 .* or bundled:crowns-v2 "):
        deepscan.load_model("crowns-v2")


@pytest.mark.parametrize(
    ("name", "patch_size"),
    [("./crowns-v2", 768), (Path("crowns-v2"), 768), ("bundled:crowns-v2", 896)],
)
def test_unambiguous_name_loads_without_warning(conflicting_directory, caplog, name, patch_size):
    assert deepscan.load_model(name).spec.patch_size == patch_size
    assert not caplog.messages


def test_default_model_is_bundled_and_warns_of_local_directory(conflicting_directory, caplog):
    spec = deepscan.load_model().spec
    assert (spec.name, spec.patch_size) == ("crowns-v2", 896)
    (message,) = caplog.messages
    assert "./crowns-v2" in message and "bundled:crowns-v2" in message


def test_prediction_distinguishes_default_from_explicit_name(conflicting_directory, caplog):
    image = scenes.draw_boxes([], 32, 32)
    deepscan.predict_tile(image, image_gsd=0.1)
    assert caplog.text.count("The default model is the bundled crowns-v2") == 1
    with pytest.raises(ModelError, match="both a bundled model and a path"):
        deepscan.predict_tile(image, image_gsd=0.1, model="crowns-v2")


def test_bundled_directory_does_not_conflict_with_itself(monkeypatch, caplog):
    monkeypatch.chdir(BUNDLED_DIRECTORY)
    assert deepscan.load_model("crowns-v2").spec == deepscan.load_model().spec
    assert not caplog.messages


def test_assigning_a_threshold_to_a_model_is_rejected():
    with pytest.raises(SettingsError, match="Pass score_thresh= to predict_tile"):
        deepscan.load_model("crowns-v1").score_thresh = 0.3
