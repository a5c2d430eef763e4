import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import (
    Scale,
    adam,
    assert_same_bits,
    at_step,
    batches,
    classify,
    linear_step,
    loader,
    loud,
    network,
    ones,
    plain_loop,
    quiet,
    record,
    sgd,
)
from late_device import LateDevice
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import evtrain as ev

on_each_device = pytest.mark.parametrize("device", [lambda: "cpu", LateDevice], ids=["cpu", "late"])


def token_step(model, batch):
    """A mean over the tokens that are not NaN. Over none, it and its gradient are NaN."""
    mask = ~batch.isnan()
    return {"loss": (model(batch.nan_to_num()) * mask).sum() / mask.sum(), "weight": mask.sum()}


@on_each_device
def test_a_short_last_window_is_a_mean_too(device):
    trainer = quiet(accumulate_grad_batches=4, device=device())
    trainer.fit(batches(1, 2, 3, 4, 5))
    assert trainer.model.w == -7.5


@on_each_device
def test_a_constant_loss_logs_as_itself(device):
    trainer = quiet(lambda model, x: model.w * 0 + 2, accumulate_grad_batches=4, device=device())
    seen = record(trainer, ev.AfterTrainIter)
    trainer.fit(ones(5))
    assert [event.metrics for event in seen] == [{"train/loss": 2}] * 5


@on_each_device
def test_tokens_weigh_the_window(device):
    trainer = quiet(token_step, accumulate_grad_batches=2, device=device())
    trainer.fit(batches([4, math.nan, math.nan], [0, 0, 0]))
    assert trainer.model.w == -1


@on_each_device
@pytest.mark.parametrize(("window", "final"), [(1, -3), (2, -3), (4, -3)])
def test_batches_and_windows_of_weight_zero_give_no_nan(device, window, final):
    trainer = quiet(token_step, accumulate_grad_batches=window, device=device())
    result = trainer.fit(batches(math.nan, math.nan, math.nan, 3))
    assert trainer.model.w == final
    assert result.metrics["train/loss_epoch"] == 0


@on_each_device
@settings(max_examples=25)
@given(sizes=st.lists(st.integers(1, 6), min_size=2, max_size=5), weighed=st.booleans())
def test_a_window_equals_one_large_batch(device, sizes, weighed):
    def step(model, batch):
        return classify(model, batch) | ({"weight": torch.tensor(len(batch[0]))} if weighed else {})

    inputs, targets = loader(sum(sizes)).dataset.tensors
    model = nn.Linear(4, 3)
    whole = quiet(classify, sgd, copy.deepcopy(model))
    split = quiet(step, sgd, model, accumulate_grad_batches=len(sizes), device=device())
    expected = whole.fit([(inputs, targets)])
    result = split.fit(list(zip(inputs.split(sizes), targets.split(sizes), strict=True)))
    torch.testing.assert_close(model.state_dict(), whole.model.state_dict())
    assert dict(result.metrics) == pytest.approx(dict(expected.metrics), abs=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_before_update_sees_true_unclipped_gradients(precision):
    trainer, seen = quiet(gradient_clip_val=1.0, precision=precision, accumulate_grad_batches=2), []
    trainer.hook(ev.BeforeUpdate)(lambda event, run: seen.append(run.model.w.grad.item()))
    trainer.fit(batches(4, 6))
    assert seen == [5]
    assert trainer.model.w.item() == pytest.approx(-1)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), (16, torch.float16)])
def test_mixed_precision_equals_the_plain_recipe(precision, dtype):
    expected, dtypes = network(), set()
    optimizer, scaler = adam(expected), torch.amp.GradScaler("cpu", enabled=precision == 16)
    for batch in loader():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = classify(expected, batch)["loss"]
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    trainer = quiet(classify, adam, network(), precision=precision)
    trainer.model.register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype))
    trainer.fit(loader(), loader(8))
    assert_same_bits(trainer.model, expected)
    assert dtypes == {dtype}


def test_fp16_overflow_backs_off_without_spoiling_fused_momentum():
    def step(model, batch):
        return (model.w * batch).half().mean().float()

    trainer = quiet(step, lambda model: sgd(model, momentum=0.5, fused=True), precision="fp16")
    torch.use_deterministic_algorithms(True)  # fills uninitialised memory with NaN
    try:
        trainer.fit(ones(3))  # 65,536 overflows, 32,768 does not
    finally:
        torch.use_deterministic_algorithms(False)
    assert trainer.model.w == -2.5


def test_a_non_finite_loss_stops_before_it_touches_weights_or_checkpoints():
    trainer = loud(checkpoint=ev.Checkpoint(every_n_steps=2))
    seen = record(trainer, ev.NonFiniteLoss)
    with pytest.raises(ev.NonFiniteLossError, match=r"in step 4\. .*on_nonfinite"):
        trainer.fit(batches(1, 1, 1, math.inf, 1))
    assert trainer.model.w == -3
    assert [(event.step, event.skipped) for event in seen] == [(3, False)]
    assert torch.load(trainer.result.checkpoint / "model.pt")["w"] == -2


@on_each_device
def test_skip_leaves_out_the_update_the_schedule_and_the_mean(device):
    def halving(optimizer, run):
        return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    trainer = quiet(
        on_nonfinite="skip", accumulate_grad_batches=2, scheduler=halving, device=device()
    )
    seen = record(trainer, ev.NonFiniteLoss, ev.AfterUpdate)
    result = trainer.fit(batches(1, 1, math.nan, 9, 2, 2))
    assert (result.step, result.skipped_steps, trainer.model.w) == (2, 1, -2)
    assert [event.type for event in seen] == ["after_update", "non_finite_loss", "after_update"]
    assert result.metrics["train/loss_epoch"] == (0 - 2) / 2


def test_skip_undoes_batch_norm_statistics():
    def model():
        return network()[:3]

    data = list(loader())
    trainer = quiet(classify, adam, model(), on_nonfinite="skip")
    trainer.fit([*data[:2], [data[0][0] * math.nan, data[0][1]], *data[2:]])
    assert_same_bits(trainer.model, plain_loop(model(), data, 1))


def test_skipping_does_not_go_on_for_ever():
    with pytest.raises(ev.NonFiniteLossError, match="100 updates in a row"):
        quiet(on_nonfinite="skip", max_steps=1).fit(batches(math.nan))


def gan():
    torch.manual_seed(0)
    model = nn.ModuleDict({"gen": nn.Linear(2, 2), "disc": nn.Linear(2, 1)})
    steps = {
        "disc": lambda m, real: (m.disc(m.gen(torch.randn(4, 2))) - m.disc(real)).mean(),
        "gen": lambda m, real: -m.disc(m.gen(torch.randn(4, 2))).mean(),
    }
    return model, {name: adam(part) for name, part in model.items()}, steps


@pytest.mark.parametrize("critic_updates", [1, 5])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_gan_equals_the_plain_loop(critic_updates, precision):
    data, order = [torch.ones(4, 2)] * 3, ["disc"] * critic_updates + ["gen"]
    expected, optimizers, steps = gan()
    for real in data:
        for name in order:
            optimizers[name].zero_grad()
            steps[name](expected, real).backward()
            optimizers[name].step()

    def update(run, closure):
        for name in order:
            closure(name)
            run.apply(name)

    model, optimizers, steps = gan()
    # Without autocast, fp16 is only its loss scaling, which a power of two makes exact.
    steps = {name: torch.autocast("cpu", enabled=False)(step) for name, step in steps.items()}
    trainer = quiet(steps, optimizers, model, update=update if critic_updates > 1 else None)
    seen = record(trainer, ev.AfterTrainIter)
    result = trainer.fit(data, precision=precision)
    assert_same_bits(model, expected)
    assert [event.step for event in seen] == [1, 2, 3]
    assert {"train/gen.loss", "train/disc.loss", "train/gen.lr"} <= result.metrics.keys()


def test_sam_reruns_the_window_and_logs_the_first_pass():
    def step(model, batch):
        ev.log("w", model.w)
        return ((model.w - batch) ** 2).mean()

    def sam(run, closure):
        w = run.model.w
        assert closure() == (1 + 9) / 2
        climb = w.grad.sign()
        w.data += climb
        closure()
        w.data -= climb
        run.apply()

    trainer = quiet(step, update=sam, accumulate_grad_batches=2)
    seen = record(trainer, ev.BeforeTrainIter, ev.AfterTrainIter)
    result = trainer.fit(batches(1, 3))
    assert trainer.model.w == 6  # the gradient at -1
    assert (result.metrics["train/loss"], result.metrics["train/w"], len(seen)) == (5, 0, 4)


def test_lbfgs_takes_the_closure():
    trainer = quiet(
        lambda model, batch: ((model.w - batch) ** 2).mean(),
        lambda model: torch.optim.LBFGS(model.parameters()),
        update=lambda run, closure: run.optimizer.step(closure),
        accumulate_grad_batches=2,
    )
    assert trainer.fit(batches(1, [4, 4])).step == 1
    assert trainer.model.w.item() == pytest.approx(3)


def test_step_hooks_added_at_any_time_are_called():
    model, calls, handles = Scale(), [], []
    optimizer = sgd(model)
    trainer = quiet(optimizer=optimizer, model=model)
    registers = (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_post_hook,
    )

    @trainer.hook(ev.AfterTrainIter)
    def swap(event, run):
        while handles:
            handles.pop().remove()
        if 2 <= event.step <= 4:
            handles.append(registers[event.step - 2](lambda *arguments: calls.append(run.step)))

    trainer.fit(ones(7))
    assert calls == [2, 3, 4]


def test_overridden_and_patched_optimizer_methods_are_called():
    calls = []

    class Counting(torch.optim.SGD):
        def zero_grad(self):
            calls.append("zero")
            super().zero_grad()

        def step(self):
            calls.append("step")
            super().step()

    model = Scale()
    optimizer = Counting(model.parameters(), lr=1)
    trainer = quiet(optimizer=optimizer, model=model)
    at_step(trainer, 3, lambda: setattr(optimizer, "step", lambda: calls.append("patched")))
    trainer.fit(ones(4))
    assert calls == ["zero", "step"] * 3 + ["zero", "patched"]


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_a_profiler_and_a_torch_function_mode_see_every_step():
    calls = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function)
            return function(*args, **(kwargs or {}))

    with torch.profiler.profile() as profile, Spy():
        quiet(linear_step).fit(ones(4))
    assert sum(event.name == "Optimizer.step#SGD.step" for event in profile.events()) == 4
    assert calls.count(torch.Tensor.backward) == 4


def test_skip_also_catches_a_nan_gradient_under_a_finite_loss():
    trainer = quiet(lambda m, x: (m.w - m.w.detach() + x).sqrt().sum(), on_nonfinite="skip")
    assert trainer.fit(batches(0.25, 0, 0.25)).skipped_steps == 1
    assert trainer.model.w == -2


def test_skip_leaves_an_update_that_steps_for_itself():
    trainer = quiet(
        optimizer=lambda model: sgd(model, momentum=0.5),
        update=lambda run, closure: run.optimizer.step(closure),
        on_nonfinite="skip",
    )
    trainer.fit(batches(1, math.nan))
    assert trainer.model.w == -1


def climbing(run, closure):
    w = run.model.w
    closure()
    climb = w.grad.clone()
    w.data += climb
    closure()
    w.data -= climb
    run.apply()


@on_each_device
def test_a_nan_in_a_second_pass_is_seen(device):
    def step(model, batch):
        return model(batch).sum() + (0.5 - model.w.detach()).log()

    with pytest.raises(ev.NonFiniteLossError, match="in step 1"):
        quiet(step, update=climbing, device=device()).fit(ones(1))
    trainer = quiet(step, update=climbing, device=device(), on_nonfinite="skip")
    assert (trainer.fit(ones(1)).skipped_steps, trainer.model.w) == (1, 0)


def test_an_update_function_never_sees_fp16_overflow():
    trainer = quiet(lambda m, x: m(x).half().mean().float(), update=climbing, precision="fp16")
    trainer.fit(ones(2))  # only the very first pass overflows
    assert trainer.model.w == -2


@on_each_device
def test_a_negative_weight_is_refused_wherever_it_is(device):
    trainer = quiet(lambda m, x: {"loss": m(x).sum(), "weight": -x.sum()}, device=device())
    with pytest.raises(ev.ConfigurationError, match="0 or more"):
        trainer.fit(ones(2))


def test_a_window_is_right_when_the_loader_reuses_its_buffer_and_the_step_empties_the_batch():
    buffer = torch.zeros(3)
    data = ({"x": buffer[:size].fill_(value)} for size, value in ((1, 8), (3, 4)))
    trainer = quiet(lambda model, batch: model(batch.pop("x")).mean(), accumulate_grad_batches=2)
    trainer.fit(data)
    assert trainer.model.w == -5


def test_sparse_gradients_accumulate_and_clip():
    model = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    trainer = quiet(model=model, accumulate_grad_batches=2, gradient_clip_val=0.5)
    trainer.fit([torch.tensor([1, 1]), torch.tensor([1])])
    assert model.weight.flatten().tolist() == pytest.approx([0, -0.5, 0], abs=1e-5)
