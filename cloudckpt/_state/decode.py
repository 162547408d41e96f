"""Decode a stored tree to Python values, with placeholders for the tensors that are not read yet."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from cloudckpt._errors import CorruptionError, MismatchError
from cloudckpt._format.manifest import ManifestContent
from cloudckpt._format.nodes import MAX_DEPTH, RawNode, SelectionNode, raise_as_corruption
from cloudckpt._format.selection import Selection, suggest_paths
from cloudckpt._state.encode import encode_key
from cloudckpt._state.handlers.base import DecodeContext
from cloudckpt._state.handlers.registry import get_tag_decoder
from cloudckpt._state.values.adapters.registry import get_type_adapter
from cloudckpt._state.values.placeholders import SavedSelection, make_unique_key, to_plain_key

type SelectionSpec = str | Iterable[Any] | None


def get_top_level_nodes(content: ManifestContent) -> dict[Any, Any]:
    """Map each key of the state, as plain data, to its key and value nodes."""
    if type(content.tree) is not dict or list(content.tree) != ["dict"]:
        raise CorruptionError("its tree is not a dict")
    with raise_as_corruption():
        decoder = Decoder(content, None)
        pairs: dict[Any, Any] = {}
        for key, value in content.tree["dict"]:
            pairs[make_unique_key(to_plain_key(decoder.decode_key(key)), pairs)] = [key, value]
        return pairs


def decode_state(content: ManifestContent, rank: int | None, only: SelectionSpec = None) -> dict[Any, Any]:
    """Decode the state or its selection `only`, for a caller that needs no classes of records."""
    return Decoder(select_content(content, only, "the checkpoint"), rank).decode_tree()


def select_content(content: ManifestContent, only: SelectionSpec, description: str) -> ManifestContent:
    """Reduce the tree to the keys and paths in `only`, as this torch may lack a dtype of the rest."""
    top_level = get_top_level_nodes(content)  # which also validates the root
    if only is None:
        return content
    indices = {key: index for index, key in enumerate(top_level)}
    requested = [_find_plain_key(top_level, key) for key in ([only] if isinstance(only, str) else only)]
    keys = [indices[key] for key in requested if key in indices]
    others = [key for key in requested if key not in indices]
    with raise_as_corruption():
        selection = Selection(content, keys, [path for path in others if isinstance(path, str)])
    for key in others:
        if not isinstance(key, str) or key in selection.unmatched_paths:
            advice = suggest_paths(str(key), list(map(str, indices)), selection.visited_names)
            raise MismatchError(f"only= names {key!r}, which {description} lacks. {advice}")
    return selection.content


def _find_plain_key(top_level: dict[Any, Any], key: Any) -> Any:
    """Return the plain data that represents a key such as an enum member."""
    if not get_type_adapter(type(key)):
        return key
    node = encode_key(key)
    return next((plain for plain, pair in top_level.items() if pair[0] == node), key)


def decode_node(content: ManifestContent, node: Any, rank: int | None = None) -> Any:
    with raise_as_corruption():
        return Decoder(content, rank).decode(node)


class Decoder(DecodeContext):
    """Traverses a stored tree, parses each node, and dispatches it to the handler of its tag."""

    def decode_tree(self) -> dict[Any, Any]:
        """Decode the state. A per-rank value is a list if `rank` is None and several ranks saved."""
        with raise_as_corruption():
            state: dict[Any, Any] = self.decode(self.content.tree)
        return state

    def decode(self, raw: RawNode) -> Any:
        cls = type(raw)
        if cls is not dict and cls is not list:
            return self._decode_selection(raw) if cls is SelectionNode else raw
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        if cls is dict:
            ((tag, body),) = raw.items()
            parse, decode = get_tag_decoder(tag)
            value = decode(parse(tag, body), self)
        else:
            value = self.decode_items(raw)
        self._depth -= 1
        return value

    def _decode_selection(self, node: SelectionNode) -> SavedSelection:
        selection = SavedSelection(self.decode_pairs(node.pairs))
        selection.is_selected = node.is_selected
        if node.metadata is not None:
            selection._metadata = OrderedDict(self.decode(node.metadata))
        return selection
