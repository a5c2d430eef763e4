"""Classify scikit-learn's 8x8 digits, with an async handler that keeps a CSV file."""

import anyio
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import evtrain as ev


def loaders():
    pixels, labels = load_digits(return_X_y=True)
    digits = TensorDataset(
        torch.tensor(pixels / 16).float().view(-1, 1, 8, 8), torch.tensor(labels)
    )
    train, rest = train_test_split(
        range(len(digits)), test_size=0.4, stratify=labels, random_state=0
    )
    parts = (TensorDataset(*digits[indices]) for indices in (train, rest[::2], rest[1::2]))
    return [DataLoader(part, batch_size=32, shuffle=index == 0) for index, part in enumerate(parts)]


def step(model, batch):
    images, labels = batch
    logits = model(images)
    return {
        "loss": F.cross_entropy(logits, labels),
        "acc": (logits.argmax(1) == labels).float().mean(),
    }


def main():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10)),
    )
    trainer = ev.Trainer(
        model,
        torch.optim.AdamW(model.parameters()),
        step,
        scheduler=lambda optimizer, run: torch.optim.lr_scheduler.OneCycleLR(
            optimizer, max_lr=0.01, total_steps=run.total_steps
        ),
        max_epochs=15,
    )

    @trainer.on(ev.AfterValEpoch)
    async def report(event: ev.AfterValEpoch) -> None:
        if not event.sanity:
            line = f"{event.epoch},{event.metrics['val/acc']:.4f}\n"
            async with await anyio.open_file(trainer.log_dir / "accuracy.csv", "a") as file:
                await file.write(line)  # training goes on meanwhile

    train, val, test = loaders()
    trainer.fit(train, val)
    print(f"Test accuracy: {trainer.test(test)['test/acc']:.1%}")


if __name__ == "__main__":
    main()
