"""Says where in its stretch a fault lies."""

from typing import NamedTuple

from paramtree._verify.pairing import Pairing
from paramtree._verify.program import REARRANGING, SELECTING, Node
from paramtree._verify.twins import Match


class Cause(NamedTuple):
    text: str | None
    node: Node


def explain(pairing: Pairing, node: Node, match: Match) -> Cause:
    stretch = [it for it in pairing.stretch(node) if it.op not in REARRANGING | SELECTING]
    return Cause(None, next((it for it in reversed(stretch) if it.live), node))
