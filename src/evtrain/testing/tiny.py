"""A model and data that learn in milliseconds. Making them leaves the global generators alone."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from evtrain.trainer import Trainer

_Loader = DataLoader[tuple[Tensor, ...]]


def tiny_model(seed: int = 0) -> nn.Module:
    """From four features to two classes."""
    with torch.random.fork_rng(devices=()):
        torch.default_generator.manual_seed(seed)
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def tiny_loaders(train_batches: int = 8, val_batches: int = 2) -> tuple[_Loader, _Loader]:
    """Training and validation data in batches of 8. The class is the sign of the features' sum."""
    generator = torch.Generator().manual_seed(0)

    def loader(batches: int) -> _Loader:
        inputs = torch.randn(8 * batches, 4, generator=generator)
        return DataLoader(TensorDataset(inputs, (inputs.sum(1) > 0).long()), batch_size=8)

    return loader(train_batches), loader(val_batches)


def tiny_step(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    """Gives `loss` and `acc`."""
    inputs, targets = batch
    logits = model(inputs)
    accuracy = (logits.argmax(1) == targets).float().mean()
    return {"loss": F.cross_entropy(logits, targets), "acc": accuracy}


def tiny_trainer(**options: Any) -> Trainer:
    """A trainer for them, on the CPU. It shows and writes nothing unless `options` say so."""
    writes = "log_dir" in options or "default_root_dir" in options
    defaults = dict.fromkeys(("logger", "checkpoint", "journal"), writes)
    options = {**defaults, "device": "cpu", "progress_bar_refresh_rate": 0, **options}
    model = tiny_model()
    return Trainer(model, torch.optim.SGD(model.parameters(), lr=0.5), tiny_step, **options)
