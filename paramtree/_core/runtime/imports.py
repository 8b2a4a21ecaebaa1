"""Recognises a framework's objects without importing it.

A framework that the user has not imported cannot have made any of their objects.
"""

import sys
from typing import Any


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """Tests `value` against classes of a module, which is False if that is not imported.

    A class that the installed release lacks has no instances.
    """
    found = sys.modules.get(module)
    return found is not None and any(isinstance(value, getattr(found, c, ())) for c in classes)
