"""Short names for settings and data."""

import hashlib
import json
from typing import Any


def digest(value: Any, length: int = 16) -> str:
    """A hash of the value as JSON, whatever the order of its keys. Stored results are known by it."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:length]
