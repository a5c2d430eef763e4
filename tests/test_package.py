"""What a user installs: the public names, the wheel, and the way to a missing extra."""

import inspect
import re
import shlex
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import anyio
import pytest
from kit import ROOT, cli, free_ports

import evtrain as ev

STAGES = "Run Train TrainEpoch TrainIter Update Val ValEpoch ValIter Test TestEpoch TestIter"
EXPORTS = """
    Trainer Result Settings Run Schedule Timing Device FSDP2 current_run log testing
    Event UnknownEvent CheckpointSaved CommandApplied DataReplayed MediaLogged MetricsLogged
    NonFiniteLoss Stalled SubscriberFailed Throughput parse_event publish replay
    Command Pause Resume Save ScaleLearningRate Stop Validate Outcome Ticket send
    Subscriber SubscriberStats Hook on EMA EarlyStopping Profiler Checkpoint load_weights
    MessageHub ProgressBar Tracker TensorBoardLogger CSVLogger MLflowLogger WandbLogger
    Histogram Image Text TensorRunningAccum CombinedDataset CombinedLoader CycleIterator
    LazyCall instantiate load_config save_config MonitorServer Connection RunStatus connect
    EvtrainError CheckpointError ConfigurationError JournalError MonitorError NonFiniteLossError
    RankError SubscriberError
"""
TESTING = "Harness Recorder scripted_run tiny_loaders tiny_model tiny_step tiny_trainer"


def test_the_export_lists():
    pairs = [when + stage for when in ("Before", "After") for stage in STAGES.split()]
    assert ev.__all__ == sorted(EXPORTS.split() + pairs)
    assert ev.testing.__all__ == TESTING.split()


def test_public_names_and_the_trainers_members_have_docstrings():
    members = [each for name, each in vars(ev.Trainer).items() if not name.startswith("_")]
    exports = [getattr(module, name) for module in (ev, ev.testing) for name in module.__all__]
    # A dataclass or a named tuple without one gets its signature.
    undocumented = [
        each
        for each in exports + members
        if not each.__doc__
        or (inspect.isclass(each) and each.__doc__.startswith(f"{each.__name__}("))
    ]
    assert undocumented == []


def test_the_wheel_has_every_file_of_the_package_and_its_entry_points():
    command = sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()
    subprocess.run(command, cwd=ROOT, check=True)
    with zipfile.ZipFile(f"evtrain-{ev.__version__}-py3-none-any.whl") as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
        entry_points = wheel.read(f"evtrain-{ev.__version__}.dist-info/entry_points.txt").decode()
    files = (path for path in (ROOT / "src/evtrain").rglob("*") if path.is_file())
    assert packed == {str(p.relative_to(ROOT / "src")) for p in files if p.suffix != ".pyc"}
    assert re.findall(r"evtrain = (.*)", entry_points) == [
        "evtrain.cli:app",
        "evtrain.testing.plugin",
    ]


def test_the_command_line_tells_its_version():
    assert cli("--version").stdout == f"evtrain {metadata.version('evtrain')}\n"


def ask_a_monitor():
    anyio.run(ev.connect(f"http://127.0.0.1:{free_ports(1)[0]}", token="x").status)


def advised(feature):
    with pytest.raises(ev.ConfigurationError, match="Run: ") as refusal:
        feature()
    command = shlex.split(str(refusal.value).partition("Run: ")[2])
    assert command[:4] == [sys.executable, "-m", "pip", "install"]
    return command[4:]


@pytest.mark.parametrize(
    ("extra", "module", "feature"),
    [
        ("monitor", "uvicorn", ev.MonitorServer),
        ("monitor", "httpx2", ask_a_monitor),
        ("mlflow", "mlflow", ev.MLflowLogger),
        ("wandb", "wandb", ev.WandbLogger),
        ("s3", "s3fs", lambda: ev.Checkpoint(directory="s3://bucket/job")),
    ],
)
def test_a_missing_extra_gives_a_command_that_names_its_libraries_and_not_evtrain(
    extra, module, feature, monkeypatch
):
    def names(requirements):
        return sorted(re.match(r"[\w-]+", each)[0] for each in requirements)

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    monkeypatch.setitem(sys.modules, module, None)
    assert names(advised(feature)) == names(project["optional-dependencies"][extra])


def test_run_from_its_source_it_names_the_missing_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr(sys, "path", [])  # where the installed packages' metadata is looked for
    assert advised(ev.WandbLogger) == ["wandb"]
