"""The base class of all settings, and the types that their fields share."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from deepscan.errors import SettingsError

# Argument types of the public functions. Only type checkers import the libraries behind them.
if TYPE_CHECKING:
    import os

    import numpy as np
    import pandas as pd
    import pyproj
    import rasterio
    import shapely
    from PIL.Image import Image
    from torch import Tensor, nn

    type PathLike = str | os.PathLike[str]
    type _Raster = PathLike | np.ndarray | Image | rasterio.DatasetReader
    #: A file, URL, directory, zip, glob or list file; an array, image or open dataset; or several.
    type RasterLike = _Raster | Sequence[_Raster]
    #: A bundled name, hub id, directory, weights file or module.
    type ModelLike = PathLike | nn.Module
    type CropModels = ModelLike | Sequence[ModelLike] | None
    #: A GIS file or table, or the same in memory.
    type VectorLike = PathLike | pd.DataFrame | pd.Series | shapely.Geometry
    #: A label file, a directory of them, a data frame, or several.
    type LabelsLike = VectorLike | Iterable[LabelsLike]
    #: Any input of `pyproj.CRS`, such as "EPSG:4326".
    type CRSLike = str | int | pyproj.CRS | rasterio.crs.CRS
    type Transform = Callable[[Tensor], Tensor]
else:
    type Transform = Callable
    type PathLike = object
    type RasterLike = object
    type ModelLike = object
    type CropModels = object
    type VectorLike = object
    type LabelsLike = object
    type CRSLike = object

MAX_PATCH_SIZE = 16_384
MAX_PATCH_OVERLAP = 0.9

Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveNumber = Annotated[float, Field(gt=0)]
Strategy = Literal["auto", "single", "batch", "window"]
Precision = Literal["auto", "float32", "bfloat16", "float16", "int8"]
Accelerator = Literal["auto", "cpu", "gpu", "cuda", "mps"]
#: The frame of pixel coordinates: the photo after its EXIF orientation, or the stored raster.
DrawnOn = Literal["auto", "upright", "raster"]
FillValue = float | Literal["auto"] | None
Bands = Annotated[list[PositiveInt], Field(min_length=1)]
BatchSize = Annotated[int, Field(ge=1, le=4096)]
WorkerCount = Annotated[int, Field(ge=0, le=256)]
Devices = (
    Annotated[int, Field(ge=-1, le=256)]
    | Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
    | Literal["auto"]
)


class Settings(BaseModel):
    """Frozen, validated settings. The string literal after each field is its description."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        protected_namespaces=(),
        use_attribute_docstrings=True,
    )

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        """Validate `values`, and fill in the defaults.

        Raises:
            SettingsError: For the first unknown or invalid setting.
        """
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            details = error.errors()[0]
            reason = details["msg"].removeprefix("Value error, ")
            reason = reason.replace("Input should", "it should")
            if not details["loc"]:
                raise SettingsError(reason) from None
            name = str(details["loc"][0])
            if name not in cls.model_fields:
                raise cls.build_unknown_setting_error(name) from None
            if name not in values:
                raise SettingsError(f"The setting {name} is required.") from None
            raise SettingsError(f"{name}={values[name]!r} is not valid: {reason}.") from None

    @classmethod
    def build_unknown_setting_error(cls, name: str) -> SettingsError:
        """Build the error for the unknown setting `name`, suggesting the closest known one."""
        if matches := get_close_matches(name, cls.model_fields, n=1):
            hint = f"Did you mean {matches[0]}?"
        else:
            hint = f"Known: {', '.join(cls.model_fields)}."
        return SettingsError(f"There is no setting {name!r}. {hint}")

    @classmethod
    def get_defaults(cls) -> dict[str, Any]:
        """Return the default value of each setting, by name."""
        return {
            name: field.get_default(call_default_factory=True)
            for name, field in cls.model_fields.items()
        }

    @classmethod
    def describe_setting(cls, name: str) -> str:
        """Return the description of the setting `name`, on one line."""
        return " ".join((cls.model_fields[name].description or "").split())


def add_settings_signature[F: Callable[..., Any]](schema: type[Settings]) -> Callable[[F], F]:
    """Return a decorator for a function whose `**settings` are the fields of `schema`.

    It expands `**settings` in the signature and describes each field in the docstring, so that
    `help()` and completion in a notebook show them. Calls are not wrapped.
    """

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        parameters = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        lines = [inspect.getdoc(function) or "", "", "Keyword Args:"]
        for name, default in schema.get_defaults().items():
            if name not in signature.parameters:
                kind = inspect.Parameter.KEYWORD_ONLY
                parameters.append(inspect.Parameter(name, kind, default=default))
                lines.append(f"    {name}: {schema.describe_setting(name)}")
        function.__signature__ = signature.replace(parameters=parameters)
        function.__doc__ = "\n".join(lines)
        return function

    return decorate


def validate_stretch(value_offset: float | None, value_scale: float | None) -> None:
    """Raise `ValueError` unless the white point is above the black point."""
    if value_scale is not None and value_scale <= (value_offset or 0):
        raise ValueError(
            f"value_scale={value_scale:g} should be greater than {value_offset or 0:g}, the pixel "
            "value of black. Raise it, or set value_offset lower."
        )
