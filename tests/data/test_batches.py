from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from kit import quiet
from torch.nn.utils.rnn import pack_sequence

import evtrain as ev

Pair = namedtuple("Pair", "name inputs")


@dataclass(frozen=True)
class Record:
    inputs: torch.Tensor


@pytest.mark.parametrize(
    "batch",
    [
        torch.zeros(3, 7),
        np.zeros((3, 7)),
        [torch.zeros(3, 7), torch.zeros(3)],
        (torch.tensor(1), torch.zeros(3)),
        {"epoch": 1, "nested": {"inputs": torch.zeros(3, 7)}},
        UserDict(inputs=torch.zeros(3)),
        Pair("x", torch.zeros(3)),
        Record(torch.zeros(3)),
        ["a", "b", "c"],
        [{"image": torch.zeros(5, 5)}] * 3,
        ([torch.zeros(5, 5)] * 3, [{"boxes": torch.zeros(9, 4)}] * 3),
        [{"inputs": torch.zeros(3)}, {"labels": torch.zeros(3)}],
        ([torch.zeros(5, 5)] * 3, [torch.zeros(5)] * 3),
        [(torch.zeros(5), 1)] * 3,
        {"ids": [[1, 2, 3, 4, 5]] * 3},
        {"a": [torch.zeros(3, 7), torch.zeros(3)], "b": [torch.zeros(3, 7), torch.zeros(3)]},
        range(3),
    ],
)
def test_the_batch_size_is_found_in_any_shape_of_batch(batch):
    trainer = quiet(val_step=lambda model, given: 0.0 if given is None else 4.0)
    assert trainer.test([None, batch]) == {"test/loss": 3}  # one 0 and three 4s


def test_batches_keep_their_shape_on_the_way_to_the_device():
    x, seen = torch.zeros(2), []
    batch = {
        "a": [x, "text"],
        "b": Pair(1, x),
        "c": Record(x),
        "d": UserDict(e=x),
        "f": pack_sequence([x]),
    }
    quiet(device=ev.Device("meta")).predict([batch], lambda model, moved: seen.append(moved))
    (moved,) = seen
    tensors = moved["a"][0], moved["b"].inputs, moved["c"].inputs, moved["d"]["e"], moved["f"].data
    assert all(tensor.is_meta for tensor in tensors)
    assert (moved["a"][1], type(moved["d"]), moved["f"].batch_sizes.is_cpu) == (
        "text",
        UserDict,
        True,
    )
    assert batch["a"][0] is batch["c"].inputs is batch["d"]["e"] is x
