"""The small models behind the stored recordings and the stored Hugging Face folder."""

import jax
import numpy as np

X = np.sin(np.arange(24, dtype=np.float32) * 1.7).reshape(3, 8) * 2
UP = np.cos(np.arange(128, dtype=np.float32) ** 2).reshape(8, 16) / 2
DOWN = np.sin(np.arange(64, dtype=np.float32) ** 2).reshape(16, 4) / 3


def mlp(approximate=False):
    return lambda x: jax.nn.gelu(jax.numpy.dot(x, UP), approximate=approximate) @ DOWN


def torch_mlp():
    import torch

    up, down = torch.nn.Linear(8, 16, bias=False), torch.nn.Linear(16, 4, bias=False)
    up.weight.data, down.weight.data = torch.tensor(UP.T.copy()), torch.tensor(DOWN.T.copy())
    return torch.nn.Sequential(up, torch.nn.GELU(), down).eval()


def llama():
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=12,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.5,
    )
    return transformers.LlamaForCausalLM(config).eval()


def llama_logits(model):
    import torch

    return model(torch.tensor([[3, 1, 4, 1, 5]])).logits.detach().numpy()
