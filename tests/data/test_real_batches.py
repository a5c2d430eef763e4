"""Batches and outputs in the shapes that detection and Hugging Face code gives them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pytest
import torch
from kit import Scale, assert_same_bits, plain_loop, quiet, sgd
from late_device import LateDevice
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils.data import DataLoader, default_collate
from transformers import (
    BatchEncoding,
    BertConfig,
    BertForSequenceClassification,
    PreTrainedTokenizerFast,
)
from transformers.modeling_outputs import SequenceClassifierOutput

import evtrain as ev

# In batches of 5, 5 and 1. Their mean is 5, and the mean of the batches' means is not.
NUMBERS = list(range(11))
WORDS = ["[PAD]", "[UNK]", "spam", "eggs"]


class Pair(NamedTuple):
    inputs: Any
    targets: Any


@dataclass(frozen=True)
class Record:
    inputs: Any
    targets: Any


@dataclass
class Boxes:
    corners: torch.Tensor


class Instances:
    """No container that the trainer knows, but it can move itself, as detectron2's can."""

    def __init__(self, place):
        self.place = place

    def to(self, device):
        return Instances(str(device))


def image(number):
    return torch.full((3, 4 + number, 6), float(number))


def target(number):
    return {"boxes": torch.zeros(number % 3, 4), "image_id": number}


def samples(numbers):
    return [(image(number), target(number)) for number in numbers]


def with_masks(numbers):
    return [(image(number), image(number).long()) for number in numbers]


def columns(rows):
    return zip(*rows, strict=True)


def encode(numbers, **options):
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")
    return tokenizer(["eggs" + " spam" * number for number in numbers], **options)


def padded(numbers):
    batch = encode(numbers, padding=True, return_tensors="pt")
    batch["labels"] = torch.tensor(numbers) % 2
    return batch


COLLATORS = {
    "list of dicts": lambda ns: [{"image": image(n), **target(n)} for n in ns],
    "list of dicts, some without boxes": lambda ns: [
        {"image": image(n), **(target(n) if n % 3 else {})} for n in ns
    ],
    "tuple of tuples": lambda ns: tuple(columns(samples(ns))),
    "list of tuples": lambda ns: list(columns(samples(ns))),
    "tuple of lists": lambda ns: tuple(map(list, columns(samples(ns)))),
    "list of lists": lambda ns: list(map(list, columns(samples(ns)))),
    "images and masks": lambda ns: list(columns(with_masks(ns))),
    "stacked images": lambda ns: (torch.zeros(len(ns), 3, 4, 6), [target(n) for n in ns]),
    "samples as they are": samples,
    "named tuple": lambda ns: default_collate([Pair(torch.zeros(7), n) for n in ns]),
    "named tuple of lists": lambda ns: Pair(*map(list, columns(samples(ns)))),
    "list of named tuples": lambda ns: [Pair(*sample) for sample in samples(ns)],
    "dataclass": lambda ns: Record(torch.zeros(len(ns), 7), torch.tensor(ns)),
    "dataclass of lists": lambda ns: Record(*map(list, columns(samples(ns)))),
    "list of dataclasses": lambda ns: [Record(*sample) for sample in samples(ns)],
    "images and dataclasses": lambda ns: list(
        columns([(image(n), Boxes(torch.zeros(n, 4))) for n in ns])
    ),
    "encoding": padded,
    "encoding without padding": encode,
    "tuple of encodings": lambda ns: (padded(ns), padded(ns)),
    "named tuple of encodings": lambda ns: Pair(padded(ns), padded(ns)),
}

each_collator = pytest.mark.parametrize("collate", COLLATORS.values(), ids=COLLATORS)
each_device = pytest.mark.parametrize("device", [ev.Device, LateDevice])


def batches_by(collate):
    return DataLoader(NUMBERS, batch_size=5, collate_fn=collate)


def layout(value, device=None):
    """The types at every level, and each tensor's shape and device."""
    if isinstance(value, torch.Tensor):
        return value.shape, device or value.device.type
    if isinstance(value, Record | Boxes):
        return type(value), layout(vars(value), device)
    if isinstance(value, dict | BatchEncoding):
        return type(value), {key: layout(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [layout(item, device) for item in value]
    return value


@each_device
@each_collator
def test_each_verb_gets_the_batch_as_it_is_and_counts_its_samples(collate, device):
    data, seen = list(batches_by(collate)), []

    def step(model, batch):
        seen.append(batch)
        return model.w * 0 + (2, 7, 10)[(len(seen) - 1) % 3]  # the mean of the batch's numbers

    trainer = quiet(step, device=device(), num_sanity_val_steps=0)
    assert trainer.fit(batches_by(collate)).metrics["train/loss_epoch"] == 5
    assert trainer.validate(batches_by(collate)) == {"val/loss": 5}
    assert layout(seen) == layout(data * 2)
    assert layout(trainer.predict(batches_by(collate), lambda model, batch: batch)) == layout(data)


@each_collator
def test_each_verb_moves_every_tensor_and_keeps_the_types(collate):
    class MovesBatchesOnly(ev.Device):  # a model on "meta" would have no loss to read
        move = ev.Device("meta").move

    data, seen = list(batches_by(collate)), []

    def step(model, batch):
        seen.append(batch)
        return model.w * 0

    trainer = quiet(step, device=MovesBatchesOnly())
    trainer.fit(data)
    trainer.validate(data)
    trainer.predict(data, step)
    assert layout(seen) == layout(data * 3, "meta")
    assert layout(data) == layout(data, "cpu")


def test_a_moved_encoding_still_knows_its_words():
    trainer = quiet(device=ev.Device("meta"))
    (words,) = trainer.predict([padded([1, 2])], lambda model, batch: batch.word_ids(0))
    assert words == [0, 1, None]


def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = BertConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes, **no_dropout)
    return BertForSequenceClassification(config)


def model_output(model, batch):
    return model(**batch, output_hidden_states=True)


@each_device
def test_a_model_output_serves_as_the_steps_result(device):
    data, outputs = batches_by(padded), []
    trainer = quiet(model_output, model=bert(), device=device())
    trainer.hook(ev.AfterTrainIter, ev.AfterValIter)(lambda e, run: outputs.append(run.outputs))
    trainer.fit(data)
    assert_same_bits(trainer.model, plain_loop(bert(), data, 1, sgd, model_output))
    whole = trainer.model(**padded(NUMBERS)).loss.item()
    assert trainer.validate(data) == {"val/loss": pytest.approx(whole)}
    assert [type(output) for output in outputs] == [SequenceClassifierOutput] * 6


@each_device
def test_predict_unpacks_an_encoding_and_returns_model_outputs(device):
    model = bert()
    outputs = quiet(model=model, device=device()).predict(batches_by(padded))
    assert [type(output) for output in outputs] == [SequenceClassifierOutput] * 3
    assert all(output.logits is output["logits"] is output[1] for output in outputs)
    logits = torch.cat([output.logits for output in outputs])
    torch.testing.assert_close(logits, model(**padded(NUMBERS)).logits)


@pytest.mark.parametrize(
    ("name", "inputs_of"),
    [
        ("list of dicts", lambda batch: batch),
        ("list of dataclasses", lambda batch: batch),
        ("tuple of tuples", lambda batch: batch[0]),
        ("list of tuples", lambda batch: batch[0]),
        ("list of lists", lambda batch: batch[0]),
        ("named tuple", lambda batch: batch.inputs),
        ("dataclass", lambda batch: batch),
    ],
)
def test_by_default_predict_gives_the_model_every_sample(name, inputs_of):
    data = list(batches_by(COLLATORS[name]))
    outputs = ev.Trainer(nn.Identity(), logger=False, journal=False, device="cpu").predict(data)
    assert layout(outputs) == layout([inputs_of(batch) for batch in data])


def test_predict_brings_back_whatever_can_move_itself():
    returned = [Instances("cuda"), pack_sequence([torch.zeros(2)]), Scale().to("meta")]
    ((instances, sequence, module),) = quiet().predict([0], lambda model, batch: returned)
    assert (instances.place, type(sequence), module.w.is_meta) == ("cpu", PackedSequence, True)
