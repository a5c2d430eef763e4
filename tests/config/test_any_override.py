"""Whatever is typed as an override, it changes what it names or is refused clearly."""

import json
import sys
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

import evtrain as ev

JOB = """\
defaults: [{size: small}]
kept: [1, {a: 2}]
lr: 0.1
rate: ${lr}
open: ???
pair: !!python/tuple [1, [2]]
table: {1: one, true_: two}
model: {_target_: targets.Box, first: [1, 2], second: "${table}"}
"""


@pytest.fixture(autouse=True)
def job(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("size").mkdir()
    Path("size/small.yaml").write_text("width: 8\n")
    Path("job.yaml").write_text(JOB)


def joined(*words, size):
    return st.lists(st.sampled_from(words), min_size=1, max_size=size).map("".join)


keys = st.sampled_from(
    [
        *("lr", "rate", "open", "pair", "pair.0", "pair[1]", "pair.1.0", "table", "table.1"),
        *("size", "size.width", "model", "model.first", "model.first.0", "model.second", "new"),
        *("model._target_", "model._args_", "model._partial_", "model.second.1", "new.deep"),
    ]
)
odd_keys = st.builds(str.__add__, keys, joined(*".[]/@\0 0é", "-1", "x" * 300, ".a" * 600, size=3))
scalars = st.sampled_from(
    [
        *("1", "0x", "0b_", "._", "1e", "1_", "-.inf", "9" * 5000, "x" * 300, "null", "small", ""),
        *("???", "${lr}", "${rate}", "${model}", "${..}", "${no:1}", "${", "\\${", "\0", "\udce9"),
        *("!!int x", "!!int ''", "!!float ''", "!!bool x", "!!binary a", "!!timestamp x", "*a"),
        *("!!set {a}", "!!python/tuple 1", "!!python/name:a", "&a [*a]", "<<", "=", "_target_"),
    ]
)
values = st.recursive(
    scalars | st.text(max_size=4),
    lambda inner: st.one_of(
        st.builds("[{}]".format, inner),
        st.builds("{{{}: {}}}".format, inner, inner),
        st.builds("'{}'".format, inner),
    ),
    max_leaves=3,
)
overrides = st.builds("{}{}={}".format, st.sampled_from(["", "+", "~"]), keys | odd_keys, values)


@settings(max_examples=400)
@given(st.lists(overrides, min_size=1, max_size=2))
@example(["+new" + ".a" * 600 + "=1"])
@example(["size=" + "x" * 300])
@example(["lr=[!!bool maybe]"])
def test_overrides_leave_the_rest_alone_or_are_refused_with_the_files_name(texts):
    refusal = "job.yaml"
    try:
        config = ev.load_config("job.yaml", ["open=0", *texts])
        assert config.kept == [1, {"a": 2}]
        ev.save_config(config, "saved.yaml")
    except ev.ConfigurationError as error:
        refusal = str(error)
    assert "job.yaml" in refusal or "small.yaml" in refusal


texts = st.text(
    st.characters(categories=["L", "N", "P", "S", "Zs"], exclude_characters="$?\\"), max_size=5
)
plain_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=150)
@given(plain_values)
@example("\N{ROCKET}")
def test_a_value_written_as_json_arrives_as_it_is(value):
    config = ev.load_config("job.yaml", [f"lr={json.dumps(value, ensure_ascii=False)}"])
    assert repr(OmegaConf.to_container(config)["lr"]) == repr(value)
