"""Batches that are fetched whole are exactly those of the loader itself."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import quiet
from torch.utils.data import DataLoader, Subset, TensorDataset

FIELDS = {
    "numbers": torch.arange(9.0),
    "flags": torch.arange(9) % 2 == 0,
    "images": torch.arange(9 * 12, dtype=torch.uint8).view(9, 3, 2, 2),
    "channels last": torch.arange(9 * 12.0).view(9, 3, 2, 2).to(memory_format=torch.channels_last),
    "transposed": torch.arange(18).view(2, 9).T,
    "nothing": torch.empty(9, 0),
}


def layouts(batches):
    return [[(type(batch), x.dtype, x.stride(), x.tolist()) for x in batch] for batch in batches]


@pytest.fixture(params=["fit", "validate"])
def read(request):
    def batches_of(data):
        seen = []

        def step(model, batch):
            seen.append(batch)
            return model.w * 1

        getattr(quiet(step), request.param)(data)
        return seen

    return batches_of


@given(
    st.lists(st.sampled_from(list(FIELDS)), min_size=1, max_size=3),
    st.lists(st.lists(st.integers(-9, 8), min_size=1, max_size=4), min_size=1, max_size=3),
    st.sampled_from([None, range(8, -1, -1), torch.arange(9).flip(0), [3, -1] * 5]),
)
def test_any_fields_indices_and_subset(read, fields, indices, subset):
    dataset = TensorDataset(*(FIELDS[name] for name in fields))
    data = DataLoader(dataset if subset is None else Subset(dataset, subset), batch_sampler=indices)
    assert layouts(read(data)) == layouts(data)


def test_a_batch_is_a_copy_and_no_sample_is_read(read, monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", None)
    values = torch.arange(4.0)
    [[batch]] = read(DataLoader(TensorDataset(values), 4))
    assert (batch.add_(1).tolist(), values.tolist()) == ([1, 2, 3, 4], [0, 1, 2, 3])


def test_a_subclass_a_collate_function_and_a_bad_index_go_the_ordinary_way(read):
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return (self.tensors[0][index] * 2,)

    assert read(DataLoader(Doubled(torch.ones(2)), 2))[0][0].tolist() == [2, 2]
    assert read(DataLoader(TensorDataset(torch.ones(2)), 2, collate_fn=len)) == [2]
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        read(DataLoader(TensorDataset(torch.ones(2)), sampler=[5]))


def test_a_shuffle_is_the_loaders_own(read):
    data = DataLoader(TensorDataset(torch.arange(20)), 3, shuffle=True)
    torch.manual_seed(3)
    expected = layouts(data)
    torch.manual_seed(3)
    assert layouts(read(data)) == expected
