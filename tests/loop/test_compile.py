import importlib
import shutil

import pytest
import torch
from kit import (
    adam,
    assert_same_bits,
    batches,
    classify,
    curve,
    linear_step,
    loader,
    loud,
    network,
    quiet,
    record,
)
from late_device import LateDevice
from torch import nn

import evtrain as ev

pytestmark = pytest.mark.filterwarnings(r"ignore:`torch\.jit\.:DeprecationWarning")


@pytest.fixture
def graphs():
    """A backend that changes nothing, and keeps what it is asked to compile."""

    class Graphs(list):
        __hash__, __eq__, __bool__ = object.__hash__, object.__eq__, lambda self: True

        def __call__(self, graph, inputs):
            self.append(graph)
            return graph.forward

    torch.compiler.reset()
    return Graphs()


def logging_step(model, batch):
    outputs = classify(model, batch)
    ev.log("bias", model[0].bias[0], prog_bar=True)
    ev.log("parts", {"half": outputs["loss"] / 2, "one": 1.0}, weight=batch[1].sum() + 1)
    ev.log("weights", ev.Histogram(model[0].weight))
    return {**outputs, "validates": ev.current_run().stage == "val"}


@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate_grad_batches": 2, "precision": "bf16"}, {"device": LateDevice()}],
    ids=["plain", "window", "late"],
)
def test_one_graph_for_training_and_one_for_validation_give_what_eager_gives(graphs, options):
    def run(log_dir, compile):
        trainer = loud(logging_step, adam, network(), hooks=[ev.EMA(0.5)], compile=compile)
        seen = record(trainer, ev.AfterTrainIter, ev.AfterValEpoch)
        media = record(trainer, ev.MediaLogged)
        for epochs in (2, 3):
            trainer.fit(loader(24), loader(8), max_epochs=epochs, log_dir=log_dir, **options)
        trainer.validate(loader(8), **options)
        return trainer.model, [dict(e.metrics) for e in seen], [e.edges for e in media]

    model, *logs = run("compiled", {"backend": graphs, "fullgraph": True})
    expected, *expected_logs = run("eager", False)
    assert len(graphs) == 2
    assert logs == expected_logs
    assert_same_bits(model, expected)
    assert ev.load_weights("compiled").keys() == expected.state_dict().keys()


def test_a_model_that_the_user_has_compiled_logs_without_a_break(graphs):
    class Logs(nn.Linear):
        def forward(self, x):
            total = x.sum()
            ev.log("total", total)
            total += 100  # not what was logged
            return super().forward(x) + total

    trainer = loud(model=torch.compile(Logs(1, 1), backend=graphs, fullgraph=True))
    trainer.hook(ev.AfterTrainEpoch)(lambda event, run: run.model(torch.tensor([7.0])))
    result = trainer.fit(batches(1, 2, 3))
    assert curve(result.log_dir, "train/total") == [(1, 1), (2, 2), (3, 3), (3, 7)]
    assert len(graphs) == 1
    assert trainer.model(torch.zeros(1)) > 90  # and it can be called on its own


def test_logging_from_code_that_cannot_be_traced_compiles_nothing(graphs):
    def step(model, batch):
        for name in "abcdefghijkl":
            torch._dynamo.graph_break()  # in a loop, so the whole function runs as it is
            ev.log(name, batch)
        return model.w * batch.sum()

    result = quiet(step, compile={"backend": graphs}).fit(batches(1, 2))
    assert (result.metrics["train/l"], len(graphs)) == (2, 0)


def test_a_compiled_step_can_send_a_command(graphs):
    def step(model, batch):
        ev.send(ev.Stop())
        return linear_step(model, batch)

    result = quiet(step, compile={"backend": graphs}).fit(batches(1, 2))
    assert (result.status, result.step) == ("stopped", 1)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch's own backend needs a C++ compiler")
def test_torchs_own_backend(graphs):
    def step(model, batch):
        ev.log("compiled", torch.compiler.is_compiling())
        return linear_step(model, batch)

    trainer = quiet(step, compile=True)
    # Probing the processor and precompiling headers would take most of a minute.
    with importlib.import_module("torch._inductor.config").patch(
        {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    ):
        assert trainer.fit(batches(1, 2)).metrics["train/compiled"] == 1
    assert trainer.model.w == -3


@pytest.mark.parametrize(
    ("given", "named"),
    [("fast", "reduce-overhead"), ({"full_graph": True}, "full_graph"), ({"backend": "x"}, "'x'")],
)
def test_a_bad_choice_is_refused_at_once(given, named):
    with pytest.raises(ev.ConfigurationError, match=f"(?s)compile=.*: .*{named}"):
        quiet(compile=given)


def test_a_compiled_part_that_logs_many_times_a_step_is_compiled_once(graphs):
    @torch.compile(backend=graphs, fullgraph=True)
    def block(x):
        ev.log("x", x)
        return x + 1

    def update(run, closure):
        closure()
        x = run.batch
        for _ in range(11):
            x = block(x)

    result = quiet(update=update).fit(batches(1, 2))
    assert (result.metrics["train/x"], len(graphs)) == (7, 1)
