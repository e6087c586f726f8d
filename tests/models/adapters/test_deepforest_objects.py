"""Loading DeepForest's in-memory objects, which stubs with the same class names replace here."""

import copy

import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file
from torchvision.models.detection import RetinaNet
from torchvision.models.resnet import BasicBlock, ResNet

import deepscan
from deepscan.errors import ModelError
from deepscan.models.architectures.retinanet import RetinaNetModel
from tests import scenes
from tests.detectors import BlobDetector

IMAGE = scenes.draw_boxes(scenes.generate_boxes(0, 5, 160, 160), 160, 160)


def build_deepforest_stub(name, **attributes):
    package, _, name = f"deepforest.{name}".rpartition(".")
    instance = type(name, (torch.nn.Module,), {"__module__": package})()
    for key, value in attributes.items():
        setattr(instance, key, value)
    return instance


def wrap_in_deepforest(network):
    config = OmegaConf.create({"score_thresh": 0.9, "nms_thresh": 0.2})
    return build_deepforest_stub(
        "main.deepforest", model=network, config=config, label_dict={"Elk": 0}
    )


def test_detector_object_gives_its_effective_thresholds(stock_retinanet):
    model = deepscan.load_model(wrap_in_deepforest(stock_retinanet))
    spec = model.spec
    assert isinstance(model, RetinaNetModel)
    assert (spec.label_dict, spec.score_thresh, spec.nms_thresh) == ({"Elk": 0}, 0.1, 0.2)
    actual = model.network.state_dict()
    assert all(
        torch.equal(actual[key], value) for key, value in stock_retinanet.state_dict().items()
    )


def test_nonstandard_retinanet_runs_unmodified(stock_retinanet):
    network = RetinaNet(stock_retinanet.backbone, 1, min_size=160, nms_thresh=0.2).eval()
    network.head = stock_retinanet.head
    stub = wrap_in_deepforest(network)
    detections = deepscan.predict_tile(image=IMAGE, model=stub, patch_size=160, precision="float32")
    (expected,) = network([torch.from_numpy(IMAGE) / 255])
    boxes = expected["boxes"]
    scenes.assert_boxes(detections, boxes[(boxes[:, 2:] > boxes[:, :2]).all(dim=1)], tolerance=0.01)
    assert set(detections.label) == {"Elk"}


def test_detr_matches_its_processor(caplog):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage3", "stage4"]
    )
    sizes = dict.fromkeys(["d_model", "encoder_ffn_dim", "decoder_ffn_dim"], 32)
    config = transformers.DeformableDetrConfig(
        backbone_config=backbone, backbone=None, use_timm_backbone=False,
        use_pretrained_backbone=False, encoder_layers=1, decoder_layers=2, num_labels=1, **sizes,
    )  # fmt: skip
    net = transformers.DeformableDetrForObjectDetection(config).eval().requires_grad_(False)
    processor = transformers.DeformableDetrImageProcessor(
        size={"shortest_edge": 160, "longest_edge": 200}
    )
    outputs = net(**processor(images=IMAGE.transpose(1, 2, 0), return_tensors="pt"))
    score_thresh = float(outputs.logits.sigmoid().flatten().topk(11).values[-2:].mean())
    (expected,) = processor.post_process_object_detection(outputs, score_thresh, [(160, 160)])
    wrapper = build_deepforest_stub(
        "models.DeformableDetr.DeformableDetrWrapper",
        net=net, processor=processor, use_nms=False, label_dict={"Elk": 0},
        config=OmegaConf.create({"score_thresh": score_thresh, "nms_thresh": 0.05}),
    )  # fmt: skip
    for model in (wrapper, wrap_in_deepforest(wrapper)):
        detections = deepscan.predict_tile(image=IMAGE, model=model, patch_size=160)
        scenes.assert_boxes(detections, expected["boxes"].clamp(0, 160), tolerance=0.01)
        assert detections.label.tolist() == ["Elk"] * 10
    assert "limit" not in caplog.text
    deepscan.predict_tile(image=IMAGE, model=wrapper, patch_size=160, score_thresh=1e-6)
    assert "limit of 100 objects" in caplog.text


def test_crop_model_gives_classes_and_crop_config():
    resnet = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=2)
    config = OmegaConf.create({"cropmodel": {"resize": [64, 96], "expand": 7}})
    stub = build_deepforest_stub(
        "model.CropModel", model=resnet, config=config, label_dict={"A": 1, "B": 0}
    )
    model = deepscan.load_model(stub)
    assert (model.spec.label_dict, tuple(model.crop_config.size)) == ({"A": 1, "B": 0}, (64, 96))
    linear_stub = copy.copy(stub)
    linear_stub.model = torch.nn.Linear(1, 2)
    with pytest.raises(ModelError, match="holds a Linear"):
        deepscan.predict_tile(image=IMAGE, model=BlobDetector(), crop_model=linear_stub)


def test_point_model_is_rejected_by_name():
    network = build_deepforest_stub("models.treeformer.TreeFormerModel")
    for model in (network, wrap_in_deepforest(network)):
        with pytest.raises(ModelError, match=r"point model, TreeFormerModel.*wrap it"):
            deepscan.load_model(model)


@pytest.mark.parametrize(
    ("tensor_names", "architecture", "message"),
    [
        (["backbone.encoder.weight", "regression.weight"], None, "point model.*wrap it"),
        (["model.net.model.weight"], "DeformableDetr", "DeformableDetr.*pass that object"),
        (["model.roi_heads.weight"], "maskrcnn", "architecture maskrcnn.*wrap it"),
    ],
)
def test_files_of_unsupported_architectures_are_rejected_by_name(
    tmp_path, tensor_names, architecture, message
):
    weights, path = {name: torch.zeros(1) for name in tensor_names}, tmp_path / "a.ckpt"
    if architecture:
        hyper = {"config": {"architecture": architecture}}
        torch.save({"state_dict": weights, "hyper_parameters": hyper}, path)
    else:
        path = tmp_path
        save_file(weights, path / "model.safetensors")
        (path / "config.json").write_text('{"label_dict": {"Tree": 0}}')
    with pytest.raises(ModelError, match=message):
        deepscan.load_model(path)
