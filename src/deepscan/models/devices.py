"""Select and check the devices of a run, and choose batch sizes and thread counts for them."""

import logging
import os
import warnings
from collections.abc import Callable
from functools import cache, partial

import torch
from torchvision.ops import nms

from deepscan.errors import SettingsError, get_first_line
from deepscan.models.accelerate import tensor_formats
from deepscan.models.accelerate.thread_groups import get_thread_group_count
from deepscan.models.base import ModelSpec
from deepscan.models.preprocessing import resample_images
from deepscan.settings.prediction import PredictSettings
from deepscan.system.cluster import Shard

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")
DOCTOR_HINT = "`deepscan doctor` checks this machine."

#: Starting another process and GPU takes about as long as predicting this many windows on a GPU.
_MIN_WINDOWS_PER_GPU = 1000
#: A high estimate of a detector's activation memory for each input pixel.
_ACTIVATION_BYTES_PER_PIXEL = 800


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is an out-of-memory error. MPS raises a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def run_device_check(matches_cpu: Callable[[], bool]) -> str | None:
    """Call `matches_cpu`, and return why it failed, or `None` if it returned true.

    An out-of-memory error propagates, because a smaller batch may succeed.
    """
    try:
        return None if matches_cpu() else "its output differs from the CPU's"
    except (RuntimeError, AssertionError, TypeError, FloatingPointError) as error:
        if is_out_of_memory(error):
            raise
        return get_first_line(error).rstrip(".")


def select_device_and_precision(
    device: torch.device, precision: str, matches_cpu: Callable[[str], bool]
) -> tuple[torch.device, str]:
    """Return the fastest device and precision whose results are correct.

    Each failure logs a warning and falls back one step: to float32, then to the contiguous memory
    format, then to the CPU.

    Args:
        device: The requested device.
        precision: The requested precision.
        matches_cpu: Runs on `device` in the given precision, and compares the result with the CPU.
    """
    while device.type != "cpu" and (reason := run_device_check(partial(matches_cpu, precision))):
        failure = f"{device} failed its check in {precision}: {reason}"
        if precision != "float32":
            precision = "float32"
            fallback = "Trying float32"
        elif tensor_formats.get_memory_format(device) == torch.channels_last:
            tensor_formats.channels_last_disabled_devices.add(device)
            fallback = "Trying a slower memory layout"
        else:
            device = CPU
            fallback = "Going on with the CPU"
        logger.warning("%s. %s. %s", failure, fallback, DOCTOR_HINT)
    return device, precision


def list_visible_gpus() -> list[torch.device]:
    """Return the GPUs that torch reports, including any that this build of torch cannot use."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    return [torch.device(kind, index) for kind, count in counts.items() for index in range(count)]


@cache
def probe_device(device: torch.device) -> str | None:
    """Smoke-test the kernels that every run needs, and return why `device` failed, or `None`."""
    pixels = (torch.arange(3 * 24 * 24).view(1, 3, 24, 24) * 37 % 251).to(torch.uint16)
    boxes = torch.tensor([[0.0, 0, 9, 9], [1, 1, 9, 9], [12, 12, 20, 20]])

    def run_kernels(target: torch.device) -> torch.Tensor:
        images = resample_images(pixels.to(target), 255, (12, 12), 2)
        filtered = torch.conv2d(images, torch.full((1, 3, 3, 3), 1 / 27).to(target))
        keep = nms(boxes.to(target), boxes[:, 0].to(target), 0.5)
        return torch.cat([filtered.flatten(), keep]).cpu()

    def matches_cpu() -> bool:
        return torch.allclose(run_kernels(device), run_kernels(CPU), atol=0.02)

    with warnings.catch_warnings(action="ignore"):  # torch's warnings here are many lines long.
        return run_device_check(matches_cpu)


def validate_device(device: torch.device, allow_cpu_fallback: bool) -> torch.device:
    """Return `device` if its smoke test passes, or the CPU if `allow_cpu_fallback` is true.

    Raises:
        SettingsError: The smoke test failed and `allow_cpu_fallback` is false.
    """
    if device.type == "cpu":
        return device
    reason = probe_device(device)
    if not reason:
        return device
    if not allow_cpu_fallback:
        raise SettingsError(f"{device} does not work: {reason}. Use accelerator=cpu. {DOCTOR_HINT}")
    _warn_once(f"{device} does not work: {reason}. The CPU is used instead. {DOCTOR_HINT}")
    return CPU


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def list_available_devices(settings: PredictSettings) -> list[torch.device]:
    """Return one device for each rank that `accelerator` and `devices` allow.

    A single GPU is smoke-tested here. Several are each tested by their rank, because a test in this
    process would keep memory allocated on them.

    Raises:
        SettingsError: The settings ask for devices that do not exist or do not work.
    """
    accelerator, devices = settings.accelerator, settings.devices
    gpus = [gpu for gpu in list_visible_gpus() if accelerator in ("auto", "gpu", gpu.type)]
    if not gpus and accelerator not in ("auto", "cpu"):
        raise SettingsError(
            f"accelerator={accelerator}, but torch sees none. Use accelerator=cpu. {DOCTOR_HINT}"
        )
    if devices == 0:
        raise SettingsError("devices=0 leaves nothing to run on. For the first GPU: devices=[0].")
    if accelerator == "auto" and settings.precision == "int8":
        gpus = []
    if len(gpus) == 1 and validate_device(gpus[0], allow_cpu_fallback=accelerator == "auto") == CPU:
        gpus = []

    if not gpus:
        if isinstance(devices, list):
            raise SettingsError(f"devices={devices} names GPUs, but this run is on the CPU.")
        rank_count = 1 if isinstance(devices, str) or devices == -1 else devices
        return [CPU] * rank_count
    if isinstance(devices, str) or devices == -1:
        return gpus
    indices = devices if isinstance(devices, list) else range(devices)
    if max(indices) >= len(gpus):
        raise SettingsError(f"devices={devices}, but only {len(gpus)} GPU(s) are visible.")
    return [gpus[index] for index in indices]


def select_local_device(settings: PredictSettings, local_rank: int) -> torch.device:
    """Return the device for `local_rank`, whether its process sees one GPU or all of the node's."""
    if not isinstance(settings.devices, list):
        settings = settings.model_copy(update={"devices": "auto"})
    devices = list_available_devices(settings)
    return devices[local_rank % len(devices)]


def select_devices(
    settings: PredictSettings, window_count: int, shard: Shard | None = None
) -> list[torch.device]:
    """Return the devices to start for `window_count` windows. A launcher's `shard` gets one."""
    if shard and shard.local_topology:
        local_rank, _ = shard.local_topology
        return [select_local_device(settings, local_rank)]
    max_count = window_count // _MIN_WINDOWS_PER_GPU if settings.devices == "auto" else window_count
    return list_available_devices(settings)[: max(1, max_count)]


def limit_threads_per_rank(shard: Shard) -> None:
    """Divide a node's cores among its ranks, unless `OMP_NUM_THREADS` is set."""
    if shard.local_topology and "OMP_NUM_THREADS" not in os.environ:
        _, local_rank_count = shard.local_topology
        cores_per_rank = (os.cpu_count() or 1) // local_rank_count
        thread_count = int(os.environ.get("SLURM_CPUS_PER_TASK", cores_per_rank))
        torch.set_num_threads(max(1, min(torch.get_num_threads(), thread_count)))


def choose_batch_size(device: torch.device, spec: ModelSpec, pixel_count: int) -> int:
    """Return the default number of windows in a batch, for windows of `pixel_count` pixels."""
    if spec.resizes_input:
        # It resizes a standard window to about 800 x 800, and a fitted window in proportion.
        area_ratio = min(pixel_count, (spec.largest_patch or 0) ** 2) / spec.patch_size**2
        pixel_count = round(800 * 800 * max(1, area_ratio))
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        return max(1, min(32, int(free_bytes / 2 / (pixel_count * _ACTIVATION_BYTES_PER_PIXEL))))
    if device.type != "cpu":
        return max(1, min(16, 2_560_000 // pixel_count))
    # Larger batches push activations out of the cache, and fragment the heap.
    group_count = get_thread_group_count() if spec.thread_safe else 1
    return max(1, min(16, 640_000 // pixel_count)) * group_count


def choose_worker_count() -> int:
    """Return the default number of reader threads for each rank."""
    return min(8, max(2, torch.get_num_threads()))
