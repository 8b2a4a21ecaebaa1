"""What the words in layer names mean by convention. Nothing here knows any one model."""

import functools
import re

from paramtree._core.leaves.roles import MEAN_KEYS, VARIANCE_KEYS

_PHRASES = {
    r"query_?key_?value": "qkv interleaved",
    r"(in_proj|c_attn|to_qkv|w_?qkv|qkv)(_proj)?": "qkv",
    r"gate_?(and_)?up|gating_einsum|w13": "gateup",
    r"attn_vec": "attn out",
    r"dense_i": "ih",
    r"dense_h(?!_)": "hh",
    r"input_layer_?norm": "input pre attn norm",
    r"(layer|batch|group|rms|instance)_?norm(alization)?": "norm",
    r"multi_?head_?(dot_product_)?attention": "attn",
    r"post_?(self_)?(attention|attn)|(attention|attn)_post": "postattn",
    r"(encoder_|enc_dec_|encoder_decoder_|cross|x_?)(attn|attention)|multihead_attn": "cross attn",
    r"feed_?forward|dense_relu_dense|dense_gated_gelu_dense": "mlp",
    r"(cls|class)_(token|embedding)": "cls",
    r"mask_token": "mask",
    r"token_type": "type",
    r"conv_?(transposed?|t)|(de|up_?|t)conv": "conv transposed",
    r"depth_?wise(_?conv)?|dw_?conv|conv_?dw|dw": "conv depthwise",
    r"down_?sample|short_?cut": "shortcut",
    r"ln_f": "final norm",
    r"wte": "token embed",
    r"wpe": "pos embed",
    r"intermediate|c_fc": "mlp up",
    r"wi_0": "gate",
    r"block_sparse_moe|moe_block|moe": "mlp",
    r"shared_experts?": "shared",
    r"layer_stack_\w+_per_layer": "",
    r"before": "#0/2",
    r"after": "#1/2",
}
_PHRASE = re.compile(f"(?<![a-z])(?:{'|'.join(_PHRASES)})(?![a-z])")
_SYNONYMS = {
    "query": "q wq queries",
    "key": "k wk keys",
    "value": "v wv values",
    "out": "o wo output",
    "kv": "wkv",
    "gate": "router gating",
    "expert": "experts",
    "up": "wi",
    "attn": "attention att mha sa",
    "mlp": "ffn ff ffw",
    "norm": "ln bn gn normalization",
    "conv": "convolution",
    "embed": "emb embedding embeddings embedder",
    "pos": "position positions positional posemb posembed",
    "token": "tok tokens word words vocab",
    "head": "classifier logits unembed",
    "encoder": "enc",
    "decoder": "dec",
    "image": "img vision visual",
    "text": "txt",
    "patch": "patches",
    "final": "last",
    "relative": "rel rpe distance",
}
_CANONICAL = {word: name for name, words in _SYNONYMS.items() for word in words.split()}
_MEANINGLESS = (
    "model params module layer layers block blocks self dense linear lin fc proj projection "
    "einsum to c h w"
)

_EXCLUSIVE = (
    {"query", "key", "value", "out", "qkv", "kv"},
    {"gateup", "down"},
    {"ih", "hh"},
    {"gate", "up", "down"},
    {"up", "out"},
    {"gate", "out"},
    {"pos", "token", "cls", "mask", "type", "patch"},
    {"encoder", "decoder"},
    {"image", "text"},
    {"attn", "mlp"},
    {"pre", "post"},
    {"embed", "final"},
)
_AKIN = (
    {"head", "lm", "out"},
    {"embed", "token", "shared", "table", "input"},
    {"postattn", "mlp", "pre"},
    {"out", "down"},
    {"up", "upsample", "transposed"},
    {"shortcut", "skip", "residual", "res"},
    {"patch", "embed", "stem", "init", "input"},
)
"""Words that different authors use for one layer, though they do not mean the same."""
_SHOWN_BY_SHAPE = ("norm", "conv", "depthwise")
_RUNNING_ORDER = (
    "encoder decoder embed input attn query key value cross postattn mlp gate up out down post "
    "final"
)

FUSIONS = (
    ("qkv", ("query", "key", "value")),
    ("qkv", ("query", "kv")),
    ("kv", ("key", "value")),
    ("gateup", ("gate", "up")),
    ("gateup", ("w1", "w3")),
    ("ih", ("ii", "if", "ig", "io")),
    ("hh", ("hi", "hf", "hg", "ho")),
)
"""The word for an array that holds several layers, and theirs, in the usual order."""

ROLES = {
    **dict.fromkeys(["weight", "kernel", "w", "scale", "gamma", "embedding", "embeddings"], "main"),
    "weight_orig": "main",  # Before PyTorch's pruning or spectral norm.
    "depthwise_kernel": "main",
    **dict.fromkeys(["bias", "b", "beta", "offset"], "bias"),
    **dict.fromkeys(MEAN_KEYS, "mean"),
    **dict.fromkeys(VARIANCE_KEYS, "var"),
    **{f"~/{a}_ema/{b}": f"{a} {b}" for a in ("mean", "var") for b in ("hidden", "counter")},
    "num_batches_tracked": "batches",
}
"""The last word of a leaf's name, and the leaf's role in its layer."""


@functools.lru_cache(maxsize=1 << 12)
def words(text: str) -> frozenset[str]:
    """The meaningful words of a name, each in one spelling.

    >>> sorted(words("self_attn.q_proj")), sorted(words("MultiHeadAttention/query"))
    (['attn', 'query'], ['attn', 'query'])
    """
    text = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", text).lower()
    text = re.sub(r"[0-9]_?d(?![a-z])", " ", text)
    text = _PHRASE.sub(_meaning, text)
    found = {_CANONICAL.get(word, word) for word in re.findall(r"#\d/\d|[^\W\d_]+", text)}
    return frozenset(found.difference(_MEANINGLESS.split()))


def _meaning(found: re.Match[str]) -> str:
    return next(
        f" {means} " for phrase, means in _PHRASES.items() if re.fullmatch(phrase, found[0])
    )


def unexplained(ours: frozenset[str], theirs: frozenset[str]) -> frozenset[str]:
    """Our words that the other name lacks, and for which it has no other that is akin."""
    return ours.difference(theirs, _SHOWN_BY_SHAPE, *(group for group in _AKIN if group & theirs))


def contradict(a: frozenset[str], b: frozenset[str]) -> bool:
    """Whether two names say that they are different things, as `query` and `key` do."""
    return any(a & group and b & group and not a & b & group for group in _EXCLUSIVE)


def running_order(meaning: frozenset[str]) -> list[int]:
    """Where these words usually come in a model. It pairs layers that nothing else tells apart."""
    return [at for at, word in enumerate(_RUNNING_ORDER.split()) if word in meaning]


def is_table(name: str) -> bool:
    """Whether a matrix is named as an embedding, rather than as a layer that works on one."""
    said = words(name)
    is_shared = name.endswith("shared.weight")
    return bool(said & {"embed", "token"} or is_shared) and said.isdisjoint({"kernel", "head"})
