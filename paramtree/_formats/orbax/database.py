"""Writes an OCDBT database, Orbax's store for arrays, to any destination.

TensorStore builds it in memory, and each file is moved out once it is finished. If TensorStore
wrote to a bucket itself, it would need credentials of its own, and would rewrite the manifest at
each commit, which Google Cloud Storage allows only once a second.
"""

from typing import Any

from paramtree._core.leaves.leaf import SLAB_BYTES
from paramtree._formats.writing.streaming import Background
from paramtree._storage.destination import Destination

_VALUES, _INDEX = "d/values-", "d/index-"
_SPEC = {
    "driver": "ocdbt",
    "base": "memory://",
    # As Orbax's. So the index is one node, which each commit reads and writes anew.
    "config": {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 100_000_000},
    "value_data_prefix": _VALUES,
    "btree_node_data_prefix": _INDEX,
    "version_tree_node_data_prefix": "d/versions-",
}


class DatabaseWriter:
    """A database that is being written. What is written in its `batch` is held until `commit`."""

    def __init__(self, destination: Destination, background: Background) -> None:
        import tensorstore as ts

        self._ts, self._destination, self._background = ts, destination, background
        # Without a cache, opening each array would decode the whole index again.
        self._context = ts.Context({"cache_pool": {"total_bytes_limit": 2 * SLAB_BYTES}})
        self._files = ts.KvStore.open(_SPEC["base"], context=self._context).result()
        self._index_files: list[str] = []
        self.batch = ts.Transaction(atomic=True)

    def create_array(self, name: str, spec: dict[str, Any], **schema: Any) -> Any:
        """Creates an array in the current batch."""
        spec = {**spec, "kvstore": {**_SPEC, "path": name}}
        options = {"context": self._context, "transaction": self.batch, **schema}
        return self._ts.open(spec, create=True, **options).result()

    def commit(self) -> None:
        """Ends the batch, and moves out the files that no later commit will read."""
        self._background.wait()  # Or three batches would be held at once.
        self.batch.commit_sync()
        self.batch = self._ts.Transaction(atomic=True)
        names, stale = self._names(), self._index_files
        fresh = [name for name in names if name.startswith(_INDEX) and name not in stale]
        self._index_files, stale = (fresh, stale) if fresh else (stale, [])
        self._background.start(self._move, [x for x in names if x.startswith(_VALUES)] + stale)

    def finish(self) -> None:
        """Commits, and moves out all that is left. The manifest sorts last."""
        self.commit()
        self._background.wait()
        self._move(self._names())

    def _names(self) -> list[str]:
        return sorted(key.decode() for key in self._files.list().result())

    def _move(self, names: list[str]) -> None:
        for name in names:
            (self._destination / name).write_bytes(self._files[name])
            del self._files[name]
