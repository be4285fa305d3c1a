"""A report, as a short text, as JSON and as a page."""

from __future__ import annotations

import html
import json
import os
from pathlib import Path
from typing import Any

from firesteel import _core


class Report:
    """What `firesteel.explain` found. It prints as a summary, and shows as a page in a notebook."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data = data
        """All of it, as `save` writes it to a JSON file."""

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes JSON or one page that needs no network, as the name ends in `.json` or in `.html`."""
        target = Path(path)
        is_json = is_json_name(target)
        target.write_text(json.dumps(self.data) if is_json else _core.page(self.data), encoding="utf-8")
        return target

    def __str__(self) -> str:
        return _core.summary(self.data)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 780px; border: 0"
        document = html.escape(_core.page(self.data))
        return f'<iframe title="firesteel report" sandbox="allow-scripts" style="{style}" srcdoc="{document}"></iframe>'


def is_json_name(path: Path) -> bool:
    if path.suffix.lower() not in (".json", ".html", ".htm"):
        raise ValueError(f"firesteel: the name of a report must end in .html or .json, and this is {str(path)!r}")
    return path.suffix.lower() == ".json"
