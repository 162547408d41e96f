"""The node schema agrees with the handlers, and rejects a body of the wrong structure."""

import pytest

import cloudckpt
from cloudckpt._format import nodes, outline
from cloudckpt._state.handlers.registry import HANDLERS
from cloudckpt._state.handlers.scalar import STDLIB_HANDLERS


def test_every_tag_of_the_schema_has_a_handler():
    assert {*nodes._PARSERS, *nodes.SCALAR_PARSERS} <= {handler.tag for handler in HANDLERS}
    assert {handler.tag for handler in STDLIB_HANDLERS} == outline._ARGUMENT_TAGS


@pytest.mark.parametrize(
    "raw",
    [
        {},
        {"deque": [[1]]},
        {"deque": [[1], 2, 3]},
        {"deque": "ab"},
        {"default_dict": [[], 1]},
        {"parameter": [{"tensor": "weight"}, 1]},
        {"per_rank": -1},
        {"joined": "0"},
        {"record": ["pickle", "module:Class", None, []]},
        {"sparse": ["sparse_coo", [-1], False, []]},
    ],
    ids=str,
)
def test_a_malformed_node_is_rejected(raw):
    with pytest.raises(cloudckpt.CorruptionError, match="malformed"), nodes.raise_as_corruption():
        nodes.parse_node(raw)
