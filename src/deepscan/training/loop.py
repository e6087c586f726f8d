"""The Lightning fit loop, on one device or under DDP, and the device check that precedes it."""

import copy
import logging
import signal
import tempfile
from collections.abc import Sequence
from datetime import timedelta
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import override

import torch
from lightning_fabric.plugins.environments.lightning import find_free_network_port
from pytorch_lightning.plugins.environments import (
    LightningEnvironment,
    SLURMEnvironment,
)
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor
from torch.nn import functional as F

from deepscan.errors import RunError, RunInterrupted
from deepscan.models.accelerate.tensor_formats import get_memory_format, resolve_precision
from deepscan.models.devices import CPU, select_device_and_precision, validate_device
from deepscan.models.lightning import create_quiet_trainer
from deepscan.system.cluster import Shard
from deepscan.system.launcher import launch_ranks
from deepscan.system.signals import handle_stop_signals, override_signal_handlers
from deepscan.training.callback import TrainingCallback
from deepscan.training.datasets import collate_samples
from deepscan.training.module import TrainingModule
from deepscan.training.output import OutputDirectory
from deepscan.training.plan import TrainingPlan
from deepscan.training.sampler import InfiniteSampler

_LIGHTNING_PRECISIONS = {"bfloat16": "bf16-mixed", "float16": "16-mixed", "float32": "32-true"}
_MAX_GRADIENT_NORM = 5
#: How long the other ranks wait for rank 0 to validate.
_DDP_TIMEOUT = timedelta(hours=4)
#: The number of samples on which a device is compared with the CPU.
_PROBE_BATCH_SIZE = 2
#: Small gradients underflow in float16 unless the loss is scaled up, as it is during training.
_PROBE_LOSS_SCALE = 64
_MIN_GRADIENT_SIMILARITY = 0.8


class _ShardEnvironment(SLURMEnvironment):
    """Presents any launcher's rank as a node with one device, so that it may see one GPU or all.

    The rendezvous is at `MASTER_ADDR` and `MASTER_PORT`, or else on a SLURM job's first node.
    """

    def __init__(self, shard: Shard) -> None:
        # The base constructor is skipped, because it rejects `srun --ntasks`.
        self._shard = shard
        self.auto_requeue = False
        self.requeue_signal = signal.SIGTERM

    @override
    def world_size(self) -> int:
        return self._shard.count

    @override
    def global_rank(self) -> int:
        return self._shard.index

    @override
    def node_rank(self) -> int:
        return self._shard.index

    @override
    def local_rank(self) -> int:
        return 0

    @override
    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass


def fit_rank(
    plan: TrainingPlan, output: OutputDirectory, resume: bool, device: torch.device, shard: Shard
) -> None:
    """Train this process's rank to the last step. Rank 0 then saves the model.

    Args:
        plan: The run.
        output: The directory for the checkpoint and the model.
        resume: Whether to continue from the checkpoint in `output`.
        device: This rank's device. A single rank may fall back to the CPU.
        shard: This rank's index, and the number of ranks.

    Raises:
        RunError: Training diverged, or one of several ranks has a faulty device.
        RunInterrupted: A signal stopped the run, after a checkpoint was saved.
        KeyboardInterrupt: The same, for SIGINT in a run with a single rank.
    """
    settings = plan.settings
    is_distributed = shard.count > 1
    allow_cpu_fallback = settings.accelerator == "auto" and not is_distributed
    valid_device = validate_device(device, allow_cpu_fallback=allow_cpu_fallback)
    precision = resolve_precision(settings.precision, valid_device, list(_LIGHTNING_PRECISIONS))
    valid_device, precision = validate_training_device(plan, valid_device, precision)
    if is_distributed and valid_device != device:  # The other ranks would wait on their GPUs.
        raise RunError(
            f"{device} does not compute the CPU's loss and gradient. Leave it out of devices."
        )
    module = TrainingModule(plan)
    callback = TrainingCallback(module, output)
    trainer_options = {
        "callbacks": [callback],
        "num_nodes": shard.count,
        "strategy": DDPStrategy(timeout=_DDP_TIMEOUT) if is_distributed else "auto",
        "plugins": [_ShardEnvironment(shard) if is_distributed else LightningEnvironment()],
        "precision": _LIGHTNING_PRECISIONS[precision],
        "max_steps": settings.max_steps,
        "gradient_clip_val": _MAX_GRADIENT_NORM,
        "use_distributed_sampler": False,
    }
    with (
        override_signal_handlers(),
        create_quiet_trainer(valid_device, **trainer_options) as trainer,
    ):
        trainer.fit(module, ckpt_path=output.checkpoint_path if resume else None)
    if callback.stop_signal:
        message = (
            f"Stopped by {signal.Signals(callback.stop_signal).name} after step "
            f"{trainer.global_step}. The same command continues from there."
        )
        if callback.stop_signal == signal.SIGINT and not is_distributed:
            raise KeyboardInterrupt(message)
        raise RunInterrupted(message)
    if trainer.is_global_zero:
        callback.finalize()


def launch_ddp(
    plan: TrainingPlan, output: OutputDirectory, resume: bool, devices: Sequence[torch.device]
) -> None:
    """Run `fit_rank` in a subprocess for each of this machine's `devices`, and wait for them."""
    environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_network_port()),
        "USE_LIBUV": "0",  # torch requests libuv by default, but its Windows build lacks it.
    }
    log_level = logging.getLogger("deepscan").getEffectiveLevel()
    run_rank = partial(_run_local_rank, plan, output, resume, devices, log_level)
    with handle_stop_signals(), tempfile.TemporaryDirectory() as temporary_directory:
        launch_ranks(run_rank, len(devices), Path(temporary_directory), environment)


def _run_local_rank(
    plan: TrainingPlan,
    output: OutputDirectory,
    resume: bool,
    devices: Sequence[torch.device],
    log_level: int,
    rank: int,
) -> None:
    package_logger = logging.getLogger("deepscan")
    package_logger.addHandler(logging.StreamHandler())
    package_logger.setLevel(log_level)
    fit_rank(plan, output, resume, devices[rank], Shard(rank, len(devices)))


def validate_training_device(
    plan: TrainingPlan, device: torch.device, precision: str
) -> tuple[torch.device, str]:
    """Return a device and precision that reproduce the CPU's loss and gradient on a small batch.

    They are `device` and `precision` if those pass, and otherwise a fallback.
    """
    # The CPU's reference is computed once, however many precisions are tried.
    probe = cache(partial(_compute_loss_and_gradient, plan))

    def matches_cpu(candidate_precision: str) -> bool:
        loss, gradient = probe(device, candidate_precision, get_memory_format(device))
        expected_loss, expected_gradient = probe(CPU, "float32", get_memory_format(CPU))
        similarity = F.cosine_similarity(gradient, expected_gradient, dim=0)
        is_loss_close = torch.isclose(loss, expected_loss, rtol=0.1, atol=0.01)
        return bool(similarity > _MIN_GRADIENT_SIMILARITY and is_loss_close)

    return select_device_and_precision(device, precision, matches_cpu)


def _compute_loss_and_gradient(
    plan: TrainingPlan, device: torch.device, precision: str, memory_format: torch.memory_format
) -> tuple[Tensor, Tensor]:
    """Run the first samples through a copy of the learner. The gradient is flat, on the CPU."""
    keys = islice(InfiniteSampler(len(plan.dataset), plan.settings.seed), _PROBE_BATCH_SIZE)
    batch = move_data_to_device(collate_samples([plan.dataset[key] for key in keys]), device)
    learner = copy.deepcopy(plan.learner).to(memory_format=memory_format).to(device)
    autocast_dtype = None if precision == "float32" else getattr(torch, precision)
    with torch.autocast(device.type, autocast_dtype, autocast_dtype is not None):
        loss = learner.train().requires_grad_(True)(batch)
    (loss * _PROBE_LOSS_SCALE).backward()
    gradients = [
        parameter.grad.flatten() for parameter in learner.parameters() if parameter.grad is not None
    ]
    return loss.detach().float().cpu(), torch.cat(gradients).cpu()
