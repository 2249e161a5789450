"""The progress bars of downloads."""

import time
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

_DELAY_SECONDS = 2.0


class LateBar(tqdm):
    """Appears only once the work has taken a while, so a cached model shows none."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._due = time.monotonic() + _DELAY_SECONDS
        super().__init__(*arguments, **keywords | {"delay": _DELAY_SECONDS})

    def refresh(self, *arguments: Any, **keywords: Any) -> Any:
        """tqdm's `delay` holds back updates, but not the redrawing after a new description."""
        return super().refresh(*arguments, **keywords) if time.monotonic() >= self._due else None
