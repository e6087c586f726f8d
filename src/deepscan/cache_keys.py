"""Fixed names under which deepscan's own objects enter a fingerprint.

Run directories, sidecars and training checkpoints store fingerprints. If Python names were hashed,
renaming a class or an attribute would invalidate users' saved work. Each class that is hashed
therefore defines `get_cache_key`, and hashing one that does not is an error.

The strings in a cache key, and their order, are part of the stored formats. Never change them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class CacheKey(NamedTuple):
    """What `get_cache_key` returns: the state of an object that determines its output.

    A subclass does not inherit the key of its base class. Add a new attribute last, and only when
    it differs from its default, so that existing fingerprints stay valid.

    Attributes:
        type_name: The fixed name of the class.
        attributes: The values by fixed name, including a module's parameters, buffers and
            submodules. `None` for a subclass of a torch layer that adds no attribute of its own,
            which is hashed with the attributes that torch gives it.
    """

    type_name: str
    attributes: Mapping[str, object] | None


def sort_settings(values: Mapping[str, object], order: Sequence[str]) -> dict[str, object]:
    """Return `values` in an order that does not depend on the order of a class's fields.

    The names in `order` come first, in that order. Any others follow alphabetically.
    """
    names = [name for name in order if name in values] + sorted(values.keys() - set(order))
    return {name: values[name] for name in names}
