"""The pytest plugin. pytest loads it in every project, so fixtures import what they need."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from evtrain import testing

if TYPE_CHECKING:
    from evtrain.trainer import Trainer


@pytest.fixture
def harness() -> Iterator["testing.Harness"]:
    """An `ev.testing.Harness`. A handler's error that no drain has raised fails the test."""
    made = testing.Harness()
    yield made
    made.close()


@pytest.fixture
def recorder() -> "testing.Recorder":
    """An `ev.testing.Recorder`. The `tiny_trainer` fixture has it subscribed."""
    return testing.Recorder()


@pytest.fixture
def tiny_trainer(recorder: "testing.Recorder", tmp_path: Path) -> "Trainer":
    """A trainer of `ev.testing.tiny_model()`, with its run's folder under `tmp_path`."""
    return testing.tiny_trainer(subscribers=[recorder], default_root_dir=tmp_path)


@pytest.fixture
def tiny_loaders() -> tuple[Any, Any]:
    """Eight training and two validation batches for it."""
    return testing.tiny_loaders()
