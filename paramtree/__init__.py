"""Load, diff and inspect the parameter trees and checkpoints of JAX, Flax and Orbax.

The public names are in `__init__.pyi`. Each is imported on first use, so looking at a file never
pays for importing JAX.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
