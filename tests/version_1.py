"""The job that wrote fixtures/version-1, stopped after step 6. Never write that fixture again."""

import torch
from kit import classify, loader, network, quiet

import evtrain as ev


def trainer_and_data(seed, log_dir):
    trainer = quiet(
        classify,
        lambda model: torch.optim.SGD(model.parameters(), 0.05, momentum=0.9),
        network(seed),
        scheduler=lambda optimizer, run: torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5),
        hooks=[ev.EMA(0.5), ev.EarlyStopping(patience=5)],
        checkpoint=ev.Checkpoint("val/loss"),
        val_every_n_steps=2,
        max_epochs=2,
        log_dir=log_dir,
    )
    return trainer, loader(shuffle=True), loader(8)
