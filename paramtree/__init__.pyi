from ._core.checkpoint import Checkpoint as Checkpoint
from ._core.errors import FormatError as FormatError
from ._core.errors import MismatchError as MismatchError
from ._core.errors import ParamtreeError as ParamtreeError
from ._core.errors import ParamtreeWarning as ParamtreeWarning
from ._core.leaf import Leaf as Leaf
from ._core.patterns import check_and_compile_patterns as check_and_compile_patterns

__version__: str
