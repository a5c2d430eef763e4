"""The models and data that every contender trains."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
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


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 64)
        layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(64, 10)

    def forward(self, tokens):
        return self.head(self.encoder(self.embedding(tokens)).mean(1))


def mlp():
    return nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3)


WORKLOADS = {
    "linear": Workload(
        5000,
        lambda: nn.Linear(32, 2),
        lambda model: torch.optim.SGD(model.parameters(), lr=0.01),
        lambda steps: [(torch.randn(8, 32), torch.randint(2, (8,))) for _ in range(steps)],
    ),
    "mlp": Workload(
        600,
        mlp,
        adamw,
        lambda steps: DataLoader(
            TensorDataset(torch.randn(64 * steps, 64), torch.randint(10, (64 * steps,))), 64
        ),
    ),
    "transformer": Workload(
        200,
        Transformer,
        adamw,
        lambda steps: [
            (torch.randint(100, (8, 32)), torch.randint(10, (8,))) for _ in range(steps)
        ],
    ),
}
