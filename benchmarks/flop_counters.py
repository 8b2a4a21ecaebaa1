"""Prints what each FLOP counter says of the same models.

pip install -e '.[counters]'
python -m benchmarks.flop_counters
"""

import re
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
import torch
import torchinfo
import transformers
from fvcore.nn import FlopCountAnalysis
from torch import nn

import paramtree as pt
from tests.models.costs import CASES

LINEN = {
    "ViT-B/16": "vit_b16",
    "ViT-B/16, scan and remat": "vit_b16_scan_remat",
    "CLIP ViT-B/16": "clip_b16",
    "CLIP ViT-B/32": "clip_b32",
    "ResNet-50": "resnet50",
    "LSTM": "lstm",
}


class ViT(nn.Module):  # type: ignore[misc]
    """ViT-B/16 from PyTorch's own layers, and so with `nn.MultiheadAttention`."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Conv2d(3, 768, 16, 16), nn.Linear(768, 1000)
        self.cls = nn.Parameter(torch.zeros(1, 1, 768))
        self.pos = nn.Parameter(torch.zeros(1, 197, 768))
        block = nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True)
        self.blocks = nn.TransformerEncoder(block, 12, norm=nn.LayerNorm(768))

    def forward(self, image: Any) -> Any:
        tokens = torch.cat([self.cls, self.embed(image).flatten(2).transpose(1, 2)], 1)
        return self.head(self.blocks(tokens + self.pos)[:, 0])


class FirstOutput(nn.Module):  # type: ignore[misc]
    """fvcore traces with TorchScript, which refuses the output classes of transformers."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any) -> Any:
        return self.model(*inputs)[0]


def clip(patch: int) -> Any:
    config = transformers.CLIPConfig(vision_config={"patch_size": patch})
    return FirstOutput(transformers.CLIPModel(config))


def resnet() -> Any:
    config = transformers.ResNetConfig(num_labels=1000)
    return FirstOutput(transformers.ResNetForImageClassification(config))


IMAGE, TEXT = torch.zeros(1, 3, 224, 224), torch.zeros(1, 77, dtype=torch.long)
TORCH: dict[str, tuple[Callable[[], Any], tuple[Any, ...]]] = {
    "ViT-B/16": (ViT, (IMAGE,)),
    "CLIP ViT-B/16": (lambda: clip(16), (TEXT, IMAGE)),
    "CLIP ViT-B/32": (lambda: clip(32), (TEXT, IMAGE)),
    "ResNet-50": (resnet, (IMAGE,)),
    "LSTM": (lambda: nn.LSTM(128, 256, batch_first=True), (torch.zeros(8, 100, 128),)),
}


def tabulate(model: Any, shapes: Sequence[Any]) -> list[int]:
    """The forward and VJP FLOPs in the top row of `nn.tabulate`."""
    text = model.tabulate(
        jax.random.key(0),
        *(np.zeros(x.shape, x.dtype) for x in shapes),
        depth=0,
        compute_flops=True,
        compute_vjp_flops=True,
        console_kwargs={"width": 300, "force_terminal": False},
    )
    return [int(cell) for cell in re.findall(r"│ (\d+) +(?=│)", text)[:2]]


def beside(theirs: int, ours: int) -> str:
    return f"{theirs / 1e9:.3f} G ({theirs / ours - 1:+.1%})"


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    packages = ("jax", "flax", "torch", "transformers", "fvcore", "torchinfo")
    print(", ".join(f"{name} {version(name)}" for name in packages), end="\n\n")
    row("Model", "MACs", "FLOPs", "`flops`", "Backward FLOPs", "`vjp_flops`")
    print("|---" * 6 + "|")
    for title, name in LINEN.items():
        case = CASES[name]
        total = pt.summarize(case.make(), *case.inputs).total
        assert total.backward_flops is not None
        forward, vjp = tabulate(case.make(), case.inputs)
        row(
            title,
            f"{total.macs:,}",
            f"{total.flops / 1e9:.3f} G",
            beside(forward, total.flops),
            f"{total.backward_flops / 1e9:.3f} G",
            beside(vjp, total.backward_flops),
        )
    print()
    row("Model", "MACs", "fvcore", "torchinfo")
    print("|---" * 4 + "|")
    for title, (make, inputs) in TORCH.items():
        model = make().eval()
        macs = pt.summarize(model, *inputs).total.macs
        fvcore = FlopCountAnalysis(model, inputs)
        fvcore.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
        info = torchinfo.summary(model, input_data=inputs, verbose=0)
        row(title, f"{macs:,}", beside(fvcore.total(), macs), beside(info.total_mult_adds, macs))


if __name__ == "__main__":
    main()
