import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import evtrain as ev


def statistics(accum):
    return accum.last(), accum.mean(), accum.min(), accum.max()


@given(st.integers(1, 5), st.lists(st.integers(-9, 9), min_size=1, max_size=12))
def test_statistics_cover_the_last_values(window, values):
    accum = ev.TensorRunningAccum(window)
    for value in values:
        accum.append(torch.tensor(value))
    recent = values[-window:]
    expected = recent[-1], sum(recent) / len(recent), min(recent), max(recent)
    assert [each.item() for each in statistics(accum)] == pytest.approx(expected)


def test_reset_makes_it_new_and_keeps_the_window():
    accum = ev.TensorRunningAccum(2)
    assert statistics(accum) == (None,) * 4
    for value in (1.5, torch.ones(1, requires_grad=True), 3):
        accum.append(value)
    last, copy = accum.last(), ev.TensorRunningAccum(9)
    copy.load_state_dict(accum.state_dict())
    assert (accum.rotated, accum.mean().requires_grad, copy.mean()) == (True, False, 2)
    accum.reset()
    assert (accum.memory, accum.current_idx, accum.last_idx, accum.rotated) == (
        None,
        0,
        None,
        False,
    )
    assert (accum.window_length, statistics(accum), last) == (2, (None,) * 4, 3)


def test_it_stays_on_the_device_and_reads_nothing():
    accum = ev.TensorRunningAccum(3)
    for _ in range(4):
        accum.append(torch.ones((), device="meta"))  # which has no values to read
    assert {each.device.type for each in statistics(accum)} == {"meta"}


def test_mistakes_are_named():
    with pytest.raises(ev.ConfigurationError, match="1 or more"):
        ev.TensorRunningAccum(0)
    accum = ev.TensorRunningAccum(2)
    accum.append(torch.ones(3))
    with pytest.raises(ev.ConfigurationError, match=r"shape \(3,\), and was given \(\)"):
        accum.append(1.0)
