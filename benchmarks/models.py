"""The benchmarks' models, written here so that a machine with torch alone can run them."""

import itertools

import torch
from torch import nn
from torch.nn import functional as F


def mlp():
    return nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 64)
        layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(64, 10)

    def forward(self, tokens):
        return self.head(self.encoder(self.embedding(tokens)).mean(1))


def _normed(inputs, outputs, size, stride):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            _normed(inputs, outputs, 3, stride), nn.ReLU(), _normed(outputs, outputs, 3, 1)
        )
        self.skip = _normed(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, images):
        return F.relu(self.body(images) + self.skip(images))


def resnet18():
    widths = itertools.pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])
    return nn.Sequential(
        _normed(3, 64, 7, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        *itertools.starmap(_Residual, widths),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 1000),
    )


class Gpt(nn.Module):
    """The size of GPT-2 small. It gives a row of logits for each token."""

    VOCABULARY, CONTEXT = 50_257, 1024

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(self.VOCABULARY, 768)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.places = nn.Parameter(torch.zeros(self.CONTEXT, 768))
        layer = nn.TransformerEncoderLayer(
            768, 12, 3072, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(layer, 12, nn.LayerNorm(768), False)
        mask = nn.Transformer.generate_square_subsequent_mask(self.CONTEXT)
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, tokens):
        hidden = self.layers(self.embedding(tokens) + self.places, self.mask, is_causal=True)
        return F.linear(hidden, self.embedding.weight).flatten(0, 1)
