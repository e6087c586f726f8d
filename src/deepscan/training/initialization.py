"""Create the learner that a run starts from: on a pretrained backbone, or from a trained model."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name

from torch import Tensor
from torchvision.models import resnet18

from deepscan.errors import ModelError, SettingsError
from deepscan.models.base import Model
from deepscan.models.classifier import CropClassifier
from deepscan.models.learner import ConfigFields, Learner
from deepscan.models.loading import download_from_hub
from deepscan.models.registry import ARCHITECTURES, WEIGHTS_FILENAME
from deepscan.models.weights import read_checkpoint, to_float32
from deepscan.settings.base import PathLike
from deepscan.settings.training import TrainSettings

#: The value of `backbone` for a randomly initialized ResNet-18, which needs no download.
RANDOM_BACKBONE = "random"


def load_backbone(name_or_path: PathLike) -> dict[str, Tensor]:
    """Load a backbone's float32 weights from a hub id, a directory, a file or `RANDOM_BACKBONE`.

    Raises:
        ModelError: The weights cannot be read, or no architecture supports them.
    """
    name = os.fspath(name_or_path)
    if name == RANDOM_BACKBONE:
        return dict(resnet18(zero_init_residual=True).state_dict())
    path = Path(name).expanduser()
    if not path.exists() and name.count("/") == 1 and not path.parent.is_dir():
        path = download_from_hub(name, None)
    weights, _ = read_checkpoint(path / WEIGHTS_FILENAME if path.is_dir() else path)
    learner_classes = _import_learner_classes()
    if not any(learner.supports_backbone(weights) for learner in learner_classes.values()):
        raise ModelError(
            f"backbone={name} is not {_describe_backbones(learner_classes)}. "
            "To continue a trained detector, pass it as model."
        )
    return to_float32(weights)


def build_label_dict(class_names: Sequence[str], initial_model: Model | None) -> dict[str, int]:
    """Return the class index for each class of the resulting model.

    These are the classes of `initial_model` if it has all of `class_names` and numbers its classes
    consecutively from 0. Otherwise they are `class_names`, in alphabetical order.
    """
    label_dict = {} if initial_model is None else initial_model.spec.label_dict
    is_consecutive = sorted(label_dict.values()) == list(range(len(label_dict)))
    if set(class_names) <= label_dict.keys() and is_consecutive:
        return dict(label_dict)
    return {name: index for index, name in enumerate(sorted(class_names))}


def create_learner_from_backbone(
    weights: Mapping[str, Tensor], fields: ConfigFields, settings: TrainSettings
) -> Learner:
    """Create a new model of the first architecture that supports the backbone and the task.

    Args:
        weights: The result of `load_backbone`.
        fields: The `ModelConfig` fields that the job determines. `kind` is `None` for a classifier.
        settings: The settings of the run.

    Raises:
        ModelError: No architecture for the task supports the backbone.
    """
    is_classifier = fields["kind"] is None
    learner_classes = {
        name: learner_class
        for name, learner_class in _import_learner_classes().items()
        if ARCHITECTURES[name].is_classifier == is_classifier
    }
    for name, learner_class in learner_classes.items():
        if learner_class.supports_backbone(weights):
            return learner_class.from_backbone(weights, {"architecture": name, **fields}, settings)
    task = "crop classifier" if is_classifier else "detector"
    raise ModelError(f"A {task} needs {_describe_backbones(learner_classes)} as backbone.")


def create_learner_from_model(
    model: Model, fields: ConfigFields, settings: TrainSettings
) -> Learner:
    """Copy `model` for fine-tuning. `fields` is as for `create_learner_from_backbone`.

    Raises:
        SettingsError: `model` is a detector and the task is classification, or the reverse.
        ModelError: No architecture can train `model`.
    """
    model_name, kind = model.spec.name, fields["kind"]
    if kind is None and not isinstance(model, CropClassifier):
        raise SettingsError(
            f"model={model_name} is a detector, so it cannot learn task=classifier."
        )
    if kind is not None and isinstance(model, CropClassifier):
        raise SettingsError(f"model={model_name} is a classifier, so it cannot learn task={kind}.")
    for name, learner_class in _import_learner_classes().items():
        if learner_class.supports_model(model):
            return learner_class.from_model(model, {"architecture": name, **fields}, settings)
    raise ModelError(
        f"{model_name} cannot be trained here. deepscan trains its own detectors, DeepForest's, "
        "and ResNet crop classifiers."
    )


def _import_learner_classes() -> dict[str, type[Learner]]:
    """Return the learner class of each trainable architecture, by its name in the registry."""
    return {
        name: resolve_name(architecture.learner)
        for name, architecture in ARCHITECTURES.items()
        if architecture.learner
    }


def _describe_backbones(learner_classes: Mapping[str, type[Learner]]) -> str:
    descriptions = (learner.backbone_description for learner in learner_classes.values())
    return " or ".join(filter(None, descriptions))
