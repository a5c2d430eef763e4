"""The data, model and step of digits.yaml. It needs scikit-learn and torchmetrics."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import (
    MulticlassAccuracy,
    MulticlassConfusionMatrix,
    MulticlassF1Score,
)

import evtrain as ev


def loaders(batch_size):
    """For training, validation and test."""
    pixels, labels = load_digits(return_X_y=True)
    digits = TensorDataset(
        torch.tensor(pixels / 16).float().view(-1, 1, 8, 8), torch.tensor(labels)
    )
    train, rest = train_test_split(
        range(len(digits)), test_size=0.4, stratify=labels, random_state=0
    )
    parts = (TensorDataset(*digits[indices]) for indices in (train, rest[::2], rest[1::2]))
    return [DataLoader(part, batch_size, shuffle=index == 0) for index, part in enumerate(parts)]


class Network(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, width, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(width, 2 * width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(dropout), nn.Linear(2 * width * 4 * 4, 10)),
        )
        # As parts of the model, they follow it to its device. They add nothing to its weights.
        self.accuracy = MulticlassAccuracy(10, average="micro")
        self.f1 = MulticlassF1Score(10)
        self.confusion = MulticlassConfusionMatrix(10, normalize="true")

    def forward(self, images):
        return self.layers(images)


def step(model, batch):
    images, labels = batch
    logits = model(images)
    model.accuracy.update(logits, labels)
    model.f1.update(logits, labels)
    if not model.training:
        model.confusion.update(logits, labels)
    return {"loss": F.cross_entropy(logits, labels), "acc": model.accuracy, "f1": model.f1}


class ShowConfusion(ev.Hook):
    @ev.on(ev.BeforeValEpoch, ev.BeforeTestEpoch)
    def begin(self, event, run):
        run.model.confusion.reset()

    @ev.on(ev.AfterValEpoch, ev.AfterTestEpoch)
    def show(self, event, run):
        if not run.sanity:
            shares = run.model.confusion.compute().sqrt()  # so that rare mistakes are visible
            ev.log("confusion", ev.Image(shares.kron(shares.new_ones(16, 16))))
