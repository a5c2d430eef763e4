"""One epoch in each trainer. All but `bare` show a bar and log four scalars at every step.

Each function sets up and returns the call to be timed, which ends with the logs on disk.
"""

import logging
import time
import warnings

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from workloads import step

import evtrain as ev


def _update(model, optimizer, batch, device):
    if device != "cpu":
        batch = [part.to(device, non_blocking=True) for part in batch]
    optimizer.zero_grad()
    outputs = step(model, batch)
    outputs["loss"].backward()
    optimizer.step()
    return outputs


def _numbers(outputs):
    return {name: x.item() if hasattr(x, "item") else x for name, x in outputs.items()}


def bare(model, optimizer, data, folder, device):
    def fit():
        for batch in data:
            _update(model, optimizer, batch, device)

    return fit


def hand_written(model, optimizer, data, folder, device):
    writer = SummaryWriter(folder)

    def fit():
        bar = tqdm(data)
        for index, batch in enumerate(bar):
            numbers = _numbers(_update(model, optimizer, batch, device))
            for name, value in numbers.items():
                writer.add_scalar(f"train/{name}", value, index)
            bar.set_postfix(loss=numbers["loss"], refresh=False)
        writer.close()

    return fit


def ignite(model, optimizer, data, folder, device):
    from ignite.engine import Engine, Events
    from ignite.handlers import ProgressBar, TensorboardLogger

    engine = Engine(lambda _, batch: _numbers(_update(model, optimizer, batch, device)))
    ProgressBar().attach(engine, output_transform=lambda numbers: {"loss": numbers["loss"]})
    logger = TensorboardLogger(folder)
    logger.attach_output_handler(
        engine, Events.ITERATION_COMPLETED, tag="train", output_transform=lambda numbers: numbers
    )

    def fit():
        engine.run(data, max_epochs=1)
        logger.close()

    return fit


def lightning(model, optimizer, data, folder, device, **options):
    import lightning.pytorch as pl

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            outputs = step(self.model, batch)
            for name, value in outputs.items():
                self.log(f"train/{name}", value, prog_bar=name == "loss")
            return outputs["loss"]

        def configure_optimizers(self):
            return optimizer

    class Batches:  # Lightning would take a list for several loaders
        def __iter__(self):
            return iter(data)

        def __len__(self):
            return len(data)

    trainer = pl.Trainer(
        accelerator=device,
        max_epochs=1,
        log_every_n_steps=1,
        logger=pl.loggers.TensorBoardLogger(folder),
        callbacks=[pl.callbacks.TQDMProgressBar()],
        enable_model_summary=False,
        **{"devices": 1, **options},
    )
    return lambda: trainer.fit(Module(), Batches())


def evtrain(model, optimizer, data, folder, device):
    trainer = ev.Trainer(model, optimizer, step, max_epochs=1, log_dir=folder, device=device)
    return lambda: trainer.fit(data)


def evtrain_with_sleeper(model, optimizer, data, folder, device):
    """With a subscriber that sleeps 20 ms an event while the loop runs.

    It stops sleeping when training ends, or the clock would show only its sleep. The cost of
    its backlog, on disk and off again, still counts.
    """
    trainer = ev.Trainer(model, optimizer, step, max_epochs=1, log_dir=folder, device=device)
    training = [True]
    trainer.hook(ev.AfterTrain)(lambda event, run: training.clear())

    @trainer.on(ev.AfterTrainIter)
    def sleeper(event):
        if training:
            time.sleep(0.02)

    return lambda: trainer.fit(data)


CONTENDERS = {
    each.__name__: each
    for each in (bare, hand_written, ignite, lightning, evtrain, evtrain_with_sleeper)
}
