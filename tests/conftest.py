import gc
import multiprocessing
import os
import signal
import sys
import threading

import pytest
import torch
from hypothesis import HealthCheck, settings
from kit import children

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # in a program, more would spin while other tests compute
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each program would compile evtrain anew
# A shell's background job ignores Ctrl-C, and so would the programs that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # a full collection of all that is imported would stop every thread for a second


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def own_folder_and_no_leaks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLAB_GPU", raising=False)
    torch.manual_seed(0)
    yield
    ours = [thread for thread in threading.enumerate() if thread.name.startswith("evtrain")]
    for thread in ours:  # an abandoned subscriber ends once its test has released it
        thread.join(5)
    assert [thread.name for thread in ours if thread.is_alive()] == []
    assert multiprocessing.active_children() == []
    assert children() == []
    assert "evtrain" not in type(sys.stdout).__module__
