"""The exact hash of a user's own objects: a module, a crop classifier or a `transform`.

An object's state is what `pickle` would save. A function's is its code, its closure and the globals
that it reads. Installed code is identified by name and source file. Unlike a pickle, the hash is
the same in every process.
"""

import copyreg
import dis
import hashlib
import inspect
import io
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, cast

import torch
from torch import Tensor, nn

from deepscan.models.base import MODULE_INTERNAL_ATTRIBUTES

_SCALAR_TYPES = (type(None), bool, int, float, complex, str)
#: Objects that cannot be pickled, and have no state that affects a result.
_STATELESS_TYPES = (type(threading.Lock()), type(threading.RLock()))
#: Class members that describe the class, or whose effect is in the state of its instances.
_IGNORED_MEMBERS = ("__init__", "__repr__", "__annotate_func__", "_abc_impl")
#: Packages that can be upgraded without invalidating saved work, like the standard library.
_STABLE_PACKAGES = ("deepscan", "numpy", "scipy", "timm", "torch", "torchvision", "transformers")
_PICKLE_PROTOCOL = 4


class UnhashableStateError(Exception):
    """An object's state cannot be read. The message is the name of its type."""


def compute_state_hash(value: object) -> str:
    """Return the SHA-256 of the state of `value`, without any files that it reads.

    Raises:
        UnhashableStateError: `value` contains an object that cannot be pickled.
    """
    return _StateHasher({}).compute_hash(value)


class _StateHasher:
    """Feeds objects to a hash depth first, each with its type and length, so without ambiguity.

    Args:
        seen: The index and the object, by `id`, for each object that is already hashed.
    """

    def __init__(self, seen: dict[int, tuple[int, object]]) -> None:
        self._seen = seen
        self._hasher = hashlib.sha256()

    def compute_hash(self, value: object) -> str:
        stack = [value]
        while stack:
            item = stack.pop()
            try:
                stack += reversed(self._visit(item))
            except UnhashableStateError:
                raise
            except Exception as error:  # A `__reduce__` method can raise any exception.
                raise UnhashableStateError(type(item).__qualname__) from error
        return self._hasher.hexdigest()

    def _write(self, tag: str, content: bytes | bytearray | memoryview = b"") -> None:
        self._hasher.update(f"{tag}:{len(content)}:".encode())
        self._hasher.update(content)

    def _visit(self, value: Any) -> Sequence[object]:
        """Hash `value` itself, and return the objects that it contains."""
        value_type = type(value)
        if value_type in _SCALAR_TYPES:
            self._write(value_type.__name__, repr(value).encode())
            return ()
        if value_type in (bytes, bytearray):
            self._write("bytes", value)
            return ()
        if value_type not in (tuple, frozenset):  # Their identity is not deterministic.
            if id(value) in self._seen:
                self._write(f"reference {self._seen[id(value)][0]}")
                return ()
            self._seen[id(value)] = len(self._seen), value
        if isinstance(value, Tensor):
            dense = value.detach().cpu()
            dense = dense.dequantize() if dense.is_quantized else dense.to_dense()
            content = dense.reshape(-1).contiguous().view(torch.uint8).numpy().data
            self._write(f"{value.dtype} {tuple(value.shape)}", content)
            return ()
        if value_type in (set, frozenset):
            tag = "set"
            parts: Sequence[object] = sorted(
                _StateHasher(dict(self._seen)).compute_hash(item) for item in value
            )
        else:
            tag, parts = _list_parts(value)
        self._write(f"{tag} {len(parts)}")
        return parts


def _list_parts(value: Any) -> tuple[str, Sequence[object]]:
    """Return the kind of `value`, and the objects that determine its behavior."""
    if type(value) in (list, tuple):
        return type(value).__name__, value
    if type(value) in (dict, MappingProxyType):
        return "dict", list(value.items())
    if isinstance(value, ModuleType):
        return "module", _list_module_state(value, [n for n in vars(value) if n[:1] != "_"])
    if isinstance(value, FunctionType):
        return "function", _list_function_state(value)
    if isinstance(value, type):
        return "class", _list_class_state(value)
    if isinstance(value, CodeType):
        arguments = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
        return "code", [value.co_code, value.co_consts, value.co_names, arguments]
    if inspect.ismethod(value):
        return "method", [value.__self__, value.__func__]
    if isinstance(value, staticmethod | classmethod):
        return type(value).__name__, [value.__func__]
    if isinstance(value, property):
        return "property", [value.fget]
    if isinstance(value, cached_property):
        return "property", [value.func]
    if isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return "script", [cast(Any, value).save_to_buffer()]
    if isinstance(value, nn.Module):
        return "layer", _list_layer_state(value)
    is_output_stream = isinstance(value, io.IOBase) and (value.closed or not value.readable())
    if isinstance(value, _STATELESS_TYPES) or is_output_stream:
        return "stateless", ()
    return "object", _list_pickled_state(value)


def _list_pickled_state(value: Any) -> list[object]:
    reduce = copyreg.dispatch_table.get(type(value))
    reduced = reduce(value) if reduce else value.__reduce_ex__(_PICKLE_PROTOCOL)
    if isinstance(reduced, str):  # The name of a global, such as a builtin or a cached function.
        return [getattr(value, "__module__", None), reduced, getattr(value, "__wrapped__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _list_layer_state(layer: nn.Module) -> list[object]:
    if "_orig_mod" in layer._modules:  # The wrapper of `torch.compile`.
        return [layer._modules["_orig_mod"]]
    state: Any = layer.__getstate__()
    if isinstance(state, dict):
        state = {name: state[name] for name in state if name not in MODULE_INTERNAL_ATTRIBUTES}
    # The keys of hooks count the hooks of the whole process.
    hooks = list(layer._forward_pre_hooks.values()), list(layer._forward_hooks.values())
    return [type(layer), state, layer._parameters, layer._buffers, layer._modules, hooks]


def _list_class_state(cls: type) -> list[object]:
    if identity := _identify_installed_module(cls.__module__):
        return [identity, cls.__qualname__]
    members = {
        name: member
        for name, member in vars(cls).items()
        if name not in _IGNORED_MEMBERS and (inspect.isroutine(member) or not name.startswith("__"))
    }
    return [cls.__qualname__, cls.__bases__, members]


def _list_function_state(function: FunctionType) -> list[object]:
    if original := getattr(function, "_torchdynamo_orig_callable", None):
        return [original]
    code = function.__code__
    # A decorator's wrapper has the `__module__` of the function that it wraps.
    identity = _identify_installed_module(function.__globals__.get("__name__"))
    is_installed = identity and _identify_installed_module(function.__module__)
    if is_installed and "<" not in function.__qualname__:
        return [identity, function.__module__, function.__qualname__]

    variables = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not assigned yet.
            variables[name] = cell.cell_contents
    defaults = function.__defaults__, function.__kwdefaults__
    if identity:
        lambda_code = code if code.co_name == "<lambda>" else None
        return [identity, code.co_qualname, lambda_code, defaults, variables]

    instructions = list(_iter_instructions(code))
    for instruction in instructions:
        name = instruction.argval
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
            variables.setdefault(name, function.__globals__[name])
    names = [item.argval for item in instructions if isinstance(item.argval, str)]
    for name, value in variables.items():
        if isinstance(value, ModuleType):
            variables[name] = _list_module_state(value, names)
    return [code, defaults, variables, vars(function)]


def _iter_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of `code` and of the functions that it defines."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_instructions(constant)


def _list_module_state(module: ModuleType, names: Sequence[str]) -> list[object]:
    """List the identity of an installed module, or the attributes `names` of a user's module."""
    if identity := _identify_installed_module(module.__name__):
        return [identity]
    return [(name, vars(module)[name]) for name in dict.fromkeys(names) if name in vars(module)]


def _identify_installed_module(name: str | None) -> str | None:
    """Return a string that identifies an installed module, or `None` for the user's own code."""
    if not name:
        return None
    package = name.partition(".")[0]
    if package in _STABLE_PACKAGES:
        return name
    module = sys.modules.get(name) or sys.modules.get(package)
    file = getattr(module, "__file__", None)
    if package in sys.stdlib_module_names and (not file or _is_installed_file(file)):
        return name
    return f"{name} {_hash_file(file)}" if file and _is_installed_file(file) else None


@cache
def _is_installed_file(file: str) -> bool:
    roots = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    path = Path(file)
    is_binary = path.suffix in (".so", ".pyd")
    return is_binary or "site-packages" in path.parts or any(map(path.is_relative_to, roots))


@cache
def _hash_file(file: str) -> str:
    with Path(file).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
