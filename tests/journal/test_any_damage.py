"""Whatever has happened to a journal's files, it is read or the damage is named."""

import gzip
import json
import re
import shutil
from pathlib import Path

import pytest
from damage import one_field_changed, spliced
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import ones, quiet, steps_in
from typer.testing import CliRunner

import evtrain as ev
from evtrain.cli import app

ARCHIVE, NEWEST = Path("run/journal/000001.jsonl.gz"), Path("run/journal/000002.jsonl")


def journaled():
    return quiet(journal=True, log_dir="run")


@pytest.fixture
def whole():
    """The files of two fits."""
    trainer = journaled()
    trainer.fit(ones(2))
    trainer.fit(ones(2), max_epochs=2)
    return {path: path.read_bytes() for path in (ARCHIVE, NEWEST)}


def lay_out(files):
    shutil.rmtree(NEWEST.parent)
    NEWEST.parent.mkdir()
    for path, data in files.items():
        path.write_bytes(data)


def damaged(line):
    fields = one_field_changed(json.loads(line))
    return spliced(line) | fields.map(lambda each: json.dumps(each).encode())


def attempt(action):
    """What it returns, or `None` if it is refused with the file's name."""
    try:
        return action()
    except ev.JournalError as error:
        refusal = str(error)
    assert re.search(r"00000[12]\.jsonl", refusal)
    return None


def read_in_every_way():
    events = attempt(lambda: list(ev.replay("run")))
    attempt(lambda: ev.replay("run", since=3).feed(ev.MessageHub()))
    listed = CliRunner().invoke(app, ["runs", "run", "--json"], catch_exceptions=False)
    assert listed.exit_code == 0
    return events


def test_a_damaged_line_is_named_or_costs_no_other_event(whole):
    lay_out(whole)
    expected = list(ev.replay("run"))
    texts = {ARCHIVE: gzip.decompress(whole[ARCHIVE]), NEWEST: whole[NEWEST]}
    places = [(path, n) for path, text in texts.items() for n in range(text.count(b"\n"))]

    @settings(max_examples=250)
    @given(st.sampled_from(places), st.data())
    def check(place, data):
        path, number = place
        lines = texts[path].split(b"\n")
        seq = json.loads(lines[number]).get("seq")
        lines[number] = data.draw(damaged(lines[number]))
        text = b"\n".join(lines)
        lay_out(whole | {path: gzip.compress(text) if path == ARCHIVE else text})
        # Nothing can tell a changed header from one that rolls training back.
        if (events := read_in_every_way()) is not None and number:
            assert [each for each in expected if each not in events and each.seq != seq] == []

    check()


def test_a_damaged_archive_is_named_or_reads_as_before(whole):
    expected = list(ev.replay("run"))

    @settings(max_examples=60)
    @given(spliced(whole[ARCHIVE]))
    def check(archive):
        lay_out(whole | {ARCHIVE: archive})
        assert read_in_every_way() in (None, expected)

    check()


def test_a_fit_on_a_damaged_end_is_refused_or_can_be_read(whole):
    *earlier, last = whole[NEWEST].splitlines(keepends=True)

    @settings(max_examples=50)
    @given(damaged(last.strip()), st.sampled_from([b"", b"\n"]))
    def check(line, end):
        lay_out(whole | {NEWEST: b"".join(earlier) + line + end})
        was_readable = attempt(lambda: list(ev.replay("run"))) is not None
        if attempt(lambda: journaled().fit(ones(3))) and was_readable:
            assert steps_in(ev.replay("run"))[-3:] == [1, 2, 3]

    check()


@pytest.mark.parametrize("name", ["0000003.jsonl", "\u0663" * 6 + ".jsonl", "a\n000003.jsonl"])
def test_a_file_that_only_looks_like_a_segment_is_ignored(whole, name):
    NEWEST.with_name(name).write_text("notes")
    assert steps_in(ev.replay("run")) == [1, 2, 3, 4]


def test_a_fit_names_a_segment_that_it_cannot_read(whole):
    NEWEST.with_name("000003.jsonl").mkdir()
    with pytest.raises(ev.JournalError, match=r"Is a directory.*000003.*journal=False"):
        journaled().fit(ones(1))


def test_what_could_not_be_written_does_not_end_up_in_another_trainers_segment():
    Path("run").mkdir()
    NEWEST.parent.touch()  # as on a read-only disk, not even the file can be made
    first = journaled()
    assert first.fit(ones(2)).subscribers["Journal"].error
    NEWEST.parent.unlink()
    journaled().fit(ones(3))
    first.test(ones(1))
    assert steps_in(ev.replay("run")) == [1, 2, 3]
    assert [event.verb for event in ev.replay("run", ev.BeforeRun)] == ["fit", "test"]
