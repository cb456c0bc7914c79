"""Keywords as the keys of a job."""

import datetime
import json
import os
from collections.abc import Mapping
from typing import Any


def _plain(value: Any) -> Any:
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return os.fspath(value) if isinstance(value, os.PathLike) else value.tolist()


def settings(keys: Mapping[str, Any]) -> list[str]:
    """Each as `--set` takes it. One that is None is left out."""
    # JSON writes text, numbers, truths and lists as TOML does.
    return [
        f"{key}={json.dumps(value, ensure_ascii=False, default=_plain)}"
        for key, value in keys.items()
        if value is not None
    ]


def options_text(keys: Mapping[str, Any]) -> str:
    return "\n".join(settings(keys))
