"""Content hashes of models, functions and settings, which key the saved work of a run.

Fingerprints are stored in run directories, sidecars and training checkpoints. The byte stream that
is hashed is therefore a stored format: changing it invalidates users' saved work.
"""

import hashlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deepscan.cache_keys import CacheKey
from deepscan.models.base import MODULE_INTERNAL_ATTRIBUTES

#: Packages whose code changes only with their version, and whose private attributes are caches.
_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "deepscan", "builtins", "logging")


def compute_fingerprint(value: object) -> str:
    """Return the SHA-256 of `value` and of everything that it contains, in hexadecimal.

    The hash covers weights, attributes, and the code of user-defined classes and functions, and is
    the same in every process. It is not exact for a user's own objects, so a prediction adds
    `user_state.compute_state_hash` for those.

    Raises:
        TypeError: `value` contains a deepscan object whose class has no `get_cache_key`. Inside a
            user-defined object, such an object is hashed under its Python names instead.
    """
    return _compute_hash(value, require_keys=True)


def _compute_hash(value: object, require_keys: bool) -> str:
    hasher = hashlib.sha256()
    for token in _iter_tokens(value, {}, require_keys):
        hasher.update(token.encode() + b"\0" if isinstance(token, str) else token)
    return hasher.hexdigest()


def _iter_tokens(
    value: object, seen: dict[int, object], require_keys: bool
) -> Iterator[str | bytes | memoryview]:
    """Serialize `value` depth first.

    Args:
        value: Any object.
        seen: The objects already serialized, by `id`, which are skipped. Holding them keeps their
            IDs from being reused.
        require_keys: Whether a deepscan object without a cache key is an error.
    """
    definition = value if inspect.isclass(value) or inspect.isfunction(value) else type(value)
    is_internal = _get_package(definition) == "deepscan"
    has_key = is_internal and "get_cache_key" in vars(type(value))
    if is_internal and require_keys and not has_key:
        raise TypeError(
            f"{definition.__module__}.{definition.__qualname__} has no cache key, so its "
            "fingerprint would depend on Python names. Define get_cache_key on its class."
        )
    if value is None or isinstance(value, str | bytes | int | float | np.generic | PurePath | Enum):
        yield repr(value)
    elif isinstance(value, Tensor):
        yield value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield value.tobytes()
    elif id(value) not in seen:
        if not isinstance(value, tuple):  # The identity of equal tuples is not deterministic.
            seen[id(value)] = value
        require_keys = require_keys and _is_library(definition)
        contents = _list_key_contents(value, seen) if has_key else _list_contents(value)
        for item in contents:
            yield from _iter_tokens(item, seen, require_keys)


def _list_key_contents(value: Any, seen: dict[int, object]) -> list[object]:
    """List an object's cache key in the layout that `_list_contents` gives a library's object."""
    key: CacheKey = value.get_cache_key()
    # As for any class, the name is hashed only with the first instance.
    type_name = [] if id(type(value)) in seen else [key.type_name]
    seen[id(type(value))] = type(value)
    if key.attributes is None:
        _, *torch_attributes = _list_contents(value)
        return [*type_name, *torch_attributes]
    return [*type_name, *sorted(key.attributes.items(), key=lambda item: _get_sort_rank(item[1]))]


def _get_sort_rank(attribute: object) -> int:
    """Order plain attributes first, then parameters, buffers and submodules."""
    if isinstance(attribute, nn.Module):
        return 3
    if isinstance(attribute, Tensor):
        return 1 if isinstance(attribute, nn.Parameter) else 2
    return 0


def _list_contents(value: Any) -> Iterable[object]:
    """List the parts of `value` that determine its behavior."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple | np.ndarray):
        return value
    if isinstance(value, set | frozenset):
        return sorted(_compute_hash(item, require_keys=False) for item in value)
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if inspect.ismethod(value):
        return value.__self__, value.__func__
    if inspect.isclass(value) or inspect.isfunction(value):
        if _is_library(value):
            return [value.__qualname__]
        return [value.__qualname__, *_list_code(value)]
    if hasattr(type(value), "wkb"):
        return [value.wkb]
    return _list_instance_state(value)


def _list_instance_state(value: Any) -> Iterable[object]:
    """List an object's type, attributes and module state. Other library objects are opaque."""
    is_user_defined = not _is_library(type(value))
    if not (is_user_defined or callable(value) or is_dataclass(value)):
        return ()
    excluded_names = MODULE_INTERNAL_ATTRIBUTES
    if is_dataclass(value) and not is_user_defined:
        # A field with `compare=False` can be added without invalidating saved work.
        excluded_names = excluded_names | {item.name for item in fields(value) if not item.compare}
    attributes = {
        name: attribute
        for name, attribute in getattr(value, "__dict__", {}).items()
        if name not in excluded_names and (is_user_defined or not name.startswith("_"))
    }
    module_state: tuple[object, ...] = ()
    if isinstance(value, nn.Module):
        module_state = (value._parameters, value._buffers, value._modules)
    return type(value), attributes, module_state


def _list_code(value: Any) -> list[object]:
    """List the members of a user-defined class, or the code and bound values of a function."""
    if inspect.isclass(value):
        members = {
            name: member for name, member in vars(value).items() if not name.startswith("__")
        }
        return [value.__bases__, members, vars(value).get("__call__")]
    closure = []
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            closure.append(cell.cell_contents)
    return [value.__code__, value.__defaults__, value.__kwdefaults__, closure]


def _is_library(definition: object) -> bool:
    return _get_package(definition) in _LIBRARIES


def _get_package(definition: object) -> str:
    return str(definition.__module__).split(".")[0]
