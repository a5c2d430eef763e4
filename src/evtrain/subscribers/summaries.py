"""TensorBoard's messages for everything but scalars."""

import html
import itertools
from collections.abc import Mapping
from typing import Any

from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto

from evtrain.events import MediaLogged
from evtrain.values import flatten


def media(event: MediaLogged) -> Any:
    content: dict[str, Any]
    if event.kind == "image":
        image = Summary.Image(
            height=event.height, width=event.width, encoded_image_string=event.png
        )
        content = {"image": image}
    elif event.kind == "histogram":
        content = {"histo": _histogram(event)}
    else:
        # The Text tab renders Markdown. Inside <pre>, the text stays as it was written.
        text = f"<pre>{html.escape(event.text, quote=False)}</pre>"
        content = {
            "tensor": TensorProto(dtype="DT_STRING", string_val=[text.encode()]),
            "metadata": SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text")),
        }
    return Summary(value=[Summary.Value(tag=event.name, **content)])


def _histogram(event: MediaLogged) -> Any:
    centres = [(low + high) / 2 for low, high in itertools.pairwise(event.edges)]
    buckets = list(zip(centres, event.counts, strict=True))
    return HistogramProto(
        min=event.edges[0],
        max=event.edges[-1],
        num=sum(event.counts),
        sum=sum(centre * count for centre, count in buckets),
        sum_squares=sum(centre * centre * count for centre, count in buckets),
        bucket_limit=event.edges[1:],
        bucket=event.counts,
    )


def hparams(params: Mapping[Any, Any], trial_id: str) -> Any:
    """The summary that makes this run one row of the HParams tab, beside its own metrics."""
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb

    cells = {
        name: value if isinstance(value, bool | int | float | str) else str(value)
        for name, value in flatten(params)
    }
    return hparams_pb(cells, trial_id=trial_id)


def graph(model: Any, inputs: Any) -> bytes:
    # `SummaryWriter.add_graph` would put it in an event file of its own.
    from torch.utils.tensorboard._pytorch_graph import graph as trace

    modes = [(module, module.training) for module in model.modules()]
    try:
        serialized: bytes = trace(model, inputs, use_strict_trace=False)[0].SerializeToString()
    finally:
        for module, training in modes:  # tracing ends with one mode for the whole model
            module.training = training
    return serialized
