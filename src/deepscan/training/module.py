"""The `LightningModule` of a run: its optimizer, schedule, weight average and checkpoint state."""

from collections.abc import Mapping, Sequence
from typing import Any, override

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from deepscan.errors import RunError
from deepscan.models.accelerate.tensor_formats import get_memory_format
from deepscan.models.base import Model, TrainingBatch
from deepscan.models.learner import Learner
from deepscan.models.registry import ARCHITECTURES
from deepscan.training.datasets import BatchLoader
from deepscan.training.plan import TrainingPlan
from deepscan.training.sampler import InfiniteSampler
from deepscan.training.validation import Metrics

_MAX_WARMUP_STEPS = 30
#: The learning rate of a learner's `get_low_lr_parameters`, as a fraction of the backbone's.
_LOW_LR_SCALE = 0.1
#: The saved weights are an average over about this final fraction of the steps so far.
_AVERAGED_FRACTION = 1 / 8
_MAX_DEFAULT_WORKERS = 8


class TrainingModule(LightningModule):
    """Trains a plan's learner, and keeps the moving average of its weights that is saved.

    Attributes:
        history: The metrics of each validation so far, with its `step`.
    """

    def __init__(self, plan: TrainingPlan) -> None:
        super().__init__()
        self.plan = plan
        self.settings = plan.settings
        self.learner: Learner = plan.learner.train().requires_grad_(True)
        for stage in self.learner.get_backbone_stages()[: self.settings.frozen_stages]:
            for layer in stage:
                layer.eval().requires_grad_(False)
        self.average = AveragedModel(
            self.learner.network, multi_avg_fn=_update_moving_averages, use_buffers=True
        )
        self.average.requires_grad_(False)
        self._initial_weights = self._copy_averaged_weights() if self.settings.retain else {}
        self.history: list[Metrics] = []
        self._resumed_step = 0

    @override
    def setup(self, stage: str) -> None:
        self.to(memory_format=get_memory_format(self.trainer.strategy.root_device))

    @override
    def train_dataloader(self) -> BatchLoader:
        settings, dataset, world_size = self.settings, self.plan.dataset, self.trainer.world_size
        consumed_count = self._resumed_step * settings.batch_size * world_size
        sampler = InfiniteSampler(
            len(dataset), settings.seed, self.global_rank, world_size, consumed_count
        )
        if settings.workers is not None:
            worker_count = settings.workers
        elif self.device.type == "cuda":
            worker_count = min(_MAX_DEFAULT_WORKERS, torch.get_num_threads())
        else:
            worker_count = 0  # On the CPU, workers would only take cores from the network.
        return BatchLoader(dataset, sampler, settings.batch_size, worker_count)

    @override
    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = self.learner.optimizer_class(
            self._build_parameter_groups(), weight_decay=self.settings.weight_decay, foreach=True
        )
        max_steps = self.settings.max_steps
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: _compute_lr_factor(step, max_steps)
        )
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def _build_parameter_groups(self) -> list[dict[str, Any]]:
        """Group the trainable parameters by learning rate. A checkpoint depends on their order."""
        backbone_parameters = {
            parameter
            for stage in self.learner.get_backbone_stages()
            for layer in stage
            for parameter in layer.parameters()
        }
        low_lr_parameters = set(self.learner.get_low_lr_parameters())
        head_group, backbone_group, low_lr_group = [], [], []
        for parameter in self.learner.parameters():
            if not parameter.requires_grad:
                continue
            if parameter in low_lr_parameters:
                low_lr_group.append(parameter)
            elif parameter in backbone_parameters:
                backbone_group.append(parameter)
            else:
                head_group.append(parameter)
        backbone_lr = self.settings.lr * self.settings.backbone_lr_scale
        groups = [
            {"params": head_group, "lr": self.settings.lr},
            {"params": backbone_group, "lr": backbone_lr},
        ]
        if low_lr_parameters:
            groups.append({"params": low_lr_group, "lr": backbone_lr * _LOW_LR_SCALE})
        return groups

    @override
    def training_step(self, batch: TrainingBatch, _: int) -> Tensor:
        loss = self.learner(batch)
        if not loss.isfinite():
            raise RunError(
                f"Training diverged at step {self.global_step + 1} with lr={self.settings.lr:g}. "
                "Lower lr."
            )
        return loss

    def update_average(self) -> None:
        """Update the moving average with the weights after the latest step."""
        self.average.update_parameters(self.learner.network)

    def export_weights(self) -> dict[str, Tensor]:
        """Return the weights to save: the average, mixed with `retain` of the initial weights.

        They are on the CPU, in the learner's `storage_dtype`.
        """
        weights = self._copy_averaged_weights()
        for name, averaged in weights.items():
            if averaged.is_floating_point():
                initial = self._initial_weights.get(name, averaged)
                mixed = averaged.lerp(initial, self.settings.retain)
                weights[name] = mixed.to(self.learner.storage_dtype)
        return weights

    def _copy_averaged_weights(self) -> dict[str, Tensor]:
        state = self.average.module.state_dict()
        return {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}

    def build_model(self) -> Model:
        """Build the model that `load_model` would return if the run ended now."""
        config = self.learner.config
        build = ARCHITECTURES[config.architecture]
        return build(
            config.to_spec("the model in training"), self.export_weights(), **config.network
        )

    def _get_stored_modules(self) -> nn.Module:
        """Return the submodules under the fixed names that prefix a checkpoint's tensors."""
        learner = nn.ModuleDict({"network": self.learner.network})
        return nn.ModuleDict({"learner": learner, "average": self.average})

    @override
    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._get_stored_modules().state_dict(*args, **kwargs)

    @override
    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        return self._get_stored_modules().load_state_dict(state_dict, *args, **kwargs)

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["fingerprint"] = self.plan.fingerprint
        checkpoint["history"] = {self.plan.validation_fingerprint: self.history}

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._resumed_step = checkpoint["global_step"]
        self.history = checkpoint["history"].get(self.plan.validation_fingerprint, [])
        state = checkpoint["state_dict"]
        if "average.n_averaged" not in state:  # Version 0.1 had no `AveragedModel` wrapper.
            averaged_names = [name for name in state if name.startswith("average.")]
            for name in averaged_names:
                state[name.replace("average.", "average.module.", 1)] = state.pop(name)
            state["average.n_averaged"] = torch.tensor(self._resumed_step)


def _compute_lr_factor(step: int, max_steps: int) -> float:
    """Return a factor that warms up linearly, is 1 for half of the run, and then falls to 0.05."""
    warmup_steps = min(_MAX_WARMUP_STEPS, 1 + max_steps // 10)
    return min((step + 1) / warmup_steps, 1, 0.05 + 2 * (1 - step / max_steps))


def _update_moving_averages(
    averages: Sequence[Tensor], weights: Sequence[Tensor], step_count: Tensor | int
) -> None:
    """Move the `averages` of `step_count` steps toward the next step's `weights`, in place."""
    decay = max(0, 1 - 1 / (_AVERAGED_FRACTION * (int(step_count) + 1)))
    get_ema_multi_avg_fn(decay)(averages, weights, step_count)
