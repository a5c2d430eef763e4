import argparse
import dataclasses
import enum
import json
import math
import re
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pydantic
import pytest
import torch
import yaml
from kit import (
    WAIT_S,
    adam,
    assert_same_bits,
    batches,
    board,
    classify,
    curve,
    echo_step,
    loader,
    loud,
    network,
    ones,
    plain_loop,
    run_script,
)
from omegaconf import OmegaConf
from tensorboard.plugins.hparams.metadata import (
    SESSION_START_INFO_TAG,
    parse_session_start_info_plugin_data,
)

import evtrain as ev

traces = pytest.mark.filterwarnings("ignore:.*torch.jit.trace")


def steps(log_dir, tag):
    return [step for step, _ in curve(log_dir, tag)]


def shown_hparams(log_dir):
    content = board(log_dir).SummaryMetadata(SESSION_START_INFO_TAG).plugin_data.content
    cells = parse_session_start_info_plugin_data(content).hparams
    return {name: getattr(cell, cell.WhichOneof("kind")) for name, cell in cells.items()}


def test_the_next_version_is_one_past_the_highest(tmp_path):
    for name in ("version_0", "version_7", "version_x", "notes"):
        (tmp_path / "exp" / name).mkdir(parents=True)
    logger = ev.TensorBoardLogger(tmp_path, "exp")
    assert (logger.version, logger.root_dir) == (8, tmp_path / "exp")
    assert logger.log_dir == tmp_path / "exp" / "version_8"


@pytest.mark.parametrize(
    ("options", "folder"),
    [
        ({"name": "exp", "version": 3}, "exp/version_3"),
        ({"name": "exp", "version": "2027-01-02"}, "exp/2027-01-02"),
        ({"name": "", "version": 0}, "version_0"),
        ({"name": None}, "version_0"),
        ({"name": "exp", "version": "v", "sub_dir": "tb"}, "exp/v/tb"),
    ],
)
def test_the_folder(options, folder, tmp_path):
    logger = ev.TensorBoardLogger(tmp_path, **options)
    logger.log_metrics({"a": 1})
    assert logger.log_dir == tmp_path / folder
    assert logger.version == options.get("version", 0)
    assert curve(tmp_path / folder, "a") == [(0, 1)]


def test_home_and_variables_expand(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PART", "part")
    logger = ev.TensorBoardLogger("~/$PART", "exp", 0, "${PART}")
    assert logger.log_dir == tmp_path / "part/exp/version_0/part"


def test_only_a_missing_folder_of_the_users_warns(caplog):
    Path("real").mkdir()
    Path("link").symlink_to("real")
    assert ev.TensorBoardLogger("link", name="").version == 0
    loud().fit(ones(1))
    assert caplog.text == ""
    logger = ev.TensorBoardLogger("missing")
    assert (logger.version, logger.version) == (0, 0)
    assert caplog.text.count("Missing logger folder") == 1


def test_eight_processes_that_start_at_once_get_eight_folders():
    out, _ = run_script("""
        import multiprocessing, os
        from evtrain import TensorBoardLogger

        def claim(barrier):
            barrier.wait()
            os.write(1, b"%d " % TensorBoardLogger(".").version)

        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(8)
        for _ in range(8):
            context.Process(target=claim, args=[barrier]).start()
    """)
    assert sorted(map(int, out.split())) == list(range(8))


@pytest.mark.parametrize(
    ("options", "folder"),
    [
        (dict, "runs/version_0"),
        (lambda: {"default_root_dir": "root"}, "root/runs/version_0"),
        (lambda: {"log_dir": "my $HOME é"}, "my $HOME é"),
        (lambda: {"logger": ev.TensorBoardLogger(".", "exp", sub_dir="tb")}, "exp/version_0/tb"),
    ],
)
def test_a_run_writes_to_one_folder(options, folder, tmp_path):
    hparams = {"lr": 1e-3, "name": "naïve: yes", "layers": [1, 2], 3: None, "id": "010"}
    trainer = loud(hparams=hparams, max_epochs=3, **options())
    result, log_dir = trainer.fit(ones(2)), tmp_path / folder
    written = (log_dir / "hparams.yaml").stat().st_mtime_ns
    trainer.test(ones(1))
    assert result.log_dir == trainer.log_dir == trainer.logger.log_dir == log_dir
    assert [path.name for path in (log_dir / "checkpoints").iterdir()] == ["step-00000006"]
    (only,) = tmp_path.rglob("hparams.yaml")
    assert (only.parent, only.stat().st_mtime_ns) == (log_dir, written)
    assert yaml.safe_load(only.read_bytes()) == hparams


def test_a_folder_given_to_fit_is_kept(tmp_path):
    trainer = loud()
    trainer.fit(ones(1), log_dir="here")
    trainer.test(ones(1))
    assert [path.name for path in tmp_path.iterdir()] == ["here"]
    assert steps("here", "test/loss") == [1]


class Colour(enum.Enum):
    RED = "red"


class Config(pydantic.BaseModel):
    depth: int = 2


@dataclasses.dataclass
class Shape:
    sides: tuple = (3, 4)


@pytest.mark.parametrize("wrap", [dict, lambda params: argparse.Namespace(**params)])
def test_hyperparameters_of_every_kind(wrap):
    logger = ev.TensorBoardLogger(".", None)
    params = {
        "nested": {"a": {"b": True}, 1: 2.5},
        "list": [1, 2],
        "none": None,
        "namespace": argparse.Namespace(x="y"),
        "omega": OmegaConf.create({"a": 1, "b": "${a}", "c": [1]}),
        "pydantic": Config(),
        "dataclass": Shape(),
        "class": torch.nn.ReLU,
        "others": {
            "path": Path("p"),
            "enum": Colour.RED,
            "numpy": np.float32(1),
            "tensor": torch.ones(1),
        },
    }
    logger.log_hyperparams(wrap(params))
    logger.log_hyperparams(Config())
    logger.finalize()
    assert shown_hparams(logger.log_dir) == {
        **{"nested/a/b": True, "nested/1": 2.5, "list": "[1, 2]", "none": "None"},
        **{"namespace/x": "y", "omega/a": 1, "omega/b": 1, "omega/c": "[1]", "pydantic/depth": 2},
        **{"dataclass/sides": "(3, 4)", "class": "torch.nn.modules.activation.ReLU", "depth": 2},
        **{"others/path": "p", "others/enum": "red", "others/numpy": 1, "others/tensor": "[1.0]"},
    }
    saved = yaml.safe_load((logger.log_dir / "hparams.yaml").read_bytes())
    assert (saved["nested"], saved["dataclass"]) == (params["nested"], {"sides": [3, 4]})


@pytest.mark.parametrize(
    ("placeholder", "metrics", "tags"),
    [(False, None, []), (True, None, ["hp_metric"]), (True, {"best": 0.5}, ["best"])],
)
def test_the_placeholder_metric_is_opt_in(placeholder, metrics, tags):
    logger = ev.TensorBoardLogger(".", None, default_hp_metric=placeholder)
    logger.log_hyperparams({"a": 1}, metrics)
    logger.finalize()
    assert sorted(board(logger.log_dir).Tags()["tensors"]) == [SESSION_START_INFO_TAG, *tags]


def test_log_metrics_without_a_trainer():
    logger = ev.TensorBoardLogger(".", None)
    logger.log_metrics(
        {"float": 0.5, "int": 2, "tensor": torch.tensor([3.0]), "big": 1e300}, step=4
    )
    logger.finalize()
    logger.log_metrics({"float": math.nan})
    assert [curve(logger.log_dir, tag)[0] for tag in ("float", "int", "tensor", "big")] == [
        *[(4, 0.5), (4, 2), (4, 3), (4, math.inf)]
    ]
    assert steps(logger.log_dir, "float") == [4, 5]
    for bad in ("1", torch.ones(2), None):
        with pytest.raises(ev.ConfigurationError, match="'x' must be a number"):
            logger.log_metrics({"x": bad})


@traces
@pytest.mark.parametrize("given", [True, False])
def test_log_graph_uses_the_input_or_the_example(given):
    logger, model = ev.TensorBoardLogger(".", None), network()
    with pytest.warns(UserWarning, match="example_input_array"):
        logger.log_graph(model)
    model.example_input_array = None if given else torch.ones(2, 4)
    logger.log_graph(model, torch.ones(2, 4) if given else None)
    assert "aten::linear" in {node.op for node in board(logger.log_dir).Graph().node}


@traces
def test_logging_the_graph_does_not_change_training():
    def model():
        made = network()
        made[1].eval()
        made.example_input_array = torch.ones(2, 4)
        return made

    expected = plain_loop(model(), loader(), 1)
    trainer = loud(classify, adam, model(), logger=ev.TensorBoardLogger(".", None, log_graph=True))
    trainer.fit(loader())
    assert_same_bits(trainer.model, expected)
    assert board(trainer.log_dir).Tags()["graph"]


def test_the_x_axis_counts_updates():
    trainer = loud(echo_step, accumulate_grad_batches=2, max_epochs=3, log_every_n_steps=3)
    log_dir = trainer.fit(batches(*range(12)), ones(3)).log_dir
    assert curve(log_dir, "train/loss") == list(zip(range(3, 19, 3), [4.5, 10.5] * 3, strict=True))
    assert steps(log_dir, "train/lr") == [3, 6, 9, 12, 15, 18]
    assert curve(log_dir, "train/loss_epoch") == [(6, 5.5), (12, 5.5), (18, 5.5)]
    assert steps(log_dir, "val/loss") == [6, 12, 18]


def write_overlapping_steps():
    for first, last in ((1, 15), (11, 20)):
        logger = ev.TensorBoardLogger("logs", None, "overlap")
        for step in range(first, last + 1):
            logger.log_metrics({"x": first}, step)
        logger.finalize()
    return [(step, 1 if step <= 10 else 11) for step in range(1, 21)]


def test_steps_that_are_written_again_show_once():
    expected = write_overlapping_steps()
    assert curve("logs/overlap", "x") == expected


def test_later_runs_in_a_folder_erase_nothing():
    trainer = loud(log_dir="run", hparams={"a": 1})
    trainer.fit(ones(3))
    trainer.test(ones(1))
    trainer.fit(ones(3), max_epochs=2)
    loud(log_dir="run").validate(ones(1))
    assert (steps("run", "train/loss"), steps("run", "test/loss")) == ([1, 2, 3, 4, 5, 6], [3])
    assert yaml.safe_load(Path("run/hparams.yaml").read_bytes()) == {"a": 1}


@pytest.mark.parametrize("reader", ["--load_fast=true", "--load_fast=false"])
def test_the_real_server_shows_it_all(reader):
    overlapping = write_overlapping_steps()
    for rate in (1, 2):
        trainer = loud(echo_step, hparams={"rate": rate}, log_dir=f"logs/run{rate}")

        @trainer.hook(ev.AfterTrainEpoch)
        def media(event, run):
            ev.log("image", ev.Image(torch.rand(3, 4, 6)))
            ev.log("histogram", ev.Histogram(torch.arange(10)))
            ev.log("text", ev.Text("# <b>*a*</b>\n\n</pre>_b_ &amp;"))

        trainer.fit(batches(5, 6), batches(rate))

    command = [sys.executable, "-m", "tensorboard.main", "--logdir=logs", reader]
    with subprocess.Popen(
        [*command, "--host=127.0.0.1", "--port=0"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(m[0] for line in server.stderr if (m := re.search(r"http://127\S+/", line)))
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def get(route, **query):
                with direct.open(f"{url}data/{route}?{urllib.parse.urlencode(query)}") as reply:
                    return json.load(reply)

            def has_loaded():
                scalars, texts = get("plugin/scalars/tags"), get("plugin/text/tags")
                ends = [scalars.get(run, ()) for run in ("run1", "run2")]
                has_ends = all("train/loss_epoch" in each for each in ends) and "overlap" in scalars
                return has_ends and "train/text" in texts.get("run2", ())

            deadline = time.monotonic() + WAIT_S
            while not has_loaded():
                assert time.monotonic() < deadline  # the server does not say when it has loaded
                time.sleep(0.1)

            def series(plugin, route, tag, run="run2"):
                return get(f"plugin/{plugin}/{route}", run=run, tag=tag)

            assert [row[1:] for row in series("scalars", "scalars", "train/loss")] == [
                [1, 5],
                [2, 6],
            ]
            assert [
                tuple(r[1:]) for r in series("scalars", "scalars", "x", "overlap")
            ] == overlapping
            assert [image["step"] for image in series("images", "images", "train/image")] == [2]
            ((_, _, buckets),) = series("histograms", "histograms", "train/histogram")
            assert sum(count for _, _, count in buckets) == 10
            (text,) = series("text", "text", "train/text")
            assert (
                text["text"] == "<pre># &lt;b&gt;*a*&lt;/b&gt;\n\n&lt;/pre&gt;_b_ &amp;amp;</pre>"
            )
            statuses = ["STATUS_UNKNOWN", "STATUS_SUCCESS"]
            request = json.dumps({"sliceSize": 9, "allowedStatuses": statuses})
            rows = get("plugin/hparams/session_groups", request=request)["sessionGroups"]
            table = [
                (row["hparams"]["rate"], metric["value"])
                for row in rows
                for metric in row["metricValues"]
                if metric["name"]["tag"] == "val/loss"
            ]
            assert (len(rows), sorted(table)) == (2, [(1, 1), (2, 2)])
        finally:
            server.terminate()


def test_adding_to_a_finished_run_erases_nothing():
    loud(log_dir="run", hparams={"lr": 1}).fit(ones(3))
    tester = loud(log_dir="run", hparams={"beam": 4})
    tester.test(ones(1))
    tester.logger.log_metrics({"bleu": 1})
    ev.TensorBoardLogger(".", None, "run").log_metrics({"rouge": 1}, step=2)
    assert (steps("run", "train/loss"), steps("run", "rouge")) == ([1, 2, 3], [2])
    assert yaml.safe_load(Path("run/hparams.yaml").read_bytes()) == {"lr": 1}


def test_attribute_dicts_and_methods_are_hyperparameters_too():
    class Attributes(dict):
        __getattr__ = dict.get

    given = Attributes(a=Attributes(b=1), c=SimpleNamespace(d=2), e=torch.Tensor.relu)
    assert loud(hparams=given).hparams == {"a": {"b": 1}, "c": {"d": 2}, "e": "TensorBase.relu"}
