"""One epoch in each trainer. All but `bare` show a bar and log four scalars each `every` steps.

Each function sets up and returns the call to be timed, which ends with the logs on disk.
"""

import logging
import time
import warnings
from pathlib import Path

from torch.optim.lr_scheduler import LambdaLR
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from workloads import step

import evtrain as ev


def _moved(batch, device):
    return batch if device == "cpu" else [part.to(device, non_blocking=True) for part in batch]


def _update(model, optimizer, batch, device):
    optimizer.zero_grad()
    outputs = step(model, _moved(batch, device))
    outputs["loss"].backward()
    optimizer.step()
    return outputs


def _numbers(outputs):
    return {name: x.item() if hasattr(x, "item") else x for name, x in outputs.items()}


class _Batches:
    """Some trainers would take a list for several loaders, or for a dataset."""

    def __init__(self, data):
        self._data = data
        self.dataset = range(len(data))

    def __iter__(self):
        return iter(self._data)

    def __len__(self):
        return len(self._data)


def bare(model, optimizer, data, folder, device, every=1):
    def fit():
        for batch in data:
            _update(model, optimizer, batch, device)

    return fit


def hand_written(model, optimizer, data, folder, device, every=1):
    writer = SummaryWriter(folder)

    def fit():
        bar = tqdm(data)
        for number, batch in enumerate(bar, 1):
            outputs = _update(model, optimizer, batch, device)
            if number % every == 0:
                numbers = _numbers(outputs)
                for name, value in numbers.items():
                    writer.add_scalar(f"train/{name}", value, number)
                bar.set_postfix(loss=numbers["loss"], refresh=False)
        writer.close()

    return fit


def ignite(model, optimizer, data, folder, device, every=1):
    from ignite.engine import Engine, Events
    from ignite.handlers import ProgressBar, TensorboardLogger

    engine = Engine(lambda _, batch: _update(model, optimizer, batch, device))
    due = Events.ITERATION_COMPLETED(every=every) if every > 1 else Events.ITERATION_COMPLETED
    ProgressBar().attach(
        engine, output_transform=lambda outputs: {"loss": outputs["loss"].item()}, event_name=due
    )
    logger = TensorboardLogger(folder)
    logger.attach_output_handler(engine, due, tag="train", output_transform=_numbers)

    def fit():
        engine.run(data, max_epochs=1)
        logger.close()

    return fit


def lightning(model, optimizer, data, folder, device, every=1, **options):
    import lightning.pytorch as pl

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, index):
            outputs = step(self.model, batch)
            for name, value in outputs.items() if (index + 1) % every == 0 else ():
                self.log(f"train/{name}", value, prog_bar=name == "loss")
            return outputs["loss"]

        def configure_optimizers(self):
            return optimizer

    trainer = pl.Trainer(
        accelerator=device,
        max_epochs=1,
        log_every_n_steps=every,
        logger=pl.loggers.TensorBoardLogger(folder),
        callbacks=[pl.callbacks.TQDMProgressBar(refresh_rate=every)],
        enable_model_summary=False,
        **{"devices": 1, **options},
    )
    return lambda: trainer.fit(Module(), _Batches(data))


def mmengine(model, optimizer, data, folder, device, every=1):
    """It prints a line where the others draw a bar."""
    from mmengine.model import BaseModel
    from mmengine.optim import OptimWrapper
    from mmengine.runner import Runner

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *batch, mode):
            return step(self.model, batch)

        def train_step(self, batch, optim_wrapper):
            outputs = self(*_moved(batch, device), mode="loss")
            optim_wrapper.update_params(outputs["loss"])
            return outputs

    runner = Runner(
        Model(),
        folder,
        experiment_name=Path(folder).name,
        train_dataloader=_Batches(data),
        optim_wrapper=OptimWrapper(optimizer),
        train_cfg={"by_epoch": True, "max_epochs": 1},
        default_hooks={"logger": {"type": "LoggerHook", "interval": every}},
        visualizer={"type": "Visualizer", "vis_backends": [{"type": "TensorboardVisBackend"}]},
    )
    runner.model.to(device)  # it has taken a GPU if there is one
    return runner.train


def hugging_face(model, optimizer, data, folder, device, every=1):
    import transformers

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return _Batches(data)

        def compute_loss(self, model, inputs, **_):
            self.outputs = step(model, inputs)
            return self.outputs["loss"]

        def _get_grad_norm(self, *args, **kwargs):
            """It would compute one at each step, also with clipping off."""

        def log(self, logs, *args, **kwargs):
            super().log(_numbers(self.outputs), *args, **kwargs)

    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=1,
        logging_steps=every,
        report_to="tensorboard",
        disable_tqdm=False,
        max_grad_norm=0,
        save_strategy="no",
        use_cpu=device == "cpu",
    )
    return Trainer(model, arguments, optimizers=(optimizer, LambdaLR(optimizer, lambda _: 1))).train


def _trainer(model, optimizer, folder, device, every):
    return ev.Trainer(
        model, optimizer, step, log_dir=folder, device=device, log_every_n_steps=every
    )


def evtrain(model, optimizer, data, folder, device, every=1):
    trainer = _trainer(model, optimizer, folder, device, every)
    return lambda: trainer.fit(data)


def evtrain_with_sleeper(model, optimizer, data, folder, device, every=1):
    """With a subscriber that sleeps 20 ms an event while the loop runs.

    It stops sleeping when training ends, or the clock would show only its sleep. The cost of
    its backlog, on disk and off again, still counts.
    """
    trainer, training = _trainer(model, optimizer, folder, device, every), [True]
    trainer.hook(ev.AfterTrain)(lambda event, run: training.clear())

    @trainer.on(ev.AfterTrainIter)
    def sleeper(event):
        if training:
            time.sleep(0.02)

    return lambda: trainer.fit(data)


PEERS = {  # and a module that each needs
    "ignite": "ignite",
    "lightning": "lightning",
    "mmengine": "mmengine",
    "hugging_face": "accelerate",
}
_PEERS = ignite, lightning, mmengine, hugging_face
CONTENDERS = {
    each.__name__: each for each in (bare, hand_written, *_PEERS, evtrain, evtrain_with_sleeper)
}
