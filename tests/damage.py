"""Strategies that spoil what evtrain parses."""

import copy

from hypothesis import strategies as st

_ODD = [-1, 0, 2, 10**6, 2**63, 10**30, 1.5, 1e300, "", "7", "NaN", "../x", "\0", "\ud800"]
json_values = st.recursive(
    st.sampled_from(_ODD) | st.none() | st.booleans() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)


@st.composite
def one_field_changed(draw, fields):
    """A copy of a JSON object in which a field, at any depth, is removed, replaced or added."""
    parent = fields = copy.deepcopy(fields)
    key = draw(st.sampled_from([*parent, "extra"]))
    while isinstance(parent.get(key), dict) and draw(st.booleans()):
        parent = parent[key]
        key = draw(st.sampled_from([*parent, "extra"]))
    if key in parent and draw(st.integers(0, 4)) == 4:
        del parent[key]
    else:
        parent[key] = draw(json_values)
    return fields


@st.composite
def spliced(draw, data):
    """A few of the bytes give way to others."""
    start = draw(st.sampled_from(range(len(data) + 1)))
    pieces = st.sampled_from([b"\n", b"\r", b'"', b"9", b"-", b"\0" * 9, b"\xff", b"[" * 2000])
    new = draw(pieces | st.binary(max_size=3))
    return data[:start] + new + data[start + draw(st.integers(0, 4)) :]
