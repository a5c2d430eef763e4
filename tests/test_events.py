import json
import math
import pickle

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import batches, ones, quiet, record, run_script

import evtrain as ev

EXPORTED = [getattr(ev, name) for name in ev.__all__]
EVENTS = [each for each in EXPORTED if isinstance(each, type) and issubclass(each, ev.Event)]


def strict_json(text):
    return json.loads(text, parse_constant=lambda constant: pytest.fail(f"bare {constant}"))


@pytest.mark.parametrize("cls", EVENTS)
def test_every_event_has_defaults_a_schema_and_a_round_trip(cls):
    event = cls(seq=3, step=2)
    text = event.model_dump_json()
    for form in (text, text.encode(), strict_json(text)):
        parsed = ev.parse_event(form)
        assert (type(parsed), parsed.model_dump_json()) == (cls, text)
    assert pickle.loads(pickle.dumps(event)).model_dump_json() == text
    for mode in ("validation", "serialization"):
        properties = cls.model_json_schema(mode=mode)["properties"]
        assert properties.keys() >= {"type", "seq", "time", "rank", "epoch", "iter", "step"}
        assert properties["type"].get("const") == (None if cls is ev.UnknownEvent else event.type)


def test_type_is_the_snake_case_name():
    class GPUTooHot(ev.Event):
        celsius: float = 0

    assert ev.BeforeTrainIter().type == "before_train_iter"
    assert ev.ScaleLearningRate(factor=2).type == "scale_learning_rate"
    assert ev.parse_event('{"type": "gpu_too_hot", "celsius": 99}') == GPUTooHot(celsius=99)
    assert math.isnan(ev.parse_event(GPUTooHot(celsius=math.nan).model_dump_json()).celsius)


@given(st.dictionaries(st.text(), st.floats()))
def test_metrics_round_trip_through_strict_json(metrics):
    event = ev.AfterTrainIter(metrics=metrics)
    in_union = pydantic.TypeAdapter(ev.AfterRun | ev.AfterTrainIter).dump_json(event)
    for text in (event.model_dump_json(), in_union):
        assert repr(dict(ev.parse_event(strict_json(text)).metrics)) == repr(metrics)


def test_media_and_commands_round_trip():
    image = ev.MediaLogged(kind="image", png=bytes(range(256)))
    applied = ev.CommandApplied(command=ev.ScaleLearningRate(factor=0.5))
    for event in (image, applied):
        assert ev.parse_event(event.model_dump_json()) == event
        assert ev.parse_event(json.loads(event.model_dump_json())) == event


def test_events_cannot_be_changed():
    source = {"a": 1.0}
    event = ev.AfterTrainIter(metrics=source)
    source["a"] = 2.0
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        event.step = 1
    with pytest.raises(TypeError):
        event.metrics["a"] = 3.0
    assert event.metrics == {"a": 1.0}


def test_a_real_runs_events_round_trip():
    trainer = quiet(hparams={"lr": 0.1})
    seen = record(trainer)
    trainer.fit(batches(1, 2), ones(1))
    assert [ev.parse_event(event.model_dump_json()) for event in seen] == seen


def test_unknown_and_taken_types_are_refused():
    with pytest.raises(ev.ConfigurationError, match="Did you mean 'after_run'"):
        ev.parse_event('{"type": "after_runs"}')
    with pytest.raises(ev.ConfigurationError, match="no event of type None"):
        ev.parse_event("[]")
    with pytest.raises(ev.ConfigurationError, match="built-in"):
        type("AfterRun", (ev.Event,), {"__module__": __name__})


def test_observers_load_without_torch():
    out, _ = run_script("""
        import sys
        import evtrain as ev
        ev.AfterRun, ev.Stop, ev.Subscriber, ev.MessageHub, ev.ProgressBar, ev.send
        ev.TensorBoardLogger(".").log_metrics({"a": 1})
        print("torch" in sys.modules)
    """)
    assert out == "False\n"
