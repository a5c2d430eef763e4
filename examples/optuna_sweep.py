"""An Optuna sweep on scikit-learn's 8x8 digits, which stops poor trials early.

Each trial is a run of its own, so `tensorboard --logdir runs` compares them.
"""

import argparse
from functools import partial

import optuna
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, random_split

import evtrain as ev


def loaders():
    pixels, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(labels))
    train, val = random_split(digits, [0.75, 0.25], torch.Generator().manual_seed(0))
    return DataLoader(train, batch_size=64, shuffle=True), DataLoader(val, batch_size=256)


def step(model, batch):
    pixels, labels = batch
    logits = model(pixels)
    return {
        "loss": F.cross_entropy(logits, labels),
        "acc": (logits.argmax(1) == labels).float().mean(),
    }


def objective(trial, train, val, epochs):
    lr = trial.suggest_float("lr", 1e-3, 1, log=True)
    width = trial.suggest_int("width", 16, 256, log=True)
    dropout = trial.suggest_float("dropout", 0, 0.5)

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(64, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 10)
    )
    trainer = ev.Trainer(
        model,
        torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9),
        step,
        hparams=trial.params,
        max_epochs=epochs,
        num_sanity_val_steps=0,  # or the untrained model would be reported too
        checkpoint=False,
        progress_bar_refresh_rate=0,
    )
    trial.set_user_attr("log_dir", str(trainer.log_dir))

    # A hook, because training would go on while a subscriber decides.
    @trainer.hook(ev.AfterValEpoch)
    def prune(event, run):
        trial.report(event.metrics["val/acc"], event.epoch)
        if event.epoch < epochs - 1 and trial.should_prune():
            # Raising `TrialPruned` here works too, but the journal would say that the run failed.
            ev.send(ev.Stop(reason="pruned"))

    result = trainer.fit(train, val)
    if result.status == "stopped":
        raise optuna.TrialPruned(f"It ran {result.epoch} of {epochs} epochs.")
    return result.metrics["val/acc"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=30)
    args = parser.parse_args()

    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=1),
    )
    train, val = loaders()
    study.optimize(
        partial(objective, train=train, val=val, epochs=args.epochs),
        n_trials=args.trials,
        catch=ev.NonFiniteLossError,  # a trial that diverges does not end the sweep
    )

    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    epochs_run = sum(len(trial.intermediate_values) for trial in study.trials)
    print(f"Pruned {len(pruned)} of {args.trials} trials")
    print(f"Ran {epochs_run} of {args.trials * args.epochs} epochs")
    print(f"Best accuracy: {study.best_value:.1%} with {study.best_params}")
    print(f"Its run: {study.best_trial.user_attrs['log_dir']}")


if __name__ == "__main__":
    main()
