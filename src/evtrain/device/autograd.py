"""Torch's private ways into the autograd engine."""

import torch
from torch import Tensor
from torch.autograd import graph


def run_backward(roots: tuple[Tensor, ...], gradients: tuple[Tensor, ...]) -> None:
    """As `torch.autograd.backward`, without its checks."""
    graph._engine_run_backward(roots, gradients, False, False, (), True, accumulate_grad=True)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
