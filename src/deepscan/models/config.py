"""The model directory format: `config.json` beside `model.safetensors`."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import PositiveInt
from safetensors.torch import save
from torch import Tensor

from deepscan.errors import ModelError, SettingsError
from deepscan.geo.detections import OutputKind
from deepscan.io.sidecar import JsonObject
from deepscan.models.base import ModelSpec
from deepscan.models.registry import CONFIG_FILENAME, WEIGHTS_FILENAME
from deepscan.settings.base import Fraction, PositiveNumber, Settings
from deepscan.system.files import write_atomically

FORMAT_VERSION = 1
#: The hub id of the backbone that a new crop classifier starts from.
DEFAULT_BACKBONE = "timm/resnet18.a1_in1k"


class ModelConfig(Settings):
    """The contents of `config.json`. Fields that `ModelSpec` also has are described there."""

    deepscan_format: int = FORMAT_VERSION
    #: A key of `registry.ARCHITECTURES`.
    architecture: str
    #: `None` for a crop classifier.
    kind: OutputKind | None = None
    label_dict: dict[str, int]
    bands: tuple[int, ...] | None = None
    gsd: PositiveNumber | None = None
    patch_size: int = ModelSpec.patch_size
    patch_overlap: Fraction = ModelSpec.patch_overlap
    largest_patch: PositiveInt | None = None
    score_thresh: Fraction = ModelSpec.score_thresh
    nms_thresh: Fraction | None = None
    trained_on: tuple[str, ...] = ()
    #: The architecture's options, such as layer widths and score calibration.
    network: JsonObject = {}  # noqa: RUF012 (pydantic copies it)

    @classmethod
    def from_json(cls, values: JsonObject, name: str) -> ModelConfig:
        """Validate the parsed `config.json` of the model `name`.

        Raises:
            ModelError: The format version is unsupported, or a value is invalid.
        """
        if values["deepscan_format"] != FORMAT_VERSION:
            raise ModelError(
                f"{name} is in model format {values['deepscan_format']}, and this deepscan reads "
                f"format {FORMAT_VERSION}. Upgrade deepscan."
            )
        try:
            return cls.parse(values)
        except SettingsError as error:
            raise ModelError(f"The {CONFIG_FILENAME} of {name} is invalid. {error}") from None

    @property
    def band_count(self) -> int:
        """The number of input bands."""
        return len(self.bands) if self.bands else 3

    def to_spec(self, name: str, revision: str | None = None) -> ModelSpec:
        """Return the `ModelSpec` to pass to the architecture's model class."""
        spec_fields = self.model_dump(exclude={"deepscan_format", "architecture", "network"})
        return ModelSpec(name, revision, band_count=self.band_count, **spec_fields)


def save_model(directory: Path, config: ModelConfig, weights: Mapping[str, Tensor]) -> None:
    """Write a model to `directory`, each file atomically."""
    directory.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
    with write_atomically(directory / WEIGHTS_FILENAME) as path:
        path.write_bytes(save(tensors))  # `save_file` would create the file with mode 0600.
    empty_fields = {name for name in ("trained_on", "largest_patch") if not getattr(config, name)}
    text = config.model_dump_json(indent=2, exclude=empty_fields)
    with write_atomically(directory / CONFIG_FILENAME) as path:
        path.write_text(text + "\n", encoding="utf-8")
