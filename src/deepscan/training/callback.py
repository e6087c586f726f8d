"""The work between steps: weight averaging, validation, checkpoints and stopping on a signal."""

import logging
from contextlib import suppress
from typing import Any, override

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from tqdm import tqdm

from deepscan.errors import RunInterrupted
from deepscan.models.base import Model
from deepscan.system.files import write_atomically
from deepscan.system.signals import DeferredSignalHandler
from deepscan.training.module import TrainingModule
from deepscan.training.output import OutputDirectory
from deepscan.training.validation import ValidationOutcomes, compare_outcomes, format_metrics

logger = logging.getLogger(__name__)


class TrainingCallback(Callback):
    """Validates, checkpoints and finally saves a run. Only rank 0 validates, logs and writes.

    Attributes:
        stop_signal: The number of the signal that ended the run early, or 0.
    """

    def __init__(self, module: TrainingModule, output: OutputDirectory) -> None:
        self.module = module
        self.output = output
        self.stop_signal = 0
        self._signal_handler = DeferredSignalHandler()
        self._unlogged_losses: list[float] = []

    @property
    def _device(self) -> torch.device:
        return self.module.trainer.strategy.root_device

    @override
    def on_train_start(self, trainer: Trainer, _: LightningModule) -> None:
        # This replaces Lightning's handlers, which exit in the middle of a step.
        self._signal_handler.install()
        show_progress = self.module.settings.progress and trainer.is_global_zero
        self._progress_bar = tqdm(
            initial=trainer.global_step,
            total=trainer.max_steps,
            unit="step",
            disable=None if show_progress else True,  # `None` shows it only in a terminal.
            leave=False,
        )
        if not trainer.is_global_zero:
            return
        if trainer.global_step:
            logger.info("Continuing after step %d.", trainer.global_step)
        elif self.module.plan.baseline_model:
            self._validate(self.module.plan.baseline_model, 0)

    @override
    def on_train_batch_end(self, trainer: Trainer, _: object, outputs: Any, *__: object) -> None:
        module, settings, step = self.module, self.module.settings, trainer.global_step
        module.update_average()
        self._unlogged_losses.append(float(outputs["loss"]))
        self._progress_bar.update()
        is_last_step = step == settings.max_steps
        if trainer.is_global_zero and step % settings.validate_every == 0 and not is_last_step:
            # Prediction raises as soon as a signal arrives. That skips only this validation.
            with suppress(RunInterrupted):
                self._validate(module.build_model(), step)
        # Every rank must stop after the same step.
        local_signal = torch.tensor(self._signal_handler.signal_number, device=module.device)
        self.stop_signal = int(trainer.strategy.reduce(local_signal, reduce_op="max"))
        trainer.should_stop = bool(self.stop_signal)
        is_checkpoint_due = trainer.should_stop or step % settings.checkpoint_every == 0
        # The final validation may fail or be interrupted, and the weights must survive that.
        if is_checkpoint_due or (is_last_step and module.plan.validation):
            with write_atomically(self.output.checkpoint_path) as temporary_path:
                trainer.save_checkpoint(temporary_path, weights_only=False)
        if trainer.is_global_zero and (is_checkpoint_due or is_last_step):
            self._log_mean_loss(step)

    @override
    def on_train_end(self, *_: object) -> None:
        self._progress_bar.close()

    def finalize(self) -> None:
        """Run the final validation, choose the score threshold, and save the model."""
        module, plan, settings = self.module, self.module.plan, self.module.settings
        threshold, verdict = settings.score_thresh, None
        if plan.validation:
            after = self._validate(module.build_model(), settings.max_steps)
            threshold = module.history[-1].get("score_thresh")
            if plan.baseline_model:
                # A checkpoint holds the baseline's metrics but not its outcomes, so score it again.
                _, before = plan.validation.score_model(plan.baseline_model, self._device)
                verdict = compare_outcomes(before, after)
        elif plan.training_plots and threshold is None:
            threshold = plan.training_plots.calibrate_threshold(module.build_model(), self._device)
        config = module.learner.config
        if threshold is not None:
            config = config.model_copy(update={"score_thresh": threshold})
        self.output.save_result(config, module.export_weights(), settings, module.history, verdict)

    def _log_mean_loss(self, step: int) -> None:
        mean_loss = sum(self._unlogged_losses) / len(self._unlogged_losses)
        with tqdm.external_write_mode():
            logger.info("Step %d: loss %.3f", step, mean_loss)
        self._unlogged_losses.clear()

    def _validate(self, model: Model, step: int) -> ValidationOutcomes | None:
        """Score `model` and record its metrics under `step`, if there are validation labels."""
        validation = self.module.plan.validation
        if validation is None:
            return None
        metrics, outcomes = validation.score_model(model, self._device)
        self.module.history.append({"step": step, **metrics})
        with tqdm.external_write_mode():
            logger.info("Step %d: validation %s", step, format_metrics(metrics))
        return outcomes
