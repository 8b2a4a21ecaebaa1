from ._core.checkpoint import Checkpoint as Checkpoint
from ._core.errors import FormatError as FormatError
from ._core.errors import MismatchError as MismatchError
from ._core.errors import ParamtreeError as ParamtreeError
from ._core.errors import ParamtreeWarning as ParamtreeWarning
from ._core.leaf import Leaf as Leaf
from ._core.patterns import check_and_compile_patterns as check_and_compile_patterns
from ._trees.flatten import tree_flatten_with_names as tree_flatten_with_names
from ._trees.helpers import make_mask_trees as make_mask_trees
from ._trees.helpers import recover_tree as recover_tree
from ._trees.helpers import tree_compare as tree_compare
from ._trees.helpers import tree_filter as tree_filter
from ._trees.helpers import tree_get as tree_get
from ._trees.helpers import tree_map_with_names as tree_map_with_names
from ._trees.helpers import tree_map_with_regex as tree_map_with_regex
from ._trees.helpers import tree_replace as tree_replace
from ._trees.helpers import tree_unflatten as tree_unflatten

__version__: str
from ._operations.summary import summarize as summarize
