"""The models and data that every contender trains."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from models import Gpt, Transformer, mlp, resnet18
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


@dataclass(frozen=True)
class Workload:
    steps: int
    model: Callable[[], nn.Module]
    optimizer: Callable[[nn.Module], torch.optim.Optimizer]
    data: Callable[[int], Iterable]


def step(model, batch):
    """The loss and three more scalars. The bare loop computes them too."""
    inputs, targets = batch
    logits = model(inputs)
    low, high = logits.detach().aminmax()
    return {"loss": F.cross_entropy(logits, targets), "low": low, "high": high, "size": len(inputs)}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3)


def cycled(steps, make):
    """A few large batches over and over, pinned as a loader for a GPU would give them."""
    pin = torch.Tensor.pin_memory if torch.cuda.is_available() else torch.Tensor.clone
    few = [tuple(map(pin, make())) for _ in range(min(steps, 8))]
    return [few[index % len(few)] for index in range(steps)]


def images():
    return torch.randn(128, 3, 224, 224), torch.randint(1000, (128,))


def texts():
    tokens = torch.randint(Gpt.VOCABULARY, (4, Gpt.CONTEXT))
    return tokens, tokens.roll(-1, 1).flatten()


WORKLOADS = {
    "linear": Workload(
        5000,
        lambda: nn.Linear(32, 2),
        lambda model: torch.optim.SGD(model.parameters(), lr=0.01),
        lambda steps: [(torch.randn(8, 32), torch.randint(2, (8,))) for _ in range(steps)],
    ),
    "mlp": Workload(
        1500,
        mlp,
        adamw,
        lambda steps: DataLoader(
            TensorDataset(torch.randn(64 * steps, 64), torch.randint(10, (64 * steps,))), 64
        ),
    ),
    "transformer": Workload(
        500,
        Transformer,
        adamw,
        lambda steps: [
            (torch.randint(100, (8, 32)), torch.randint(10, (8,))) for _ in range(steps)
        ],
    ),
    "launch_bound": Workload(
        3000,
        mlp,
        lambda model: torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True),
        lambda steps: cycled(steps, lambda: (torch.randn(64, 64), torch.randint(10, (64,)))),
    ),
    "resnet18": Workload(1000, resnet18, adamw, lambda steps: cycled(steps, images)),
    "gpt": Workload(1000, Gpt, adamw, lambda steps: cycled(steps, texts)),
}
DEFAULTS = {"cpu": ["linear", "mlp", "transformer"], "cuda": ["launch_bound", "resnet18", "gpt"]}
