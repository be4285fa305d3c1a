"""Replaces an attribute of torch's for a while. A patch acts only in the thread that is being traced."""

import contextlib
from collections.abc import Iterator
from typing import Any

_ABSENT: Any = object()


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)
