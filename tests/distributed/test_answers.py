"""Several ranks give the answers of one process with a batch as large as all of theirs."""

from functools import cache, partial

import pytest
import torch
from kit import batches, classify, dataset, linear_step, loader, network, ones, quiet, record, sgd
from late_device import LateDevice
from ranks import STRATEGIES, mlp, momentum, on_ranks, the_same, token_step, weights_of
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import evtrain as ev

EVERY_JOB = pytest.mark.parametrize(
    ("size", "strategy"), [(size, each) for size in (2, 3) for each in STRATEGIES]
)


def blocks():
    """FSDP2 gathers the first two on their own."""
    layers = mlp()
    return nn.Sequential(layers[:2], layers[2:4], layers[4])


def wide():
    """Over a megabyte, so that DDP sends a part while the rest is computed."""
    model = Routed()
    layers = nn.Linear(4, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 3)
    model.body = nn.Sequential(*layers)
    return {"model": model, "optimizer": lambda model: sgd(model, lr=0.001)}


def penalised(model, batch):
    inputs = batch[0].requires_grad_()
    (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
    size = sum(each.square().sum() for each in model.parameters())
    return classify(model, batch)["loss"] + slope.square().mean() + 0.01 * size


def halved_gradient():
    model = blocks()
    model[0][0].weight.register_hook(lambda gradient: gradient / 2)
    return {"model": model}


class Routed(nn.Module):
    """Few samples take `rare`, so that many a rank's batch does not, and none takes `idle`."""

    def __init__(self):
        super().__init__()
        self.body, self.rare, self.idle = blocks(), nn.Linear(4, 3), nn.Linear(4, 3)
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, x):
        logits, chosen = self.body(x) / self.temperature, x[:, :1] > 1
        return logits + self.rare(x) * chosen if chosen.any() else logits


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, size)) for size in (4, 4, 3))
        self.layers[1][0].weight = self.layers[0][0].weight

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(
                layer, x.requires_grad_() if x.is_leaf else x, use_reentrant=False
            ).tanh()
        return x


def pair():
    return nn.ModuleDict({"gen": mlp(1)[:1], "disc": nn.Sequential(nn.Linear(7, 1))})


def gen_step(model, batch):
    return F.softplus(-model["disc"](model["gen"](batch[0]))).mean()


def disc_step(model, batch):
    return F.softplus(model["disc"](model["gen"](batch[0]).detach())).mean()


def two_to_one(run, closure):
    for name in ("disc", "disc", "gen"):
        closure(name)
        run.apply(name)


def sam(run, closure):
    closure()
    with torch.no_grad():
        moves = [(p, 0.05 * p.grad) for p in run.model.parameters()]
        for parameter, move in moves:
            parameter += move
    closure()
    with torch.no_grad():
        for parameter, move in moves:
            parameter -= move
    run.apply()


def thawing():
    class Thaw(ev.Hook):
        @ev.on(ev.BeforeTrainEpoch)
        def thaw(self, event, run):
            run.model[0].requires_grad_(event.epoch > 0)

    return {"hooks": [Thaw()]}


def early_list():
    """It is taken before FSDP2 replaces the parameters."""
    model = blocks()
    weights, last = list(model.parameters()), model[2].weight
    weights[0].requires_grad = False

    class Clip(ev.Hook):
        @ev.on(ev.BeforeUpdate)
        def clip(self, event, run):
            nn.utils.clip_grad_norm_(weights, 0.05)

        @ev.on(ev.AfterUpdate)
        def thaw(self, event, run):
            if event.step == 3:
                weights[0].requires_grad = True
                run.optimizer.add_param_group({"params": weights[:1]})

    def step(model, batch):
        return classify(model, batch)["loss"] + last.square().sum()

    optimizer = torch.optim.SGD(weights[1:], lr=0.1)
    return {"model": model, "hooks": [Clip()], "step": step, "optimizer": optimizer}


def built():
    model = mlp()
    return {"model": model, "optimizer": torch.optim.Adagrad(model.parameters(), lr=0.05)}


GAN = {"step": {"gen": gen_step, "disc": disc_step}, "val_step": gen_step}
CASES = {
    "plain": dict,
    "accumulation": lambda: {"accumulate_grad_batches": 3},
    "tokens": lambda: {"step": token_step, "accumulate_grad_batches": 2},
    "tokens, on a device that lags": lambda: {"step": token_step, "device": LateDevice()},
    "clipping": lambda: {"gradient_clip_val": 0.05, "model": Routed()},
    "unused parameters": lambda: {"model": Routed(), "accumulate_grad_batches": 2},
    "tied and checkpointed": lambda: {"model": Tied()},
    "a built optimizer": built,
    "an early list of parameters": early_list,
    "thawing": thawing,
    "several buckets": wide,
    "penalties": lambda: {"model": mlp(), "step": penalised, "val_step": classify},
    "a gradient's hook": halved_gradient,
    "an average": lambda: {"hooks": [ev.EMA(0.5)], "model": Routed()},
    "two passes": lambda: {"update": sam},
    "named optimizers": lambda: {
        **GAN,
        "model": pair(),
        "optimizer": {name: lambda model, name=name: momentum(model[name]) for name in GAN["step"]},
        "update": two_to_one,
    },
}


def train(case, batch_size, **settings):
    torch.manual_seed(0)
    options = {"step": classify, "optimizer": momentum, "model": blocks(), **CASES[case]()}
    trainer = quiet(**options, **settings, max_epochs=2, seed=3)
    steps = record(trainer, ev.AfterTrainIter, ranks="all")
    result = trainer.fit(loader(31, batch_size, shuffle=True), loader(13, batch_size))
    return {
        "weights": weights_of(trainer.model),
        "metrics": dict(result.metrics),
        "curve": [dict(each.metrics) for each in steps if each.updated],
    }


def train_all(rank, strategy):
    return {case: train(case, 2, strategy=strategy) for case in CASES}


@cache
def in_one_process(case, batch_size):
    return train(case, batch_size)


@EVERY_JOB
def test_weights_and_metrics_equal_those_of_one_process(size, strategy):
    for case, actual in the_same(on_ranks(size, train_all, strategy)).items():
        expected = in_one_process(case, 2 * size)
        close = partial(torch.testing.assert_close, atol=1e-6, msg=f"{case}: {{}}".format)
        close(actual["weights"], expected["weights"], rtol=0)
        close(actual, expected, rtol=1e-6)


def parts_step(model, batch):
    parts = batch.values() if isinstance(batch, dict) else [batch]
    return sum(classify(model, part)["loss"] for part in parts if part is not None)


COMBINED = {
    "alike": lambda size: ev.CombinedLoader({"a": loader(7, size), "b": loader(7, size)}),
    "in turn": lambda size: ev.CombinedLoader(
        {"a": loader(7, size), "b": loader(5, size)}, "sequential"
    ),
    "cycled": lambda size: ev.CycleIterator(loader(7, size), 9),
}


def train_combined(size, **settings):
    found = {}
    for name, data in COMBINED.items():
        for window in (1, 3):
            trainer = quiet(parts_step, momentum, mlp(), accumulate_grad_batches=window, **settings)
            loss = trainer.fit(data(size)).metrics["train/loss_epoch"]
            found[name, window] = weights_of(trainer.model), loss
    return found


@EVERY_JOB
def test_a_short_last_round_of_combined_data_counts_each_sample_once(size, strategy):
    actual = the_same(on_ranks(size, lambda rank: train_combined(1, strategy=strategy)))
    torch.testing.assert_close(actual, train_combined(size), atol=1e-6, rtol=1e-6)


def test_beside_a_longer_source_the_ranks_repeat_a_short_round_evenly():
    def trained(size):
        trainer = quiet(lambda model, batch: model(batch[0]).mean() + model(batch[1]).mean())
        loaders = [DataLoader(torch.arange(float(count)), size) for count in (6, 8)]
        trainer.fit(ev.CombinedLoader(loaders))
        return trainer.model.w.item()

    assert on_ranks(4, lambda rank: trained(1)) == [trained(4)] * 4


class Weight(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return self.w * x


def value_step(model, batch):
    return {"loss": (model(batch) * 0 + batch).mean()}


def behaviours(rank, strategy):
    def trainer(step=value_step, **options):
        return quiet(step, model=Weight(), strategy=strategy, **options)

    found = {}
    counted, counts = trainer(), []
    counted.hook(ev.AfterValIter)(lambda event, run: counts.append(len(run.batch)))
    counted.hook(ev.AfterValEpoch)(lambda e, run: ev.log("count", sum(run.gather(sum(counts)))))
    found["1 to 5"] = counted.validate(DataLoader(torch.arange(1.0, 6)))
    found["one sample"] = trainer().validate(DataLoader(torch.tensor([7.0])))

    def log_by_rank(model, batch):
        ev.log("some", [{"a": 1, "b": 10}, {"b": 30, "c": 5}, {}][rank])
        return value_step(model, batch)

    named = trainer(log_by_rank, shard_data=False)
    metrics = named.fit(batches(1), batches(1)).metrics
    found["by name"] = {name: x for name, x in sorted(metrics.items()) if "some" in name}

    tokens = trainer(linear_step, shard_data=False)
    tokens.fit(batches([[4], [0, 0, 0], []][rank]))
    found["tokens"] = weights_of(tokens.model)["w"].item()
    return found


@EVERY_JOB
def test_each_sample_counts_once_and_metrics_are_reduced_by_name(size, strategy):
    by_name = {"a": 1, "b": 20, "c": 5}
    kinds = "train/some/{}", "train/some/{}_epoch", "val/some/{}"
    assert the_same(on_ranks(size, behaviours, strategy)) == {
        "1 to 5": {"val/loss": 3, "val/count": 5},
        "one sample": {"val/loss": 7},
        "by name": pytest.approx({k.format(name): x for k in kinds for name, x in by_name.items()}),
        "tokens": pytest.approx(-1, abs=1e-6),
    }


def with_objects(batch_size, **settings):
    from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score

    model = mlp()
    inside, outside = MulticlassF1Score(3), MulticlassAUROC(3)
    model[0].f1 = inside

    def step(model, batch):
        logits = model(batch[0])
        inside.update(logits, batch[1])
        outside.update(logits.softmax(1).detach(), batch[1])
        return {**classify(model, batch), "f1": inside, "auroc": outside}

    trainer = quiet(step, momentum, model, max_epochs=2, checkpoint=True, **settings)
    few = TensorDataset(torch.eye(4)[:3], torch.arange(3))
    val = {"many": loader(13, batch_size), "few": DataLoader(few, 3)}
    return dict(trainer.fit(loader(31, batch_size), val).metrics)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_torchmetrics_objects_cover_all_ranks_even_if_one_has_no_batch(strategy):
    actual = the_same(on_ranks(2, lambda rank: with_objects(2, strategy=strategy)))
    assert {"train/f1_epoch", "val/many/auroc", "val/few/f1"} <= actual.keys()
    assert actual == pytest.approx(with_objects(4), abs=1e-6)


def predictions(rank, strategy):
    model = blocks()
    early = momentum(model)
    trainer = quiet(model=model, strategy=strategy)
    outputs = trainer.predict({"all": loader(23, 2), "few": loader(1)})
    with torch.no_grad():  # the script can still call the model
        direct = model[2](model[1](model[0](dataset(23).tensors[0])))
        torch.testing.assert_close(model(dataset(23).tensors[0]), direct)
    later = quiet(classify, early, model)
    histograms = record(later, ev.MediaLogged, ranks="all")
    later.hook(ev.AfterTrain)(lambda event, run: ev.log("w", ev.Histogram(model[2].weight)))
    later.fit(loader())
    assert sum(histograms[0].counts) == 15
    return {name: torch.cat(each) for name, each in outputs.items()} | {"direct": direct}


@EVERY_JOB
def test_predictions_come_in_the_datasets_order(size, strategy):
    with torch.no_grad():
        every, one = (mlp()(dataset(count).tensors[0]) for count in (23, 1))
    actual = the_same(on_ranks(size, predictions, strategy))
    torch.testing.assert_close(actual, {"all": every, "few": one, "direct": every})


def with_gaps(batch_size, **settings):
    def step(model, parts):
        for name, part in parts.items():
            if part is not None:
                ev.log(name, classify(model, part)["loss"], weight=len(part[0]))

    loaders = {"short": loader(6, batch_size), "long": loader(14, batch_size)}
    data = {mode: ev.CombinedLoader(loaders, mode) for mode in ("max_size", "sequential")}
    return quiet(step, model=blocks(), **settings).validate(data)


@EVERY_JOB
def test_ranks_may_evaluate_different_parts_of_combined_data(size, strategy):
    actual = the_same(on_ranks(size, lambda rank: with_gaps(2, strategy=strategy)))
    assert (len(actual), actual) == (4, pytest.approx(with_gaps(2)))


def unlike_starts(rank):
    """Each rank has its own first weights and statistics, and a buffer that its batches move."""
    model, masks = network(seed=rank), []
    model.register_buffer("seen", torch.zeros(()))
    model[3].register_forward_hook(lambda *hooked: masks.append(F.dropout(torch.ones(32))))

    def step(model, batch):
        model.seen += batch[0].sum() * model.training
        return classify(model, batch)

    trainer = quiet(step, momentum, model, seed=5)
    trainer.fit(loader(32), loader(8))
    return weights_of(model), masks[-2]


def test_ranks_end_with_one_model_but_draw_their_own_random_numbers():
    weights, masks = zip(*on_ranks(2, unlike_starts), strict=True)
    assert the_same(weights)["1.num_batches_tracked"] == 4
    assert not torch.equal(*masks)


def other_models(batch_size):
    torch.manual_seed(0)
    table, scale = nn.Embedding(9, 3, sparse=True), nn.Parameter(torch.ones(3))

    def look_up(model, batch):
        return F.cross_entropy(model((batch[0][:, 0].abs() * 3).long()) * scale, batch[1])

    def reentrant(model, batch):
        return F.cross_entropy(
            checkpoint(model[1:], model[0](batch[0]), use_reentrant=True), batch[1]
        )

    trainers = [
        quiet(look_up, torch.optim.SGD([table.weight, scale], lr=0.1), table),
        quiet(reentrant, momentum, mlp()),
        quiet(
            lambda model, batch: classify(model, (batch[0].double(), batch[1])),
            lambda model: torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3),
            mlp().double(),
            update=lambda run, closure: run.optimizer.step(closure),
        ),
    ]
    for trainer in trainers:
        trainer.fit(loader(22, batch_size))
    return [scale.detach(), *(weights_of(each.model) for each in trainers)]


def test_ddp_takes_sparse_gradients_outside_parameters_reentrant_checkpoints_and_lbfgs():
    actual = the_same(on_ranks(2, lambda rank: other_models(2)))
    torch.testing.assert_close(actual, other_models(4), rtol=0, atol=1e-6)


def collectives(rank, strategy):
    counts = []
    for steps in (1, 2, 6):  # the first joins the job
        trainer = quiet(classify, momentum, blocks(), strategy=strategy, accumulate_grad_batches=3)
        with torch.profiler.profile(acc_events=True) as profile:
            trainer.fit(loader(steps * 12, 2))
        events = profile.key_averages()
        counts.append({each.key: each.count for each in events if each.key.startswith("c10d::")})
    return {key: (count - counts[1][key]) / 4 for key, count in counts[2].items()}


def test_an_update_takes_one_collective_however_many_batches_it_has():
    ddp, sharded = (on_ranks(2, collectives, each)[0] for each in STRATEGIES)
    assert {key: count for key, count in ddp.items() if count} == {"c10d::allreduce_": 1}
    reductions = sum(count for key, count in sharded.items() if "reduce_scatter" in key)
    assert reductions == 3  # one for each block, and one for the rest


def in_half(rank, strategy):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    found = [train("clipping", 2, precision=each, strategy=strategy) for each in ("bf16", "fp16")]
    if strategy == "fsdp2":
        policy = MixedPrecisionPolicy(torch.bfloat16)
        found.append(train("clipping", 2, strategy=ev.FSDP2(mp_policy=policy)))
    return found


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_mixed_precision_keeps_the_ranks_together(strategy):
    loss = train("clipping", 4)["metrics"]["val/loss"]
    for each in the_same(on_ranks(2, in_half, strategy)):
        assert each["metrics"]["val/loss"] == pytest.approx(loss, abs=0.03)


def second_fit(batch_size, **settings):
    failures = [2]

    def step(model, batch):
        outputs = classify(model, batch)
        if ev.current_run().iter in failures and failures.pop():
            raise ValueError
        return outputs

    trainer = quiet(step, momentum, blocks(), accumulate_grad_batches=3, **settings)
    data = loader(24, batch_size)
    with pytest.raises(ValueError, match=r"^$"):
        trainer.fit(data)
    trainer.fit(data)
    return weights_of(trainer.model)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_window_in_which_all_ranks_failed_leaves_nothing_to_the_next_fit(strategy):
    actual = the_same(on_ranks(2, lambda rank: second_fit(2, strategy=strategy)))
    torch.testing.assert_close(actual, second_fit(4), rtol=0, atol=1e-6)


def test_unused_shards_are_reduced_also_by_a_torch_that_has_no_option_for_it():
    def older(rank):
        from torch.distributed.fsdp import FSDPModule

        if hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            del FSDPModule.set_reduce_scatter_unused_params
        return train("unused parameters", 2, strategy="fsdp2")["weights"]

    expected = train("unused parameters", 4)["weights"]
    torch.testing.assert_close(the_same(on_ranks(2, older)), expected, rtol=0, atol=1e-6)


def on_gpus(rank, strategy):
    if torch.cuda.device_count() < 2:  # NCCL wants a GPU for each rank
        torch.distributed.init_process_group("gloo")
    cases = "plain", "tokens", "unused parameters", "an average"
    return {case: train(case, 2, strategy=strategy, device="cuda") for case in cases}


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_on_gpus_the_answers_are_those_of_one_process(strategy):
    if strategy == "fsdp2" and torch.cuda.device_count() < 2:
        pytest.skip("FSDP2 needs NCCL, and so two GPUs")
    for case, actual in on_ranks(2, on_gpus, strategy)[0].items():
        torch.testing.assert_close(actual, train(case, 4), rtol=0, atol=1e-4, check_device=False)


def test_weights_that_rank_0_loads_become_every_ranks_average():
    def work(rank):
        trainer = quiet(hooks=[ev.EMA(0.5)])
        trainer.fit(ones(4))
        if rank == 0:
            trainer.model.load_state_dict({"w": torch.tensor(9.0)})
        lone_values = list(torch.ones(2, 2).T[:, :1])  # each keeps its stride of 2
        return trainer.validate(lone_values)["val/loss"]

    assert the_same(on_ranks(2, work)) == 9
