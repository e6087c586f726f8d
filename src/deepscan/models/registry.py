"""The registry of architectures, and the list of models that load by name.

To add an architecture, write a module in `models/architectures/` with a `Model` and, if it can be
trained, a `Learner`. Then add one entry to `ARCHITECTURES`.

Entries name their classes as `"module:attribute"`, so that this module does not import torch.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

CONFIG_FILENAME = "config.json"
WEIGHTS_FILENAME = "model.safetensors"

BUNDLED_DIRECTORY = Path(__file__).parent.parent / "bundled"
DEFAULT_MODEL = "crowns-v2"

#: DeepForest's published tree model, and its meters per pixel, which its files do not record.
DEEPFOREST_TREE_REPO = "weecology/deepforest-tree"
DEEPFOREST_TREE_GSD = 0.1

#: The hub id, the detected objects and the `gsd` of each documented hub model.
_HUB_MODELS = (
    (DEEPFOREST_TREE_REPO, "Tree", DEEPFOREST_TREE_GSD),
    ("weecology/deepforest-bird", "Bird", None),
    ("weecology/deepforest-livestock", "Livestock", None),
)


@dataclass(frozen=True)
class Architecture:
    """How to load and train one architecture.

    Attributes:
        model: The `Model` class or factory. It is called with a `ModelSpec`, a state dict, and the
            `network` section of `config.json` as keyword arguments.
        learner: The `Learner` class, which has the loss, the training defaults, and the
            initialization from a backbone or a trained model. `None` if it cannot be trained.
        is_classifier: Whether it is a crop classifier and not a detector.
        deepforest_tensor: If DeepForest saves this architecture, the name of a tensor that
            identifies it in DeepForest's files.
        deepforest_loader: The function that loads those files. It takes the same arguments as
            `adapters.deepforest.load_deepforest_weights`.
    """

    model: str
    learner: str | None = None
    is_classifier: bool = False
    deepforest_tensor: str | None = None
    deepforest_loader: str | None = None

    def __call__(self, spec: object, weights: Mapping[str, object], **network: object) -> Any:
        """Import `model`, and build a `Model` with it."""
        return resolve_name(self.model)(spec, weights, **network)


#: The keys are the values of `architecture` in `config.json`. If several entries support the same
#: backbone or the same file, the first is used.
ARCHITECTURES: dict[str, Architecture] = {
    "crownnet": Architecture(
        model="deepscan.models.architectures.crownnet:CrownNetModel",
        learner="deepscan.models.architectures.crownnet:CrownNetLearner",
    ),
    "crownnext": Architecture(
        model="deepscan.models.architectures.crownnext:CrownNeXtModel",
        learner="deepscan.models.architectures.crownnext:CrownNeXtLearner",
    ),
    "retinanet": Architecture(
        model="deepscan.models.architectures.retinanet:RetinaNetModel",
        learner="deepscan.models.architectures.retinanet:RetinaNetLearner",
        deepforest_tensor="head.classification_head.cls_logits.bias",
        deepforest_loader="deepscan.models.adapters.deepforest:load_deepforest_retinanet",
    ),
    "resnet-classifier": Architecture(
        model="deepscan.models.architectures.resnet:build_resnet_classifier",
        learner="deepscan.models.architectures.resnet:ResNetClassifierLearner",
        is_classifier=True,
        deepforest_tensor="fc.weight",
        deepforest_loader="deepscan.models.adapters.deepforest:load_deepforest_classifier",
    ),
}


def list_bundled_names() -> list[str]:
    """Return the names of the models that ship with deepscan, in alphabetical order."""
    return sorted(path.parent.name for path in BUNDLED_DIRECTORY.glob(f"*/{CONFIG_FILENAME}"))


def list_models() -> pd.DataFrame:
    """List the bundled models and DeepForest's published detectors, without using the network.

    Returns:
        One row for each model, with the default model first. `name` is the value to pass as
        `model`. `finds` names the objects that it detects. `gsd` is the resolution that imagery is
        resampled to for it, in meters per pixel, or NaN if the model does not record one.
        `needs_download` is true if its first use downloads it from the Hugging Face hub.
    """
    import pandas as pd

    rows = []
    for name in sorted(list_bundled_names(), key=lambda name: name != DEFAULT_MODEL):
        config = json.loads((BUNDLED_DIRECTORY / name / CONFIG_FILENAME).read_bytes())
        rows.append((name, ", ".join(config["label_dict"]), config["gsd"], False))
    rows += [(name, objects, gsd, True) for name, objects, gsd in _HUB_MODELS]
    return pd.DataFrame(rows, columns=["name", "finds", "gsd", "needs_download"])
