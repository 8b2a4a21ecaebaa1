"""32 ports that others wrote: Transformers 4's Flax models, each beside its PyTorch original.

The right weights come from Transformers' own converter. Electra's port has a real fault: its
default token type is 1, and PyTorch's is 0.
"""

import sys
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
import transformers
from flax.traverse_util import flatten_dict, unflatten_dict
from transformers.modeling_flax_pytorch_utils import convert_pytorch_state_dict_to_flax

from benchmarks.zoo.pairs import Pair, Port, randomized

_WORDS = {"vocab_size": 96, "max_position_embeddings": 64}
_BLOCKS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_BLOCKS |= {"intermediate_size": 48}
_TEXT: dict[str, Any] = _WORDS | _BLOCKS
_GROUPED = _TEXT | {"num_key_value_heads": 2}
_SEQ = _WORDS | {"d_model": 32, "pad_token_id": 1, "decoder_start_token_id": 2}
_SEQ |= {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 48}
_SEQ |= {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48}
_T5 = {"vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
_VIT = _BLOCKS | {"image_size": 16, "patch_size": 4}
_GPT = {"vocab_size": 96, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}
_STAGES = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2]}
_BIG_BIRD = _TEXT | {"attention_type": "original_full", "sep_token_id": 3}
_BLOOM = {"vocab_size": 96, "hidden_size": 32, "n_layer": 2, "n_head": 4}
_CLIP = {"text_config": _TEXT | {"eos_token_id": 2}, "vision_config": _VIT, "projection_dim": 32}
_DISTILBERT = _WORDS | {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}
_NEO: dict[str, Any] = _WORDS | {"hidden_size": 32, "num_layers": 2, "num_heads": 4}
_NEO |= {"attention_types": [[["global", "local"], 1]], "window_size": 4}
_WAV: dict[str, Any] = _BLOCKS | {"conv_dim": (16, 16), "conv_stride": (4, 2)}
_WAV |= {"conv_kernel": (8, 3), "conv_bias": True, "feat_extract_norm": "layer"}
_WAV |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
_WAV |= {"do_stable_layer_norm": True}
_WHISPER = _SEQ | {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 16}
_WHISPER |= {"bos_token_id": 1, "eos_token_id": 2}
_XGLM = _WORDS | {"d_model": 32, "ffn_dim": 48, "num_layers": 2, "attention_heads": 4}

PORTS: dict[str, tuple[str, dict[str, Any], str]] = {
    "albert": ("AlbertForMaskedLM", _TEXT | {"embedding_size": 16}, "text"),
    "bart": ("BartForConditionalGeneration", _SEQ, "seq"),
    "beit": ("BeitForImageClassification", _VIT | {"use_relative_position_bias": True}, "image"),
    "bert": ("BertForPreTraining", _TEXT, "text"),
    "big_bird": ("BigBirdModel", _BIG_BIRD, "text"),
    "blenderbot": ("BlenderbotForConditionalGeneration", _SEQ, "seq"),
    "bloom": ("BloomForCausalLM", _BLOOM, "text"),
    "clip": ("CLIPModel", _CLIP, "clip"),
    "dinov2": ("Dinov2Model", _VIT, "image"),
    "distilbert": ("DistilBertForMaskedLM", _DISTILBERT, "text"),
    "electra": ("ElectraForPreTraining", _TEXT | {"embedding_size": 16}, "text"),
    "gemma": ("GemmaForCausalLM", _GROUPED | {"head_dim": 8}, "text"),
    "gpt2": ("GPT2LMHeadModel", _GPT, "text"),
    "gpt_neo": ("GPTNeoForCausalLM", _NEO, "text"),
    "gptj": ("GPTJForCausalLM", _GPT | {"rotary_dim": 4}, "text"),
    "llama": ("LlamaForCausalLM", _GROUPED, "text"),
    "longt5": ("LongT5ForConditionalGeneration", _T5 | {"local_radius": 3}, "seq"),
    "marian": ("MarianMTModel", _SEQ, "seq"),
    "mbart": ("MBartForConditionalGeneration", _SEQ | {"scale_embedding": True}, "seq"),
    "mistral": ("MistralForCausalLM", _GROUPED | {"sliding_window": 64}, "text"),
    "mt5": ("MT5ForConditionalGeneration", _T5, "seq"),
    "opt": ("OPTForCausalLM", _TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 16}, "text"),
    "pegasus": ("PegasusForConditionalGeneration", _SEQ, "seq"),
    "regnet": ("RegNetForImageClassification", _STAGES | {"groups_width": 8}, "image"),
    "resnet": ("ResNetForImageClassification", _STAGES, "image"),
    "roberta": ("RobertaForMaskedLM", _TEXT, "text"),
    "roformer": ("RoFormerForMaskedLM", _TEXT, "text"),
    "t5": ("T5ForConditionalGeneration", _T5, "seq"),
    "vit": ("ViTForImageClassification", _VIT, "image"),
    "wav2vec2": ("Wav2Vec2ForCTC", _WAV, "audio"),
    "whisper": ("WhisperForConditionalGeneration", _WHISPER, "mel"),
    "xglm": ("XGLMForCausalLM", _XGLM, "text"),
}
"""The class of each, its configuration, and the kind of its inputs."""

_COMPUTED_POSITIONS = ("marian", "pegasus", "roformer")
"""These ports compute the table of positions that the original stores."""


def pair(name: str) -> Pair:
    """Builds a small random model of one architecture, and its port."""
    transformers.logging.set_verbosity_error()
    jnp.clip = _clip  # type: ignore[assignment]
    class_name, sizes, kind = PORTS[name]
    original, ported = getattr(transformers, class_name), getattr(transformers, f"Flax{class_name}")
    config = original.config_class(**sizes, attn_implementation="eager", use_cache=False)
    keep = "embed_positions" if name in _COMPUTED_POSITIONS else None
    reference = randomized(original(config), keep)
    inited, inputs = ported(config), _inputs(kind)
    converted = flatten_dict(convert_pytorch_state_dict_to_flax(reference.state_dict(), inited))
    right = {key: converted.get(key, x) for key, x in flatten_dict(inited.params).items()}

    def build(source: ModuleType) -> Port:
        model = getattr(source, ported.__name__)(config, _do_init=False)

        def apply(params: Any, *arrays: Any) -> Any:
            return model(**dict(zip(inputs, arrays, strict=True)), params=params)

        return Port(inited.params, apply)

    return Pair(reference, sys.modules[ported.__module__], build, inputs, unflatten_dict(right))


def _clip(
    x: Any, *bounds: Any, a_min: Any = None, a_max: Any = None, clip: Any = jnp.clip, **named: Any
) -> Any:
    """`jnp.clip`, with the names of arguments that these ports use and JAX has dropped."""
    if a_min is None and a_max is None:
        return clip(x, *bounds, **named)
    return clip(x, a_min, a_max)


def _inputs(kind: str) -> dict[str, Any]:
    rng = np.random.default_rng(0)

    def tokens(length: int) -> Any:
        return rng.integers(4, 96, (2, length)).astype(np.int32)

    def normal(*shape: int) -> Any:
        return rng.standard_normal(shape).astype(np.float32)

    mask = (np.arange(11) < np.array([[11], [8]])).astype(np.int32)
    text = {"input_ids": tokens(11), "attention_mask": mask}
    return {
        "text": text,
        "seq": text | {"decoder_input_ids": tokens(7)},
        "image": {"pixel_values": normal(2, 3, 16, 16)},
        "clip": text | {"pixel_values": normal(2, 3, 16, 16)},
        "audio": {"input_values": normal(2, 200)},
        "mel": {"input_features": normal(2, 8, 20), "decoder_input_ids": tokens(7)},
    }[kind]
