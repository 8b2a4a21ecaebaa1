"""Takes the `/value` of a stored box off a name.

Flax wraps some arrays in a *box*, such as `nn.Partitioned` or `nnx.Variable`. In memory a box adds
nothing to its array's name, but on disk it adds the key `value`. A name without that key is *bare*.
"""

from collections.abc import Collection

from paramtree._core.names.names import prefixes

BOX = "value"
"""The key under which a box stores its array."""

_SUFFIX = f"/{BOX}"


class BareNames(dict[str, str]):
    """Maps each boxed name to its bare form. Looking up any other name gives that name."""

    def __missing__(self, name: str) -> str:
        return name

    def inverse(self) -> "BareNames":
        """Returns the mapping that puts the boxes back on."""
        return BareNames({bare: name for name, bare in self.items()})


def bare_names(names: Collection[str]) -> BareNames:
    """Finds the boxes among some names.

    A box holds `value` and nothing else, which tells it from a leaf that happens to have that name.

    >>> bare = bare_names(["w/value", "attn/value", "attn/query"])
    >>> bare["w/value"], bare["attn/value"]
    ('w', 'attn/value')
    """
    found = {name: name.removesuffix(_SUFFIX) for name in names if name.endswith(_SUFFIX)}
    if not found:
        return BareNames()
    shared = {p for name in names for p in prefixes(found.get(name, name)) if name[len(p)] == "/"}
    return BareNames(
        {n: bare for n, bare in found.items() if not (bare in shared or bare in names)}
    )


def in_a_box(name: str) -> str:
    """Returns the name under which a boxed array is stored."""
    return name + _SUFFIX
