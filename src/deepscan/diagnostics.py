"""The report of `deepscan doctor`: library versions, and a check and timing of each device."""

import platform
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import pyogrio
import rasterio
import torch
from torch import Tensor

from deepscan.demo import draw_forest
from deepscan.models.accelerate.tensor_formats import supports_precision
from deepscan.models.base import InferenceConfig, Model
from deepscan.models.devices import (
    CPU,
    choose_batch_size,
    list_visible_gpus,
    probe_device,
    run_device_check,
)
from deepscan.models.loading import load_model
from deepscan.models.runner import ModelRunner, extract_last_output, is_output_close

_LIBRARIES = ("torchvision", "pytorch-lightning", "rasterio", "geopandas", "shapely", "numpy")
_WINDOW_SIZE = 512
_WINDOW_HECTARES = (_WINDOW_SIZE * 0.1) ** 2 / 10_000
_REINSTALL_TORCH = (
    "run `pip uninstall torch torchvision`, and then the command that "
    "https://pytorch.org/get-started/locally gives for"
)


def iter_report_lines() -> Iterator[str]:
    """Yield each line of the report as soon as it is known."""
    yield f"deepscan {version('deepscan')}, Python {platform.python_version()}"
    yield platform.platform()
    library_versions = [f"{name} {version(name)}" for name in _LIBRARIES]
    yield ", ".join([f"torch {torch.__version__}", *library_versions])
    yield f"GDAL {rasterio.__gdal_version__} (rasters), {pyogrio.__gdal_version_string__} (shapes)"
    model, image = load_model(), _draw_test_image()
    expected = extract_last_output(model(image))
    for device in (CPU, *list_visible_gpus()):
        if device != CPU and (error := probe_device(device)):
            yield f"\n{device} does not work: {error}."
            continue
        yield f"\n{device} ({_describe_device(device)})"
        for precision in model.spec.precisions:
            if supports_precision(device, precision):
                outcome = _check_precision(model, device, precision, image, expected)
                yield f"  {precision}: {outcome}"
    yield f"\nThe speeds are those of {model.spec.name}'s network alone, at 10 cm."
    if advice := get_gpu_advice():
        yield f"\n{advice}"


def _draw_test_image() -> Tensor:
    """Return one window of the synthetic forest, as 1 x 3 x H x W in [0, 1]."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "forest.tif")
        draw_forest(path, _WINDOW_SIZE)
        with rasterio.open(path) as file:
            return torch.from_numpy(file.read())[None] / 255


def _describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        return f"{torch.cuda.get_device_name(device)}, {free_bytes / 2**30:.1f} GB free"
    if device.type == "mps":
        return "the Mac's GPU"
    return f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s)"


@torch.inference_mode()
def _check_precision(
    model: Model, device: torch.device, precision: str, image: Tensor, expected: object
) -> str:
    """Run `model` on batches of `image`, and describe its agreement with `expected` and speed."""
    spec = model.spec
    config = InferenceConfig(device, precision, spec.score_thresh, spec.nms_thresh, _WINDOW_SIZE)
    runner = ModelRunner(model, config)
    batch_size = choose_batch_size(device, spec, _WINDOW_SIZE**2)
    durations = []

    def run_batches() -> bool:
        for _ in range(3):  # The first call includes the runner's device check and kernel setup.
            start_time = time.perf_counter()
            output = extract_last_output(runner(image.repeat(batch_size, 1, 1, 1).to(device)))
            durations.append(time.perf_counter() - start_time)
        return is_output_close(output, expected)

    if error := run_device_check(run_batches):
        return f"wrong: {error}"
    if runner.config.device != device or runner.config.precision != precision:
        return f"wrong, so a run uses {runner.config.precision} on the {runner.config.device}"
    return f"right, {batch_size * _WINDOW_HECTARES / min(durations):.3g} hectares a second"


def get_gpu_advice() -> str | None:
    """Return what to install for a GPU that torch cannot use, or `None` if there is no such GPU."""
    gpus = list_visible_gpus()
    if gpus and not any(map(probe_device, gpus)):
        return None
    nvidia_report = query_nvidia_smi()
    if card := re.search(r"Product Name\s*: (.+)", nvidia_report):
        return f"The {card[1].strip()} cannot be used. {_get_nvidia_remedy(nvidia_report)}"
    if platform.system() == "Darwin" and "ARM64" in platform.version():
        if platform.machine() != "arm64":
            return "This Python is for Intel Macs. For the GPU, install one for Apple silicon."
        return "To use the Mac's GPU, update macOS and run `pip install -U torch torchvision`."
    return None


def query_nvidia_smi() -> str:
    """Return the output of `nvidia-smi -q`, or "" if the NVIDIA driver is not installed."""
    if not (program := shutil.which("nvidia-smi")):
        return ""
    return subprocess.run([program, "-q"], capture_output=True, text=True, errors="replace").stdout


def _get_nvidia_remedy(nvidia_report: str) -> str:
    torch_cuda = torch.version.cuda
    if not torch_cuda:
        return f"This torch was built without CUDA. To use the card, {_REINSTALL_TORCH} CUDA."
    driver_cuda = re.search(r"CUDA Version\s*: (\d+)", nvidia_report)
    if driver_cuda and int(driver_cuda[1]) < int(torch_cuda.split(".")[0]):
        return (
            f"Its driver is for CUDA {driver_cuda[1]}, and this torch needs {torch_cuda}. Update "
            f"the NVIDIA driver, or {_REINSTALL_TORCH} CUDA {driver_cuda[1]}."
        )
    if not torch.cuda.device_count():
        return "It is hidden from this process. Check CUDA_VISIBLE_DEVICES, or ask SLURM for a GPU."
    return (
        "This torch has no kernels for it, or the card is busy. For an old card, "
        f"{_REINSTALL_TORCH} an older CUDA than {torch_cuda}. A very new card needs the newest."
    )
