"""Loading files in the format of each DeepForest release."""

import json
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from omegaconf import OmegaConf
from safetensors.torch import save_file
from torchvision import transforms
from torchvision.models.resnet import BasicBlock, ResNet

import deepscan
from deepscan.errors import ModelError
from deepscan.models.architectures.resnet import build_resnet_classifier
from tests import scenes
from tests.detectors import BlobDetector

COW_LABEL_DICT = {"Cow": 0}
CONFIG = {"label_dict": {"Tree": 0}, "score_thresh": 0.3, "nms_thresh": 0.2}
ARGUMENTS_1_5 = {
    "label_dict": COW_LABEL_DICT,
    "config_file": "deepforest_config.yml",
    "config_args": {"nms_thresh": 0.2, "retinanet": {"score_thresh": 0.3}},
    "model": None,
}
HEALTH = {"Dead": 1, "Alive": 0}
NORMALIZE = {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4]}
CROP = {"resize": [64, 96], "expand": 7, "normalize": NORMALIZE}


def get_prefixed_weights(network):
    return {f"model.{key}": value for key, value in network.state_dict().items()}


def write_checkpoint(directory, network, hyperparameters, **entries):
    content = {
        "state_dict": get_prefixed_weights(network),
        "hyper_parameters": hyperparameters,
        **entries,
    }
    torch.save(content, directory / "a.ckpt")
    return directory / "a.ckpt"


def write_model_directory(directory, weights_directory, config):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "model.safetensors").hardlink_to(weights_directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def load_spec_values(path):
    spec = deepscan.load_model(path).spec
    return spec.label_dict, spec.score_thresh, spec.nms_thresh, spec.gsd


@pytest.mark.parametrize(
    ("hyperparameters", "entries"),
    [
        (ARGUMENTS_1_5, {}),
        ({"config": OmegaConf.create(CONFIG)}, {"label_dict": OmegaConf.create(COW_LABEL_DICT)}),
        (OmegaConf.create({"config": CONFIG | {"label_dict": COW_LABEL_DICT}}), {}),
        ({"config": CONFIG}, {"label_dict": COW_LABEL_DICT}),
        (
            {"config": CONFIG | {"score_thresh": np.float64(0.3)}},
            {"label_dict": {np.str_("Cow"): np.int64(0)}},
        ),
    ],
    ids=["1.5", "2.0", "2.0 arguments", "2.1", "from NumPy"],
)
def test_detector_checkpoint_gives_classes_and_thresholds(
    stock_retinanet, tmp_path, hyperparameters, entries
):
    path = write_checkpoint(tmp_path, stock_retinanet, hyperparameters, **entries)
    assert load_spec_values(path) == (COW_LABEL_DICT, 0.3, 0.2, None)


@pytest.mark.parametrize(
    "config", [ARGUMENTS_1_5, CONFIG | {"label_dict": COW_LABEL_DICT}], ids=["1.5", "2"]
)
def test_detector_directory_gives_classes_and_thresholds(deepforest_directory, tmp_path, config):
    assert load_spec_values(write_model_directory(tmp_path, deepforest_directory, config)) == (
        COW_LABEL_DICT,
        0.3,
        0.2,
        None,
    )


def test_missing_thresholds_warn_and_invalid_thresholds_raise(
    deepforest_directory, tmp_path, caplog
):
    directory = write_model_directory(
        tmp_path / "a", deepforest_directory, {"config_file": "cows.yml"}
    )
    assert load_spec_values(directory)[1:3] == (0.1, 0.05) and "its config file" in caplog.text
    with pytest.raises(ModelError, match="unusable score_thresh"):
        load_spec_values(
            write_model_directory(tmp_path / "b", deepforest_directory, {"score_thresh": "high"})
        )


@pytest.mark.parametrize(
    "relative_path", ["models/birds", "deepforest-tree-experiments/deepforest-tree"]
)
@pytest.mark.parametrize(
    ("config", "gsd"),
    [
        ({"label_dict": {"Bird": 0}, "config_args": None}, None),
        ({"label_dict": {"Tree": 0}, "config_args": None}, 0.1),
        (CONFIG | {"architecture": "retinanet"}, 0.1),
        (CONFIG, None),
    ],
    ids=["birds", "published", "published v2", "fine-tuned"],
)
def test_gsd_is_inferred_from_config_not_from_path(
    deepforest_directory, tmp_path, relative_path, config, gsd
):
    spec = deepscan.load_model(
        write_model_directory(tmp_path / relative_path, deepforest_directory, config)
    ).spec
    assert (spec.gsd, bool(spec.gsd_warning)) == (gsd, bool(gsd))


@pytest.mark.parametrize(
    ("settings", "warning_count"),
    [
        ({"image_gsd": 0.05}, 1),
        ({"image_gsd": 0.1}, 0),
        ({"image_gsd": 0.05, "gsd": 0.1}, 0),
        ({"image_gsd": 0.05, "patch_size": 800}, 0),
    ],
)
def test_inferred_gsd_warns_only_when_it_causes_resampling(
    deepforest_directory, tmp_path, caplog, settings, warning_count
):
    model = write_model_directory(tmp_path, deepforest_directory, {"label_dict": {"Tree": 0}})
    deepscan.predict_tile(image=[scenes.draw_boxes([], 32, 32)] * 2, model=model, **settings)
    assert caplog.text.count("Set gsd") == warning_count


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    return ResNet(BasicBlock, [1, 1, 1, 1], num_classes=2).eval().requires_grad_(False)


def assert_matches_deepforest(model, resnet, expected_transform):
    image = scenes.draw_boxes([(30, 40, 60, 60)], 100, 100)
    detections = deepscan.predict_tile(
        image=image, model=BlobDetector(), crop_model=model, precision="float32"
    )
    crop = expected_transform(torch.from_numpy(image[:, 33:67, 23:67]) / 255)
    score, class_index = resnet(transforms.Resize([64, 96])(crop)[None]).softmax(1).max(1)
    assert detections["cropmodel_label"].tolist() == [["Alive", "Dead"][class_index]]
    assert detections["cropmodel_score"].tolist() == pytest.approx(score.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("normalize", "expected_transform"),
    [
        (NORMALIZE, transforms.Normalize(**NORMALIZE)),
        (False, torch.nn.Identity()),
        (None, transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])),
    ],
)
@pytest.mark.parametrize("has_full_config", [False, True])
def test_crop_model_checkpoint_gives_preprocessing(
    resnet, tmp_path, has_full_config, normalize, expected_transform
):
    crop = CROP | {"normalize": normalize}
    hyperparameters = {"config": None, "config_args": crop}
    if has_full_config:
        hyperparameters = {
            "config": OmegaConf.create(CONFIG | {"cropmodel": crop}),
            "config_args": None,
        }
    model = deepscan.load_model(
        write_checkpoint(tmp_path, resnet, hyperparameters, label_dict=HEALTH)
    )
    assert_matches_deepforest(model, resnet, expected_transform)
    options = json.loads(json.dumps(model.get_network_options()))  # As in config.json.
    rebuilt = build_resnet_classifier(model.spec, resnet.state_dict(), **options)
    assert_matches_deepforest(rebuilt, resnet, expected_transform)


def test_crop_model_with_model_type_is_not_loaded_by_transformers(resnet, tmp_path, monkeypatch):
    directory, repo, commit = tmp_path / "saved", tmp_path / "models--lab--health", "ab" * 20
    directory.mkdir()
    save_file(get_prefixed_weights(resnet), directory / "model.safetensors")
    config = CONFIG | {"model_type": "resnet", "cropmodel": CROP | {"label_dict": HEALTH}}
    (directory / "config.json").write_text(json.dumps(config))
    shutil.copytree(directory, repo / "snapshots" / commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in (directory, f"lab/health@{commit}"):
        assert_matches_deepforest(name, resnet, transforms.Normalize(**NORMALIZE))
