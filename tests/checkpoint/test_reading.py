"""The format, and checkpoints that are damaged, foreign, newer or for something else."""

import copy
import json
import shutil
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import ROOT, adam, classify, curve, files_in, loader, network, ones, quiet, run_script, sgd
from torch import nn
from version_1 import trainer_and_data

import evtrain as ev

FIXTURE = ROOT / "tests/fixtures/version-1/step-00000006"


def trainer(model=None, optimizer=adam, **options):
    options = {"checkpoint": ev.Checkpoint(keep=2), "log_dir": "run", "max_epochs": 3, **options}
    return quiet(classify, optimizer, model or network(1), **options)


@pytest.fixture
def newest():
    return trainer(network()).fit(loader(), max_epochs=2).checkpoint


def assert_refused(victim, path, message):
    weights, files = copy.deepcopy(victim.model.state_dict()), files_in(".")
    with pytest.raises(ev.CheckpointError, match=message):
        victim.fit(loader(), resume=path)
    torch.testing.assert_close(victim.model.state_dict(), weights, rtol=0, atol=0)
    assert files_in(".") == files


def flip(path, offset=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset % len(data)] ^= 1
    path.write_bytes(data)


def rewrite(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


DAMAGE = {
    "model.pt does not match its checksum": lambda path: flip(path / "model.pt"),
    "state.pt does not match its checksum": lambda path: flip(path / "state.pt"),
    "state.pt is truncated": lambda path: (path / "state.pt").write_bytes(b"PK"),
    "model.pt is missing": lambda path: (path / "model.pt").unlink(),
    "manifest.json is missing": lambda path: (path / "manifest.json").unlink(),
    "manifest.json is not JSON": lambda path: (path / "manifest.json").write_text("[" * 10**5),
    "manifest.json is larger": lambda path: (path / "manifest.json").write_text(" " * 17_000_000),
    "manifest.json does not match": lambda path: rewrite(path / "manifest.json", b": 10", b": 11"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_and_auto_falls_back(newest, message, caplog):
    expected = trainer(log_dir="other")
    expected.fit(loader(), resume=newest)
    DAMAGE[message](newest)
    damaged = files_in(newest)
    assert_refused(trainer(), newest, f"step-00000010 is damaged: {message}")
    resumed = trainer()
    resumed.fit(loader(), resume="auto")
    assert torch.equal(resumed.model[0].weight, expected.model[0].weight)
    assert message in caplog.text
    assert "Falling back to step-00000005" in caplog.text
    assert files_in("run/checkpoints/set-aside/step-00000010") == damaged


def test_auto_does_not_start_afresh_over_a_run_that_is_all_damaged(newest):
    for path in newest.parent.iterdir():
        flip(path / "model.pt")
    assert_refused(trainer(), "auto", "no earlier one")


def test_no_flipped_byte_changes_what_is_loaded(newest):
    @given(st.sampled_from(["manifest.json", "model.pt", "state.pt"]), st.integers(0, 10**5))
    @settings(max_examples=150)
    def check(name, offset):
        flip(newest / name, offset)
        try:
            with pytest.raises(ev.CheckpointError):
                trainer(checkpoint=False).fit(loader(), resume=newest)
        finally:
            flip(newest / name, offset)

    check()


def test_a_manifest_saved_by_a_windows_editor_is_whole(newest):
    manifest = newest / "manifest.json"
    manifest.write_bytes(b"\xef\xbb\xbf" + manifest.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert trainer().fit(loader(), resume=newest).step == 15


@pytest.mark.parametrize("resume", ["auto", "run/checkpoints/step-00000010"])
def test_a_newer_format_is_refused_and_not_skipped(newest, resume):
    rewrite(newest / "manifest.json", b'"format_version": 1', b'"format_version": 2')
    assert_refused(trainer(), resume, "newer format version 2.*Upgrade")


def test_foreign_files_are_refused(newest):
    for name, text in (("web/manifest.json", '{"name": "app"}'), ("hub/config.json", "{}")):
        Path(name).parent.mkdir()
        Path(name).write_text(text)
    torch.save(network().state_dict(), "last.ckpt")
    for path in ("web", "hub", "last.ckpt"):
        assert_refused(trainer(), path, f"{path} is not an evtrain checkpoint")
    assert_refused(trainer(), newest / "model.pt", "A checkpoint is a folder")


def changed(index, module):
    model = network(1)
    model[index] = module
    return model


def with_longer_buffer():
    model = network(1)
    model[1].running_var = torch.ones(9)
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: changed(4, nn.Linear(8, 5)), r"4.weight is \(3, 8\) there and \(5, 8\) here"),
        (lambda: changed(2, nn.PReLU()), "it lacks 2.weight"),
        (lambda: changed(4, nn.ReLU()), "it has 4.weight, 4.bias"),
        (with_longer_buffer, "size mismatch for 1.running_var"),
    ],
)
def test_another_models_checkpoint_changes_nothing(newest, model, message):
    made = model()
    optimizer = adam(made)
    victim = trainer(made, optimizer)
    assert_refused(victim, "auto", f"(?s)is for another model.*{message}")
    with pytest.raises(ev.CheckpointError, match=message):
        victim.load(newest)
    assert (len(optimizer.state), made[1].num_batches_tracked) == (0, 0)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (sgd, "Adam there and SGD here"),
        (lambda model: adam(model[:2]), "only one of them has 4.bias, 4.weight"),
        ({"main": adam}, "has the optimizers"),
    ],
)
def test_another_optimizers_checkpoint_changes_nothing(newest, optimizer, message):
    victim = trainer(optimizer=optimizer)
    assert_refused(victim, "auto", f'{message}.*resume_without="optimizer"')
    assert victim.fit(loader(), resume="auto", resume_without="optimizer").step == 15


class Keeper(ev.Hook):
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return {"kept": self.state}

    def load_state_dict(self, state):
        if repr(state["kept"]) == "'poison'":
            raise KeyError("version")
        self.state = state["kept"]


def test_a_hook_that_refuses_its_state_undoes_the_others():
    trainer(hooks=[Keeper("saved"), Keeper("poison")]).fit(loader(), max_epochs=1)
    first = Keeper("fresh")
    victim = trainer(hooks=[first, Keeper()])
    assert_refused(victim, "auto", "Keeper#2 refuses its state.*KeyError")
    victim.fit(loader(), resume="auto", resume_without="hooks")
    assert first.state == "fresh"


LEAVES = st.one_of(
    st.none(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    st.builds(Path, st.sampled_from(["a/b", "ü"])),
    st.builds(np.arange, st.integers(0, 3), dtype=st.sampled_from(["uint32", "float16", ">i2"])),
    st.builds(torch.ones, st.integers(0, 2), dtype=st.sampled_from([torch.bool, torch.bfloat16])),
    st.sampled_from([{1}, Counter("aab"), range(3), np.array("text"), np.eye(2).T, torch.int8]),
)


def containers(items):
    mappings = st.dictionaries(st.text() | st.integers() | st.tuples(st.integers()), items)
    return st.one_of(
        st.lists(items),
        st.tuples(items, items),
        st.builds(namedtuple("Pair", "left right"), items, items),
        st.builds(deque, st.lists(items), st.integers(1, 5)),
        mappings,
        mappings.map(OrderedDict),
        mappings.map(lambda mapping: defaultdict(list, mapping)),
    )


@given(st.recursive(LEAVES, containers, max_leaves=8))
@settings(max_examples=60)
def test_a_hooks_state_comes_back_as_it_was(state):
    path, hook = quiet(hooks=[Keeper(state)], checkpoint=True).fit(ones(1)).checkpoint, Keeper()
    quiet(hooks=[hook]).fit(ones(1), resume=path)
    assert repr(hook.state) == repr(copy.deepcopy(state))


def test_state_that_could_not_be_loaded_is_refused_after_one_step():
    victim = quiet(hooks=[Keeper([threading.Lock()])], checkpoint=True)
    with pytest.raises(ev.CheckpointError, match=r"\['Keeper'\]\['kept'\]\[0\] is a lock"):
        victim.fit(ones(100))
    assert victim.result.step == 1


def test_version_1_loads_without_evtrain():
    out, _ = run_script(f"""
        import pathlib, sys, torch

        for path in sorted(pathlib.Path({str(FIXTURE)!r}).glob("*.pt")):
            print(path.name, len(torch.load(path, weights_only=True)) > 0)
        print("evtrain" in sys.modules)
    """)
    assert out.splitlines() == ["model.pt True", "state.pt True", "trained.pt True", "False"]


def test_version_1_resumes_to_where_its_unbroken_run_ended():
    shutil.copytree(FIXTURE, "run/checkpoints/step-00000006")
    resumed, train, val = trainer_and_data(seed=1, log_dir="run")
    result = resumed.fit(train, val, resume="auto")
    expected = json.loads((FIXTURE.parent / "end.json").read_text())
    # Not bit for bit: another processor or torch may round otherwise.
    assert result.metrics == pytest.approx(expected["metrics"], rel=1e-4)
    for name, value in ev.load_weights(result.checkpoint).items():
        assert value.flatten().tolist() == pytest.approx(expected["weights"][name], abs=1e-4)


def test_validating_loaded_weights_leaves_the_curves_in_order():
    checkpoint = ev.Checkpoint(monitor="val/loss", mode="max")
    trainer = quiet(logger=True, checkpoint=checkpoint, log_dir="first", max_epochs=3)
    trainer.fit(ones(2), ones(1))
    best = trainer.load("best")
    assert trainer.validate(ones(1)) == {"val/loss": -2}
    assert curve("first", "val/loss") == [(2, -2), (4, -4), (6, -6)]
    tuner = quiet(logger=True, checkpoint=True, log_dir="second")
    tuner.load(best)
    tuner.validate(ones(1))
    tuner.fit(ones(1), ones(1))
    assert curve("second", "val/loss") == [(0, -2), (1, -3)]


class Lookup(nn.Identity):
    table = torch.arange(4.0)

    def get_extra_state(self):
        return {"table": self.table}

    def set_extra_state(self, state):
        self.table = state["table"]


class Assigns(nn.Identity):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.ones(4))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.table.data = state.get(f"{prefix}table", self.table.data)


@pytest.mark.parametrize("layer", [nn.Identity, Lookup, Assigns])
def test_nothing_that_was_loaded_holds_the_checkpoints_files(layer):
    def make():
        return trainer(nn.Sequential(network(), layer()), hooks=[ev.EMA(0.5)])

    path = make().fit(loader(), max_epochs=1).checkpoint
    resumed, loaded, weights = make(), make(), ev.load_weights(path)
    loaded.load(path)
    resumed.fit(loader(), resume=path)
    assert str(path.parent) not in Path("/proc/self/maps").read_text()
    torch.testing.assert_close(loaded.model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_buffer_that_cannot_be_deep_copied_is_loaded():
    def make(scale):
        model = network()
        model.register_buffer("graph", (scale * torch.eye(3)).to_sparse_csr())
        return trainer(model, max_epochs=1)

    loaded = make(1)
    loaded.load(make(2).fit(loader()).checkpoint)
    assert loaded.model.graph.values().tolist() == [2, 2, 2]
