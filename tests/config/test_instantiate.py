import collections
import copy
import functools

import pytest
import torch
from kit import classify, loader, quiet
from omegaconf import DictConfig, OmegaConf
from targets import Box, Point, Shape, echo, parameters_of
from torch import nn

import evtrain as ev

L = ev.LazyCall


def test_a_lazy_call_is_an_editable_node():
    config = L(Box)(first=1, second="${.first}")
    assert (type(config), config._target_, ev.instantiate(config).second) == (DictConfig, Box, 1)
    config.first = 2
    assert ev.instantiate(config).second == 2
    for wrong in (3, None, OmegaConf.create({"a": 1})):
        with pytest.raises(ev.ConfigurationError, match="LazyCall takes a callable"):
            L(wrong)


def test_it_builds_through_calls_lists_and_dicts():
    inner = {"deep": [L(Box)(first="${....label}"), (1, 2)]}
    box = ev.instantiate(L(Box)(first=inner, second=L(Box)(first="${..label}"), label="x"))
    assert (box.first["deep"][0].first, box.first.deep[1], box.second.first) == ("x", (1, 2), "x")
    assert (isinstance(box.first, dict), type(box.first["deep"])) == (True, list)
    built = ev.instantiate({"a": [L(Box)(), 5], "b": ({"_target_": "builtins.int"},)})
    assert (type(built["a"][0]), built["a"][1], built["b"]) == (Box, 5, (0,))


@pytest.mark.parametrize(
    "thing", [5, "text", None, Box(), nn.ReLU(), torch.ones(2), Shape(1), Shape, Point(1), len]
)
def test_anything_else_comes_back_as_it_is(thing):
    for holder in (thing, [thing], {"a": thing}):
        assert ev.instantiate(holder) is holder
    box = ev.instantiate(L(Box)(first=thing, second=L(Box)(first=[thing])))
    assert box.first is thing
    assert box.second.first[0] is thing


def test_every_kind_of_target():
    assert ev.instantiate(L("targets.Box")(1)).first == 1
    assert ev.instantiate(L("targets:Box.empty")()).first is None
    assert ev.instantiate(L(Shape)(width=L(int)("3"))) == Shape(3)
    assert ev.instantiate(L(L(Box)(first=3))(factor=2)) == 6
    config = L(Box)(first=0)
    config.first, config.second = Shape(2), {"_target_": Shape, "width": 4}
    assert vars(ev.instantiate(config)) == {"first": Shape(2), "second": Shape(4), "label": ""}


def test_hydras_options():
    config = L(echo)(_args_=[1, L(int)("2")], nested=L(Box)(first="${..size}"), size=7)
    assert ev.instantiate(config)[0] == (1, 2)
    assert ev.instantiate(config, 9, size=8, more=1)[0] == (9,)
    unbuilt = ev.instantiate(config, _recursive_=False)[1]["nested"]
    assert (type(unbuilt), ev.instantiate(unbuilt).first) == (DictConfig, 7)
    config._partial_ = config._recursive_ = True
    made = ev.instantiate(config)
    assert (type(made), made(3)[0], type(made()[1]["nested"])) == (
        functools.partial,
        (1, 2, 3),
        Box,
    )
    assert type(ev.instantiate(L(Box)(first={"a": 1}, _convert_="all")).first) is dict
    assert ev.instantiate(L("hydra.utils.get_class")(path="torch.nn.ReLU")) is nn.ReLU


@pytest.mark.parametrize("by", ["interpolation", "variable"])
def test_a_node_referred_to_twice_is_built_once(by):
    model = L(nn.Linear)(4, 3)
    again = "${model}" if by == "interpolation" else model
    optimizer = L(torch.optim.SGD)(params=L(parameters_of)(model=again), lr=0.1)
    config = L(dict)(model=model, optimizer=optimizer)
    config.model._args_ = [4, 5]
    built = ev.instantiate(config)
    assert built["model"].weight is built["optimizer"].param_groups[0]["params"][0]
    assert built["model"].out_features == 5
    assert ev.instantiate(config)["model"] is not built["model"]


def test_copies_and_templates_stay_apart():
    block = L(Box)(first=L(Box)())
    pair = ev.instantiate(L(Box)(first=block, second=copy.deepcopy(block)))
    assert pair.first.first is not pair.second.first
    stack = ev.instantiate(L(Box)(first=[block] * 3)).first
    assert len({id(each) for each in stack} | {id(each.first) for each in stack}) == 6
    stages = {}
    for name in ("first", "second"):
        block.label = name
        stages[name] = L(Box)(first=block)
    edited = ev.instantiate(L(Box)(**stages))
    assert (edited.first.first.label, edited.second.first.label) == ("first", "second")
    placed = L(Box)(first="${..label}")
    both = L(Box)(first=L(Box)(first=placed, label="a"), second=L(Box)(first=placed, label="b"))
    assert ev.instantiate(both).second.first.first == "b"


def test_an_optimizer_for_another_copy_of_the_model_is_refused():
    config = L(dict)(model=L(nn.Linear)(4, 3), params=L(parameters_of)(model="${model}"))
    model, params = ev.instantiate(config.model), ev.instantiate(config.params)
    with pytest.raises(ev.ConfigurationError, match="another copy of the model"):
        quiet(classify, torch.optim.SGD(params), model).fit(loader())


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (
            L(nn.Linear)(in_feature=1, out_features=1),
            r"b\.in_feature: .*Did you mean 'in_features'",
        ),
        (L(nn.Linear)(1), r"b: Linear: missing a required argument: 'out_features'"),
        (L("torch.nn.Linaer")(), r"b\._target_: .*Did you mean 'Linear'"),
        (L("troch.nn.Linear")(), r"b\._target_: .*Did you mean 'torch'"),
        (L("torch.pi")(), "cannot be called"),
        (L("not a name")(), "not a dotted name"),
        (L(ev.Trainer)(model=1, max_epoch=1), "Did you mean 'max_epochs'"),
        (L(echo)(_partial=True), "Did you mean '_partial_'"),
        (L(echo)(_partial_="false"), "must be a bool"),
        (L(echo)(_args_=3), "must be a list"),
        ({"_target": "int"}, "did you mean '_target_'"),
        (L(Box)(first="???"), r"b\.first: it has no value yet"),
        (L(Box)(first="${a.frist}"), "Did you mean 'first'"),
        (L(Box)(first="${b}"), r"cycle: b -> b\.first -> b"),
        (L(Box)(first="${oc.env:NO_SUCH_VARIABLE}"), "NO_SUCH_VARIABLE' not found"),
    ],
)
def test_a_mistake_is_named_before_anything_is_built(mistake, complaint):
    made = Box.made
    with pytest.raises(ev.ConfigurationError, match=complaint):
        ev.instantiate(L(dict)(a=L(Box)(first=1), b=mistake))
    assert Box.made == made


def test_a_constructors_error_keeps_its_type_and_gains_the_key():
    with pytest.raises(ValueError, match="invalid literal") as caught:
        ev.instantiate(L(Box)(first=[L(int)("x")]))
    assert caught.value.__notes__ == ["While building first.0"]


def test_editing_one_use_leaves_the_other_alone():
    data = L(Box)(label="train")
    config = L(Box)(first=L(Box)(first=data), second=L(Box)(first=data))
    both = ev.instantiate(config)
    assert both.first.first is both.second.first
    config.second.first.label = "val"
    both = ev.instantiate(config)
    assert (both.first.first.label, both.second.first.label) == ("train", "val")
    blocks = ev.instantiate(L(Box)(first=[L(Box)(first=data) for _ in range(2)])).first
    assert blocks[0].first is not blocks[1].first
    named = ev.instantiate(L(nn.Sequential)(collections.OrderedDict(act=L(nn.ReLU)())))
    assert type(named.act) is nn.ReLU
