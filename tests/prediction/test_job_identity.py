"""Jobs with a user's own objects: different ones never match, and the same one always does."""

import operator
import re
import threading
from collections import deque
from functools import lru_cache, partial
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn

import deepscan
from deepscan.cli import main
from deepscan.prediction.manifest import RunManifest
from tests.commands import start_python, wait_for_exit
from tests.detectors import BlobDetector, FaultInjector

MODULE_NAME = "tests.prediction.test_job_identity"
IMAGE = np.full((3, 32, 32), 90, np.uint8)


def predict(transform=None, model=None, **settings):
    model = model or BlobDetector()
    return deepscan.predict_to_file(IMAGE, "out.csv", model=model, transform=transform, **settings)


def capture(value):
    return lambda images: (images, value)[0]


def define(source, **global_values):
    namespace = {"__name__": "user_script", **global_values}
    exec(source, namespace)
    return namespace["transform"]


def build_config_module(gain):
    module = ModuleType("user_config")
    module.GAIN = gain
    return module


def build_hooked_layer(gain):
    layer = nn.Identity()
    layer.register_forward_hook(lambda _layer, _inputs, output: output * gain)
    return layer


class SlottedGain:
    __slots__ = ("gain",)

    def __init__(self, gain):
        self.gain = gain

    def __call__(self, images):
        return images * self.gain


PROPERTY_SOURCE = """
class Gain:
    gain = property(lambda self: {})
    def __call__(self, x): return x * self.gain
transform = Gain()
"""
HELPER_SOURCE = "def get_gain(): return GAIN\ndef transform(x): return x * get_gain()"
#: Each builds one of two different transforms, for 0 and 1.
TRANSFORM_BUILDERS = {
    "builtin": lambda i: (torch.sqrt, torch.square)[i],
    "method descriptor": lambda i: (torch.Tensor.sqrt, torch.Tensor.square)[i],
    "methodcaller": lambda i: operator.methodcaller("mul", i + 1),
    "slice": lambda i: capture(slice(i, 3)),
    "range": lambda i: capture(range(i, 3)),
    "ufunc": lambda i: capture((np.sqrt, np.square)[i]),
    "torch dtype": lambda i: capture((torch.float16, torch.bfloat16)[i]),
    "array dtype": lambda i: capture(np.zeros(3, ("int32", "float32")[i])),
    "array shape": lambda i: capture(np.ones(((3, 1), (1, 3))[i])),
    "tensor shape": lambda i: partial(torch.mul, other=torch.ones(((1,), (1, 1))[i])),
    "nesting": lambda i: capture(([[1], [2, 3]], [[1, 2], [3]])[i]),
    "pattern": lambda i: capture(re.compile("ab"[i])),
    "deque": lambda i: capture(deque([i])),
    "generator seed": lambda i: capture(np.random.default_rng(i)),
    "slots": SlottedGain,
    "layer order": lambda i: nn.Sequential(nn.Tanh(), nn.Sigmoid(), (nn.Tanh, nn.Sigmoid)[i]()),
    "hook": build_hooked_layer,
    "global": lambda i: define(HELPER_SOURCE, GAIN=i),
    "decorated": lambda i: torch.no_grad()(define(HELPER_SOURCE, GAIN=i)),
    "cached": lambda i: capture(lru_cache(define(HELPER_SOURCE, GAIN=i))),
    "module attribute": lambda i: define(
        "transform = lambda x: x * config.GAIN", config=build_config_module(i)
    ),
    "property": lambda i: define(PROPERTY_SOURCE.format(i)),
    "beside a lock": lambda i: capture([threading.Lock(), slice(i)]),
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", TRANSFORM_BUILDERS)
def test_only_the_same_transform_matches(name):
    build_transform = TRANSFORM_BUILDERS[name]
    predict(build_transform(0))
    assert predict(build_transform(0)).already_done
    with pytest.raises(deepscan.DeepscanError, match="other settings"):
        predict(build_transform(1))


def test_saved_windows_of_another_transform_are_not_reused(job, monkeypatch):
    def run_job(transform):
        return deepscan.predict_to_file(
            job.inputs, job.output, model=FaultInjector(), transform=transform, batch_size=1
        )

    monkeypatch.setenv("FAIL_AFTER", "3")
    with pytest.raises(ZeroDivisionError):
        run_job(torch.sqrt)
    monkeypatch.delenv("FAIL_AFTER")
    assert run_job(torch.square).windows_run == 7


def test_work_saved_without_state_hash_is_resumed(job, monkeypatch):
    def run_job():
        return deepscan.predict_to_file(job.inputs, job.output, model=FaultInjector(), batch_size=1)

    with monkeypatch.context() as patch:
        patch.setattr(RunManifest, "from_plan", RunManifest)
        patch.setenv("FAIL_AFTER", "3")
        with pytest.raises(ZeroDivisionError):
            run_job()
    assert run_job().windows_run == 4 and job.has_expected_output()


class StreamingDetector(BlobDetector):
    def __init__(self):
        super().__init__()
        self.thresholds = (index / 10 for index in range(10))

    def __deepcopy__(self, _memo):
        return BlobDetector()


def test_unhashable_state_matches_no_job(caplog):
    predict(model=StreamingDetector())
    assert "uses a generator" in caplog.text
    with pytest.raises(deepscan.DeepscanError, match="already exists"):
        predict(model=StreamingDetector())


def test_unhashable_state_is_refused_for_several_tasks(job, monkeypatch, capsys):
    for name, value in {"ID": "0", "MIN": "0", "MAX": "1", "COUNT": "2"}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", value)
    model = f"model._target_={MODULE_NAME}.StreamingDetector"
    assert main([*job.command[2:], model, "shard=array"]) == 1
    assert "__getstate__" in capsys.readouterr().err


def predict_with_every_transform():
    values = [build_transform(0) for build_transform in TRANSFORM_BUILDERS.values()]
    return predict(capture([values, set(TRANSFORM_BUILDERS)]))


def test_job_matches_in_a_new_process():
    script = f"from {MODULE_NAME} import predict_with_every_transform as run; run()"
    wait_for_exit(start_python("-c", script, PYTHONHASHSEED=1))
    assert predict_with_every_transform().already_done
