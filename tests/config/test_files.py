import functools
import math
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kit import run_script
from omegaconf import OmegaConf
from targets import Box, Colour, Point, Shape, echo

import evtrain as ev

L = ev.LazyCall


@pytest.fixture(autouse=True)
def own_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(textwrap.dedent(text), "utf-8")
    return path


def plain(path, *overrides):
    return OmegaConf.to_container(ev.load_config(path, overrides), resolve=True)


JOB = """\
# A comment, café
lr: 1e-3
name: Zoë
model: {_target_: targets.Box, first: 1, label: "${name}"}
optimizer:
  _target_: targets.Box
  first: ${model}
  second: ["${lr}", 0.9]  # another
"""


@pytest.mark.parametrize("prefix", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
@pytest.mark.parametrize("suffix", [".yaml", ".YML", ".py"])
def test_a_file_as_people_save_it(prefix, line_end, suffix):
    source = JOB if suffix != ".py" else '# café\nlr = 1e-3\nname = "Zoë"\n'
    path = Path(write(f"my configs v1.2/día one{suffix}", ""))
    path.write_bytes(prefix + source.encode().replace(b"\n", line_end))
    config = ev.load_config(path)
    assert (config.lr, config.name) == (0.001, "Zoë")


def test_an_override_reaches_everything_that_refers_to_it():
    overrides = "lr=2e-4", "optimizer.first.first=5", "name=b", "optimizer.second[1]=0.5"
    built = ev.instantiate(ev.load_config(write("job.yaml", JOB), overrides))
    assert (built.optimizer.second, built.optimizer.first) == ([0.0002, 0.5], built.model)
    assert (built.model.first, built.model.label) == (5, "b")


def test_overrides_add_remove_and_merge():
    path = write("job.yaml", JOB)
    assert plain(path, "+extra.deep=1")["extra"] == {"deep": 1}
    assert plain(path, "model.second=2")["model"]["second"] == 2  # an argument that Box names
    assert "label" not in plain(path, "~model.label")["model"]
    assert plain(path, "model={first: 3}")["model"]["label"] == "Zoë"
    assert plain(path, "model={_target_: builtins.int}")["model"] == {"_target_": "builtins.int"}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[
            ("1e-3", 0.001),
            ("3", 3),
            ("-2.5", -2.5),
            ("true", True),
            ("null", None),
            ("None", None),
        ],
        *[("010", "010"), ("12e345", "12e345"), ("no", "no"), ("", ""), ("'7'", "7")],
        *[("a=b", "a=b"), ("a: b #c", "a: b #c"), ("16:9", "16:9"), ("é ü", "é ü"), ("*x", "*x")],
        *[("[1, 1e-2]", [1, 0.01]), ("2024-01-02", "2024-01-02"), ("${lr}", 0.001), ("-", "-")],
    ],
)
def test_an_overrides_value(text, value):
    actual = plain(write("job.yaml", JOB), f"name={text}")["name"]
    assert (actual, type(actual)) == (value, type(value))


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("optimiser.lr=1", "optimiser.lr.*Did you mean 'optimizer'"),
        ("model.frist=1", "model.frist.*Did you mean 'first'"),
        ("lr", "'lr' is not of the form key=value"),
        ("=1", "not of the form key=value"),
        ("lr.deep=1", "lr is a single value"),
        ("optimizer.second.2=1", "There is no key '2'"),
        ("~nothing", "There is no key 'nothing'"),
        ("lr=[1,", "override of lr"),
        ("lr=${", "cannot override lr"),
    ],
)
def test_a_bad_override_names_the_file_and_the_key(override, complaint):
    with pytest.raises(ev.ConfigurationError, match=rf"job\.yaml: .*{complaint}"):
        ev.load_config(write("job.yaml", JOB), [override])


@given(st.text("lrname.[]0=+~${} '\"-:", max_size=12))
def test_any_override_works_or_is_refused_clearly(text):
    try:
        assert "model" in ev.load_config(write("job.yaml", JOB), [text])
    except ev.ConfigurationError as error:
        assert "job.yaml" in str(error)  # noqa: PT017


def test_hydras_defaults():
    write("conf/base.yaml", "seed: 1\nmodel: {depth: 9}\n")
    write("conf/model/small.yaml", "width: 8\ndepth: 2\n")
    write("conf/model/large.yaml", "defaults: [small, {head: linear}]\nwidth: 64\n")
    write("conf/model/head/linear.yaml", "classes: 10\n")
    write("conf/loader/fast.yaml", "workers: 4\n")
    write(
        "conf/experiment/big.yaml",
        "# @package _global_\ndefaults:\n  - override /model: large\nseed: 7\n",
    )
    main = write(
        "conf/main.yaml",
        """
        defaults:
          - base
          - model: small
          - loader@data.train: fast
          - optional local: mine
          - override hydra/job_logging: colorlog
          - _self_
          - experiment: null
        model: {depth: 3}
        hydra: {run: {dir: "${now:%H}"}}
        """,
    )
    small = {"seed": 1, "model": {"width": 8, "depth": 3}, "data": {"train": {"workers": 4}}}
    large = small | {"model": {"width": 64, "depth": 3, "head": {"classes": 10}}}
    assert (plain(main), plain(main, "model=large")) == (small, large)
    assert plain(main, "experiment=big") == plain(main, "+experiment=big") == large | {"seed": 7}
    assert plain(main, "experiment=big", "model=small") == small | {"seed": 7}
    for override, meant in (("model=lage", "large"), ("+experiment=bigg", "big")):
        with pytest.raises(ev.ConfigurationError, match=rf"main\.yaml.*Did you mean '{meant}'"):
            plain(main, override)
    assert plain(main, "model={depth: 4}")["model"] == {"width": 8, "depth": 4}
    later = write("conf/more/later.yaml", "defaults: [../main, {override model: large}]")
    assert (plain(later), plain(later, "model=small")) == (large, small)
    with pytest.raises(ev.ConfigurationError, match="no group 'modle' to override"):
        plain(write("conf/typo.yaml", "defaults: [main, {override modle: large}]"))
    assert plain(write("conf/more/next.yaml", "defaults: [../main]\nseed: 2")) == small | {
        "seed": 2
    }


def test_python_files_build_on_each_other_as_in_detectron2():
    write(
        "configs/common/models.py",
        """
        from evtrain import LazyCall as L
        from targets import Box

        def double(x):
            return 2 * x

        model = L(Box)(first=L(double)(x=1))
        optimizer = L(Box)(first=model)
        """,
    )
    write("configs/jobs/wide.py", "from ..common.models import model, optimizer\nmodel.first.x = 5")
    write("configs/plain.yaml", "defaults: [common/models@_global_]\nmodel: {label: yaml}")
    wide = ev.instantiate(ev.load_config("configs/jobs/wide.py", ["model.second=3"]))
    assert (wide.model.first, wide.model.second, wide.optimizer.first) == (10, 3, wide.model)
    base = ev.instantiate(ev.load_config("configs/plain.yaml"))  # untouched by the other's edit
    assert (base.model.first, base.optimizer.first.label) == (2, "yaml")
    assert not list(Path().rglob("*.pyc"))

    ev.save_config(ev.load_config("configs/jobs/wide.py"), "saved.yaml")
    out, _ = run_script("""
        import evtrain as ev
        built = ev.instantiate(saved := ev.load_config("saved.yaml"))
        print(built.model.first, built.optimizer.first is built.model)
        print(saved == ev.load_config("configs/jobs/wide.py"))
    """)
    assert out == "10 True\nTrue\n"


def test_objects_arrive_as_themselves_after_saving_also_in_a_new_process():
    things = {
        "records": [Point(1, 2), Shape(3, Point(4)), Shape],
        "named": [torch.float16, torch.relu, torch.optim.AdamW, Colour.RED, Box.empty, len],
        "values": [(1, (2,)), {3}, range(2), Path("a b"), torch.device("cpu"), b"\0", -math.inf],
        "tensors": [torch.tensor([0.5, 2]).double(), torch.tensor(3)],
        "texts": ["1e-3", "010", "no", "null", "é\n", r"\${not.a.key}"],
        "numbers": {1: 1e-8, 2: 10**20},
    }
    config = L(echo)(**things, later=functools.partial(max, 1, key=abs))
    ev.save_config(config, "saved.yaml")
    built = ev.instantiate(ev.load_config("saved.yaml"))[1]
    assert built.pop("later")(-2) == -2
    assert repr(built) == repr(things).replace(r"\\$", "$")
    assert "torch.optim.AdamW" in Path("saved.yaml").read_text()
    run_script("""
        import evtrain as ev
        ev.save_config(ev.load_config("saved.yaml"), "again.yaml")
    """)
    assert ev.load_config("again.yaml") == ev.load_config("saved.yaml")


plain_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text("a1e.:-#' \né"),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("ab1 ", min_size=1), inner),
    max_leaves=12,
)


@given(plain_values)
def test_plain_values_survive_saving(value):
    ev.save_config({"value": value}, "saved.yaml")
    assert repr(plain("saved.yaml")["value"]) == repr(value)


@pytest.mark.parametrize("thing", [lambda: 1, Box(), torch.ones(10**4)])
def test_what_cannot_be_saved_is_named_and_nothing_is_written(thing):
    with pytest.raises(ev.ConfigurationError, match=r"first\.second\.0: .* cannot be saved"):
        ev.save_config(L(Box)(first=L(Box)(second=[thing])), "saved.yaml")
    assert not Path("saved.yaml").exists()


def test_values_from_the_environment_are_saved_as_references(monkeypatch):
    secrets = {"STORE": "hunter2", "PLACE": "a-private-bucket", "HUB_TOKEN": "hf_0123456789"}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    write("base.py", "import os\nplace = f\"s3://{os.environ['PLACE']}/x\"")
    text = (
        "defaults: [base]\nkey: ${oc.env:STORE}\nall: [a, '${key}']\nurl: u:${all.1}\ncopy: ${all}"
    )
    config = ev.load_config(write("job.yaml", text), ["+token=hf_0123456789"])
    ev.save_config(config, "saved.yaml")
    assert [value for value in secrets.values() if value in Path("saved.yaml").read_text()] == []
    assert plain("saved.yaml") == OmegaConf.to_container(config, resolve=True)
    assert (config.url, config.place) == ("u:hunter2", "s3://a-private-bucket/x")


def doubling(template, count):
    return "a0: &a0 xx\n" + "".join(
        template.replace("N", str(n + 1)).replace("P", str(n)) for n in range(count)
    )


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("a: 1\nmodel: [1, 2\nb: 3", "line 3, at `b: 3`"),
        ("model:\n\twidth: 1", "line 2, at `width: 1`.*a tab"),
        ("# nothing", "is empty"),
        ("a: 1\na: 2", "duplicate key a"),
        ("- 1", "must hold keys and values"),
        ("a: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("a: &a [*a]", "recursive aliases"),
        ("a: {b: '${'}", "a.b: "),
        ("a: ${b}\nb: x${a}", "b: references form a cycle: a -> b -> a"),
        ("a: {b: '${c.d}'}\nc: {e: 1}", "a.b: .* refers to no key: 'd'"),
        ("defaults: [job]", "defaults form a cycle: job.yaml -> job.yaml"),
        ("defaults: [[1]]", "is not a file or `group: option`"),
        ("a: \0", "control characters"),
        ("a: " + "[" * 500_000, "nesting"),
        ("a: " + "[" * 40 + "]" * 40, "32 levels of nesting"),
        ("#" * (2**20 + 1), "limit of 1 MB"),
        (doubling("aN: &aN [*aP, *aP]\n", 60), "50,000 values"),
        (doubling("aN: ${aP}${aP}\n", 60), "expands to more than"),
        (doubling("aN: ['${aP}', '${aP}']\n", 60), "expands to more than"),
        ("z: ${a500}\n" + doubling("aN: ${aP}\n", 500), "more than 100 levels"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(text, complaint):
    with pytest.raises(ev.ConfigurationError, match=rf"job\.yaml.*{complaint}"):
        ev.save_config(ev.load_config(write("job.yaml", text)), "saved.yaml")


def test_other_files_that_cannot_be_read():
    Path("latin.yaml").write_bytes(b"a: caf\xe9")
    write("broken.py", "a = 1\nb = 1 / 0")
    write("base.yaml", "model: {_target_: targets.Box, frist: 1}")
    complaints = {
        "latin.yaml": "is not UTF-8",
        "missing.yaml": "No such file",
        "notes.txt": r"must end in \.yaml or \.py",
        "broken.py": r"broken\.py, line 2: ZeroDivisionError",
        write("top.yaml", "defaults: [base]"): r"base\.yaml: model\.frist",
    }
    for name, complaint in complaints.items():
        with pytest.raises(ev.ConfigurationError, match=complaint):
            ev.instantiate(ev.load_config(name))


def test_no_route_leaks_a_variable_and_no_literal_is_taken_for_one(monkeypatch):
    variables = {"DATABASE": "pg://me:hunter2", "TOKENIZER_NAME": "distilgpt2", "SPLIT": "train"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    source = """
        import os
        from targets import Shape
        _NAME = "DATABASE"
        record, split, fixed = Shape(os.environ[_NAME]), os.getenv("SPLIT", "train"), "train"
    """
    write("base.py", source)
    text = "defaults: [base]\nname: distilgpt2\nstage: a\n"
    text += "urls: {a: '${oc.env:DATABASE}'}\nurl: ${urls.${stage}}"
    ev.save_config(ev.load_config(write("job.yaml", text)), "saved.yaml")
    assert "hunter2" not in Path("saved.yaml").read_text()
    monkeypatch.delenv("TOKENIZER_NAME")
    monkeypatch.delenv("SPLIT")
    again = ev.instantiate(ev.load_config("saved.yaml"))
    assert (again.name, again.fixed, again.url) == ("distilgpt2", "train", "pg://me:hunter2")
    assert again.record == Shape("pg://me:hunter2")


def test_overrides_reach_through_a_saved_config_and_edits_to_it_stand():
    ev.save_config(ev.load_config(write("job.yaml", JOB)), "saved.yaml")
    assert plain("saved.yaml", "lr=0.5")["optimizer"]["second"] == [0.5, 0.9]
    write("saved.yaml", Path("saved.yaml").read_text().replace("label: Zoë", "label: mine"))
    assert plain("saved.yaml", "name=other")["model"]["label"] == "mine"
    with pytest.raises(ev.ConfigurationError, match="Save the whole config"):
        ev.save_config(ev.load_config("job.yaml").optimizer, "part.yaml")
