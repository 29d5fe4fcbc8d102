"""The models of the demonstration, each with its data and its loss."""

import importlib
import itertools
import sys
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class Task(NamedTuple):
    """A model and how to train it."""

    model: nn.Module
    blocks: Sequence[nn.Module]
    """The parts that FSDP2 shards one by one."""
    batch: Callable[[torch.Generator], Any]
    loss: Callable[[nn.Module, Any], Tensor]
    learning_rate: float


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            _convolution(inputs, outputs, 3, stride), nn.ReLU(), _convolution(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, features: Tensor) -> Tensor:
        return functional.relu(self.body(features) + self.shortcut(features))


def resnet18(batch_size: int) -> Task:
    """ResNet-18 (He et al., 2015) from scratch, on noisy copies of ten random 32 by 32 images. It needs no download."""
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = [_Residual(inputs, outputs) for inputs, outputs in itertools.pairwise(widths)]
    stem = _convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    model = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))
    classes = torch.randn(10, 3, 32, 32)

    def batch(random: torch.Generator) -> tuple[Tensor, Tensor]:
        labels = torch.randint(len(classes), (batch_size,), generator=random)
        return classes[labels] + torch.randn(batch_size, 3, 32, 32, generator=random), labels

    return Task(model, blocks, batch, lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1]), 0.01)


def distilgpt2(batch_size: int) -> Task:
    """Hugging Face's pretrained distilgpt2, fine-tuned on pieces of 32 tokens of Python's language reference."""
    try:
        transformers: Any = importlib.import_module("transformers")
    except ImportError:
        sys.exit("distilgpt2 needs the package transformers; run `pip install transformers`")
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).train()
    text = " ".join("".join(topics.values())[:50_000].split())
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)

    def batch(random: torch.Generator) -> Tensor:
        return tokens[torch.randint(len(tokens) - 32, (batch_size, 1), generator=random) + torch.arange(32)]

    return Task(model, list(model.transformer.h), batch, lambda model, batch: model(batch, labels=batch).loss, 0.001)


def linear(batch_size: int) -> Task:
    """Sixteen `Linear(1024, 1024)` layers: 64 MiB of gradients, and little to compute."""
    blocks = [nn.Linear(1024, 1024) for _ in range(16)]

    def batch(random: torch.Generator) -> Tensor:
        return torch.randn(batch_size, 1024, generator=random)

    return Task(nn.Sequential(*blocks), blocks, batch, lambda model, batch: model(batch).square().mean(), 0.01)


# Each model, and its default batch size for one rank.
MODELS: dict[str, tuple[Callable[[int], Task], int]] = {
    "resnet18": (resnet18, 16),
    "distilgpt2": (distilgpt2, 2),
    "linear": (linear, 32),
}
