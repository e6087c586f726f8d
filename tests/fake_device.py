"""A fake GPU. Its tensors store CPU values, report its device, and reject CPU operands."""

import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace

import torch
from pytorch_lightning.accelerators import CUDAAccelerator, MPSAccelerator
from torch import Tensor
from torch.overrides import TorchFunctionMode

from deepscan.models import devices
from deepscan.models.accelerate import tensor_formats

CPU = torch.device("cpu")
#: Operators that accept tensors from both a real device and the CPU.
CROSS_DEVICE_OPERATORS = {
    "copy_",
    "__getitem__",
    "__setitem__",
    "_has_compatible_shallow_copy_type",
    "__set__",
}


def list_tensors(value):
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    is_container = isinstance(value, list | tuple | dict)
    return [tensor for item in items for tensor in list_tensors(item)] if is_container else []


class FakeGpu(TorchFunctionMode):
    """`fault(input, result)` replaces the result of each convolution."""

    def __init__(self, kind, fault=None):
        super().__init__()
        self.device, self.fault, self.memory = torch.device(kind, 0), fault, weakref.WeakSet()
        #: The type of each convolution's input, and whether it was channels last.
        self.convolution_inputs = []

    def is_on_device(self, tensor):
        return not tensor.is_mkldnn and tensor.untyped_storage() in self.memory

    def register_tensors(self, result):
        self.memory.update(tensor.untyped_storage() for tensor in list_tensors(result))
        return result

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        inputs = list_tensors([args, kwargs])
        on_device = any(map(self.is_on_device, inputs))
        if name == "_parse_to":
            return func(*args, **kwargs)
        if name == "__get__" and on_device:
            overrides = {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}
            attribute = func.__self__.__name__
            return (
                overrides[attribute]
                if attribute in overrides
                else self.register_tensors(func(*args))
            )
        if name in ("to", "cpu"):
            return self.move(*args, *[CPU] * (name == "cpu"), **kwargs)
        if on_device and name in ("numpy", "__array__"):
            raise TypeError("A tensor on the GPU cannot become an array.")
        if kwargs.pop("pin_memory", False):
            assert self.device.type == "cuda"
        if (requested_device := kwargs.get("device")) is not None:
            on_device = torch.device(requested_device).type == self.device.type
            result = func(*args, **kwargs | {"device": CPU if on_device else requested_device})
            return self.register_tensors(result.clone()) if on_device else result
        if name in CROSS_DEVICE_OPERATORS:
            on_device = self.is_on_device(inputs[0])
            if name == "__getitem__" and not on_device and any(map(self.is_on_device, inputs)):
                raise RuntimeError("A CPU tensor was_on_device indexed from the GPU.")
        elif on_device and any(tensor.ndim and not self.is_on_device(tensor) for tensor in inputs):
            raise RuntimeError(f"{name} got tensors on two devices.")
        result = self.compute(func, name, args, kwargs) if on_device else func(*args, **kwargs)
        return self.register_tensors(result) if on_device else result

    def compute(self, func, name, args, kwargs):
        if name != "conv2d":
            return func(*args, **kwargs)
        self.convolution_inputs.append((args[0].dtype, not args[0].is_contiguous()))
        # Most CPUs are very slow in float16.
        float32_args = [arg.float() if isinstance(arg, Tensor) else arg for arg in args]
        result = func(*float32_args, **kwargs).to(args[0].dtype)
        return self.fault(args[0], result) if self.fault else result

    def move(self, tensor, *args, **kwargs):
        target, remaining_args = kwargs.pop("device", None), []
        for arg in args:
            if isinstance(arg, Tensor):
                target = self.device if self.is_on_device(arg) else CPU
                remaining_args.append(arg.dtype)
            elif isinstance(arg, str | torch.device):
                target = arg
                remaining_args.append(CPU)
            else:
                remaining_args.append(arg)
        was_on_device = self.is_on_device(tensor)
        on_device = (
            was_on_device if target is None else torch.device(target).type == self.device.type
        )
        result = tensor.to(*remaining_args, **kwargs)
        result = result if on_device == was_on_device else result.clone()
        if on_device and self.device.type == "mps" and result.dtype == torch.float64:
            raise TypeError("MPS has no float64.")
        return self.register_tensors(result) if on_device else result


@contextmanager
def simulate_gpu(monkeypatch, kind, fault=None, count=1):
    """Make torch and Lightning see `count` GPUs of `kind`, and no others."""
    gpu, stream = FakeGpu(kind, fault), SimpleNamespace(synchronize=lambda: None)
    cuda = {
        "device_count": lambda: count * (kind == "cuda"),
        "is_available": lambda: False,  # Or torch itself would call the driver.
        "get_device_capability": lambda *_: (8, 6),
        "get_device_name": lambda *_: "Fake",
        "mem_get_info": lambda *_: (2**29, 2**29),
        "set_device": lambda *_: None,
        "Stream": lambda *_: stream,
        "current_stream": lambda *_: stream,
        "stream": nullcontext,
        "device": lambda *_: gpu,  # A mode is thread-local, and uploads use another thread.
    }
    with monkeypatch.context() as patch, ExitStack() as stack:
        for name, stub in cuda.items():
            patch.setattr(torch.cuda, name, stub)
        patch.setattr(torch.backends.mps, "is_available", lambda: kind == "mps")
        patch.setattr(Tensor, "record_stream", lambda *_: None)
        patch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)
        patch.setattr(tensor_formats, "channels_last_disabled_devices", set())
        accelerator = CUDAAccelerator if kind == "cuda" else MPSAccelerator
        patch.setattr(accelerator, "is_available", staticmethod(lambda: True))
        patch.setattr(accelerator, "parse_devices", staticmethod(lambda _: [0]))
        patch.setattr(accelerator, "get_parallel_devices", staticmethod(lambda _: [gpu.device]))
        patch.setattr(accelerator, "teardown", lambda _: None)
        for cached_function in (devices.probe_device, devices._warn_once):
            cached_function.cache_clear()
            stack.callback(cached_function.cache_clear)
        yield stack.enter_context(gpu)
