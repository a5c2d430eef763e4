"""Whatever a manifest holds, a resume is right or is refused with nothing changed."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from damage import one_field_changed, spliced
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import adam, assert_same_bits, classify, files_in, loader, network, quiet

import evtrain as ev

MANIFEST = Path("run/checkpoints/step-00000002/manifest.json")


def trainer(seed=1):
    checkpoint = ev.Checkpoint("val/loss", keep=2)
    return quiet(classify, adam, network(seed), checkpoint=checkpoint, log_dir="run")


def fit(trainer, epochs=3, **options):
    trainer.fit(loader(4), loader(4), max_epochs=epochs, **options)
    return trainer.model


@pytest.fixture
def unbroken():
    """The final model. `saved` is its run after two of its three steps."""
    first = trainer(0)
    fit(first, 2)
    shutil.copytree("run", "saved")
    return fit(first)


def restore(manifest):
    shutil.rmtree("run")
    shutil.copytree("saved", "run")
    MANIFEST.write_bytes(manifest)


def original():
    return Path("saved", *MANIFEST.parts[1:]).read_bytes()


def sealed(fields):
    """With a checksum that holds, as docs/checkpoint-format.md has it."""
    text = json.dumps({**fields, "sha256": ""}, sort_keys=True, separators=(",", ":"))
    return json.dumps({**fields, "sha256": hashlib.sha256(text.encode()).hexdigest()}).encode()


def resume(manifest, source):
    """The final model, or else the reason for a refusal."""
    restore(manifest)
    victim, files = trainer(), files_in("run")
    try:
        return fit(victim, resume=source), ""
    except ev.CheckpointError as error:
        reason = str(error)
    assert MANIFEST.parent.name in reason
    assert files_in("run") == files
    assert_same_bits(victim.model, network(1))
    return None, reason


def test_auto_gets_past_any_damage_to_the_same_weights(unbroken):
    changed = one_field_changed(json.loads(original())).map(lambda x: json.dumps(x).encode())

    @settings(max_examples=50)
    @given(spliced(original()) | changed | st.binary(max_size=8))
    def check(manifest):
        model, reason = resume(manifest, "auto")
        if model is None:
            assert "newer format version" in reason
        else:
            assert_same_bits(model, unbroken)

    check()


def test_a_manifest_from_another_program_resumes_or_is_refused_for_its_real_fault(unbroken):
    @settings(max_examples=150)
    @given(one_field_changed(json.loads(original())))
    def check(fields):
        model, reason = resume(sealed(fields), MANIFEST.parent)
        assert "manifest.json does not match its checksum" not in reason
        if model is not None:
            assert_same_bits(model, unbroken)

    check()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"step": "two"}, "step: Input should be a valid integer"),
        ({"seq": -1}, "seq: Input should be greater than or equal to 0"),
        ({"world_size": 0}, "world_size: Input should be greater than 0"),
        ({"files": {}}, "does not list model.pt and state.pt"),
        ({"files": {"../model.pt": {"bytes": 1, "sha256": ""}}}, "lists '../model.pt'"),
    ],
)
def test_a_wrong_field_is_named(unbroken, change, complaint):
    _, reason = resume(sealed(json.loads(original()) | change), MANIFEST.parent)
    assert complaint in reason
