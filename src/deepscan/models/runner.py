"""Run a model on one device, after checking that device's output against the CPU's."""

import logging
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from deepscan.errors import get_first_line
from deepscan.models.accelerate.thread_groups import ThreadGroups
from deepscan.models.base import InferenceConfig, Model, ModelOutput
from deepscan.models.devices import CPU, select_device_and_precision

logger = logging.getLogger(__name__)

#: The number of highest-scoring detections that two outputs are compared by.
_MAX_COMPARED_DETECTIONS = 20
#: Detections below this score may be near-ties, which devices break differently.
_MIN_COMPARED_SCORE = 0.3


class ModelRunner:
    """Calls a prepared model. On a GPU, the first batch is checked against float32 on the CPU.

    Attributes:
        config: The config in effect, after any fallback to another precision or device.
    """

    def __init__(self, model: Model, config: InferenceConfig) -> None:
        # The caller owns the model. A strong reference would keep it in `_runner_cache` forever.
        self._model = weakref.proxy(model)
        self._is_verified = config.device.type == "cpu"
        self.config = config
        if self._is_verified:
            self._prepare(config)

    def __call__(self, images: Tensor) -> ModelOutput:
        """Run a batch of N x C x H x W floats. If float16 overflows, switch to float32."""
        if not self._is_verified:
            self._prepare(self._select_verified_config(images))
            self._is_verified = True
        images = images.to(self.config.device)
        if self._thread_groups:
            return self._thread_groups.run_batch(self.module, images)
        try:
            return _run_module(self.module, images, self.config)
        except FloatingPointError:
            if self.config.precision != "float16":
                raise
        logger.warning("%s overflows float16; going on in float32.", self._model.spec.name)
        self._prepare(replace(self.config, precision="float32"))
        return self(images)

    def _prepare(self, config: InferenceConfig) -> None:
        self.module = self._model.prepare_for_inference(config)
        self.config = config
        use_thread_groups = self._model.spec.thread_safe and config.device.type == "cpu"
        self._thread_groups = ThreadGroups() if use_thread_groups else None

    def _select_verified_config(self, images: Tensor) -> InferenceConfig:
        """Return the fastest config that matches the CPU on the last image of the full batch."""
        # Without a threshold, even an image of bare ground has detections to compare.
        check_config = replace(self.config, score_thresh=0)
        try:
            cpu_config = replace(check_config, device=CPU, precision="float32")
            cpu_module = self._model.prepare_for_inference(cpu_config)
            expected = extract_last_output(cpu_module(images[-1:].cpu()))
        except RuntimeError as error:
            logger.warning(
                "%s does not run on the CPU (%s), so its output on %s is not checked.",
                self._model.spec.name,
                get_first_line(error),
                check_config.device,
            )
            return self.config

        def matches_cpu(precision: str) -> bool:
            config = replace(check_config, precision=precision)
            outputs = _run_module(self._model.prepare_for_inference(config), images, config)
            return is_output_close(extract_last_output(outputs), expected)

        device, precision = select_device_and_precision(
            check_config.device, check_config.precision, matches_cpu
        )
        return replace(self.config, device=device, precision=precision)


#: For each model and device: the cache key of the latest runner, and that runner.
_runner_cache: weakref.WeakKeyDictionary[Model, dict[torch.device, tuple[object, ModelRunner]]]
_runner_cache = weakref.WeakKeyDictionary()


def get_runner(model: Model, config: InferenceConfig) -> ModelRunner:
    """Return the cached runner of `model`, or a new one if its weights or `config` have changed."""
    if not model.spec.thread_safe:  # Its module may be stateful.
        return ModelRunner(model, config)
    checksums = [float(tensor.sum()) for tensor in model.state_dict().values()]
    key = config, checksums, torch.get_num_threads(), os.getpid()
    runners = _runner_cache.setdefault(model, {})
    if config.device not in runners or runners[config.device][0] != key:
        runners[config.device] = key, ModelRunner(model, config)
    return runners[config.device][1]


def extract_last_output(outputs: object) -> object:
    """Return a model's output for the last image of a batch, as float32 on the CPU.

    Returns:
        A tensor of class scores, a dict of `scores` and `boxes` or `points`, or `None` if `outputs`
        has no supported format.
    """
    if isinstance(outputs, Mapping):
        outputs = outputs.get("out")
    if isinstance(outputs, Tensor):
        return outputs[-1].float().cpu()
    if isinstance(outputs, Sequence) and outputs and isinstance(outputs[-1], Mapping):
        keys = outputs[-1].keys() & {"scores", "boxes", "points"}
        return {key: torch.as_tensor(outputs[-1][key]).float().cpu() for key in keys}
    return None


def is_output_close(actual: object, expected: object) -> bool:
    """Compare two results of `extract_last_output`, allowing for a device's rounding errors.

    Outputs in an unsupported format count as close, because postprocessing rejects them later.
    """
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        if actual.shape != expected.shape:
            return False
        return bool((actual - expected).norm() <= 0.1 * expected.norm() + 1e-3)
    if isinstance(actual, dict) and isinstance(expected, dict) and "scores" in expected:
        return _is_detection_output_close(actual, expected)
    return True


def _is_detection_output_close(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> bool:
    actual_scores, expected_scores = (
        output["scores"].sort(descending=True).values[:_MAX_COMPARED_DETECTIONS]
        for output in (actual, expected)
    )
    # A detection near a model's built-in threshold may be in only one of the outputs.
    if abs(len(actual_scores) - len(expected_scores)) > 1 + len(expected_scores) // 4:
        return False
    common_count = min(len(actual_scores), len(expected_scores))
    if not common_count:
        return True
    score_error = (actual_scores[:common_count] - expected_scores[:common_count]).abs().sum()
    if not score_error <= 0.2 * expected_scores[:common_count].sum():  # Also true for NaN.
        return False

    key = "boxes" if "boxes" in expected else "points"
    is_confident = expected["scores"] >= max(_MIN_COMPARED_SCORE, float(expected_scores[-1]))
    if key not in expected or not is_confident.any():
        return True
    coordinates = expected[key][is_confident]
    longest_sides = (coordinates[:, -2:] - coordinates[:, :2]).amax(dim=1)
    distances = torch.cdist(coordinates, actual[key], p=torch.inf).amin(dim=1)
    return bool((distances <= 3 + 0.15 * longest_sides).sum() >= len(coordinates) // 2)


def _run_module(module: nn.Module, images: Tensor, config: InferenceConfig) -> ModelOutput:
    if images.is_cuda and config.precision == "float32":
        with _disable_tf32():
            return module(images)
    return module(images)


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Keep cuDNN from rounding float32 inputs to a 10-bit mantissa."""
    conv_backend = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous_precision = conv_backend.fp32_precision
    conv_backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        conv_backend.fp32_precision = previous_precision
