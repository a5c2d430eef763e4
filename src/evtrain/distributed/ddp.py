"""Averaging gradients with DDP, and a few numbers along with them.

DDP is given the parameters, and not the model. So a step may call any part of the model, a
closure reduces only its own optimizers' gradients, and no key in a state dict changes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from evtrain.device.autograd import run_backward


class _Holder(nn.Module):
    def __init__(self, parameters: Sequence[Tensor], sparse: set[int]) -> None:
        super().__init__()
        for index, parameter in enumerate(parameters):
            owner = nn.Module()
            if id(parameter) in sparse:  # DDP goes by the owner's type
                owner = nn.Embedding(1, 1, sparse=True, _weight=torch.empty(1, 1))
            vars(owner)["_parameters"]["weight"] = parameter
            self.add_module(str(index), owner)

    def forward(self) -> None:
        pass


class Reducer:
    """`arm` it before a window's last backward pass, and `finish` afterwards.

    The numbers are the gradient of one more parameter, so they cost no collective of their own.
    """

    def __init__(
        self, model: nn.Module, parameters: Sequence[Tensor], numbers: Tensor, lends_buckets: bool
    ) -> None:
        """`numbers` gives their shape. With `lends_buckets`, the next pass reuses each `.grad`."""
        tables = (
            each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)
        )
        self._sparse = {id(each.weight) for each in tables if each.sparse}
        self._numbers = nn.Parameter(numbers)
        held = [each.grad for each in parameters]  # from the window's earlier batches
        for parameter in parameters:
            parameter.grad = None
        self._ddp: Any = DistributedDataParallel(
            _Holder([self._numbers, *parameters], self._sparse),
            init_sync=False,
            gradient_as_bucket_view=lends_buckets,
        )
        self._lay_out_buckets(parameters)
        for parameter, gradient in zip(parameters, held, strict=True):
            parameter.grad = gradient

    def _lay_out_buckets(self, parameters: Sequence[Tensor]) -> None:
        """DDP orders its buckets by what it sees in the first pass.

        The order decides how sums are rounded, so a resumed run has to find the same. Last
        layers go first, to be sent while the rest are computed.
        """
        self._ddp()
        for parameter in reversed(parameters):
            run_backward((parameter,), (self._zero(parameter),))
        self.finish([], torch.zeros_like(self._numbers))
        self._ddp.reducer._rebuild_buckets()

    def arm(self) -> None:
        self._ddp.reducer.prepare_for_backward([])

    def finish(self, unreached: Sequence[Tensor], numbers: Tensor) -> Tensor:
        """DDP waits for the `unreached` parameters too. Returns the mean of the numbers."""
        self._numbers.grad = None
        run_backward((*unreached, self._numbers), (*map(self._zero, unreached), numbers))
        assert self._numbers.grad is not None
        return self._numbers.grad

    def _zero(self, parameter: Tensor) -> Tensor:
        if id(parameter) not in self._sparse:
            return parameter.new_zeros(()).expand(parameter.shape)
        rows = parameter.new_empty(1, 0, dtype=torch.long)
        values = parameter.new_empty(0, *parameter.shape[1:])
        return torch.sparse_coo_tensor(rows, values, parameter.shape, check_invariants=False)

    def close(self) -> None:
        self._ddp._remove_autograd_hooks()
