"""A framework that the user has not imported cannot have made their objects, so we never do."""

import sys
from typing import Any


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """`isinstance` for classes of a framework that may not be imported."""
    found = sys.modules.get(module)
    return found is not None and any(isinstance(value, getattr(found, name)) for name in classes)
