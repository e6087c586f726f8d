"""The network of crowns-v2."""

import pytest
import torch

import deepscan
from deepscan.demo import draw_forest
from deepscan.errors import SettingsError
from deepscan.models.accelerate.onednn import DepthwiseConv
from deepscan.models.accelerate.tensor_formats import supports_precision
from deepscan.models.architectures.crownnext import CrownNeXt, CrownNeXtLearner


@pytest.mark.parametrize("shape", [(1, 4, 3, 2), (3, 16, 12, 20)])
def test_depthwise_gradients_match_torch(shape):
    torch.manual_seed(0)
    layer, x, weights = DepthwiseConv(shape[1], 7), torch.randn(shape), torch.randn(shape)
    inputs = [x.requires_grad_(), layer.weight, layer.bias]
    custom, reference = (
        torch.autograd.grad((layer.train(mode)(x) * weights).sum(), inputs)
        for mode in (True, False)
    )
    torch.testing.assert_close(custom, reference, atol=1e-4, rtol=1e-4)


def test_converted_backbone_matches_timm_features():
    torch.manual_seed(0)
    convnext = pytest.importorskip("timm").create_model("convnext_atto", ls_init_value=0.5).eval()
    network, images = CrownNeXt(3, 1).eval(), torch.rand(2, 3, 64, 48)
    missing, unexpected = network.load_state_dict(
        CrownNeXtLearner.convert_backbone(convnext.state_dict()), False
    )
    assert not unexpected
    assert not [name for name in missing if name.startswith("stages")]
    expected = convnext.stages[3].downsample[0](convnext.stages[:3](convnext.stem(images)))
    actual = torch.nn.Sequential(*network.stages)(images)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("size", [(1, 1), (17, 50), (48, 33)])
def test_output_stride_is_four_for_any_input_size(size):
    output = CrownNeXt(4, 3).eval()(torch.rand(1, 4, *size))
    assert output.shape == (1, 8, -(-size[0] // 4), -(-size[1] // 4))


@pytest.mark.skipif(
    not supports_precision(torch.device("cpu"), "int8"), reason="this CPU has no int8"
)
def test_int8_matches_float32_and_is_independent_of_other_images(tmp_path):
    path = tmp_path / "forest.tif"
    draw_forest(path, side=480)
    settings = {"model": deepscan.load_model("crowns-v2"), "accelerator": "cpu"}
    quantized = deepscan.predict_tile(path, precision="int8", **settings)
    reference = deepscan.predict_tile(path, precision="float32", **settings)
    assert (
        len(reference) > 20 and deepscan.evaluate(quantized, reference, iou_threshold=0.8).f1 > 0.9
    )
    assert quantized["score"].tolist() != reference["score"].tolist()
    combined = deepscan.predict_tile(
        [torch.rand(3, 480, 480).numpy(), path], precision="int8", **settings
    )
    scores = combined.loc[combined["image_path"] == str(path), "score"]
    assert scores.tolist() == pytest.approx(quantized["score"].tolist(), abs=0.02)


def test_int8_is_rejected_for_unsupported_model():
    with pytest.raises(SettingsError, match="Leave precision unset"):
        deepscan.predict_tile(torch.rand(3, 32, 32).numpy(), model="crowns-v1", precision="int8")
