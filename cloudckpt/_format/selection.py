"""Filter a stored tree by the dotted path patterns in `only`, such as "model.*.bias".

A value's *name* is the keys that lead to it, joined by dots. So it makes no difference whether a dot lies
between two keys or inside one, as it does in a module's state dict.
"""

import difflib
import fnmatch
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from cloudckpt._config.values import format_suggestion
from cloudckpt._format import nodes
from cloudckpt._format.manifest import ManifestContent
from cloudckpt._format.nodes import RawNode, SelectionNode, parse_node
from cloudckpt._format.outline import format_key

_WILDCARD = re.compile(r"[*?[]")
_SEPARATOR = re.compile(r"[./]")  # the slash is for the subdirectories of a Folder
_MAX_SUGGESTIONS = 20


class PathPatterns:
    """A set of literal paths and wildcard paths."""

    def __init__(self, literals: set[str], wildcards: set[str]) -> None:
        self._literal_paths = literals
        self._ancestor_names = {ancestor for path in literals for ancestor in _iter_ancestor_names(path)}
        self._wildcard_patterns = {path: _compile_pattern(path) for path in wildcards}
        self._wildcard_prefixes = tuple(_WILDCARD.split(path)[0] for path in self._wildcard_patterns)

    def find_matches(self, name: str, has_children: Callable[[], bool] = lambda: False) -> list[str]:
        """Return the paths that select the whole value, because they match `name` or an ancestor's name."""
        found = [path for path in (*_iter_ancestor_names(name), name) if path in self._literal_paths]
        for path, matches in self._wildcard_patterns.items():
            # "model.*" is the whole model, so that it restores just as "model" does.
            if matches.match(name) or (path.endswith("*") and matches.match(f"{name}.") and has_children()):
                found.append(path)
        return found

    def may_match_descendant(self, name: str) -> bool:
        if name in self._ancestor_names or name.startswith(self._wildcard_prefixes):
            return True
        return any(start.startswith(f"{name}.") for start in self._wildcard_prefixes)


def suggest_paths(path: str, top_level: Collection[str], names: Collection[str]) -> str:
    """Return a sentence that lists the valid names at the first component of `path` that is unknown."""
    for ancestor in reversed(list(_iter_ancestor_names(path))):
        prefix = path[: len(ancestor) + 1]
        suffixes = (name[len(prefix) :] for name in names if name.startswith(prefix))
        if valid := {prefix + suffix.partition(".")[0] for suffix in suffixes}:
            word = prefix + path[len(prefix) :].partition(".")[0]
            break
    else:
        word, valid = path.partition(".")[0], set(top_level)
    closest = difflib.get_close_matches(word, valid, _MAX_SUGGESTIONS, cutoff=0)
    more = f" There are {len(valid) - len(closest)} more." if len(valid) > len(closest) else ""
    return format_suggestion(word, closest) + more


def _iter_ancestor_names(name: str) -> Iterator[str]:
    return (name[: boundary.start()] for boundary in _SEPARATOR.finditer(name))


def _compile_pattern(path: str) -> re.Pattern[str]:
    return re.compile("|".join(fnmatch.translate(path + end) for end in ("", f"{_SEPARATOR.pattern}*")))


# Reserved keys, such as the loop's position. No wildcard may bring them into the user's state.
_RESERVED_PREFIX = "cloudckpt."


def get_top_level_names(content: ManifestContent) -> list[str]:
    """The state's keys as `show` prints them."""
    return [format_key(key) for key, _ in content.tree["dict"]]


class Selection:
    """`content` holds the top-level items at `indices`, and then all that the dotted `paths` match."""

    def __init__(self, content: ManifestContent, indices: Sequence[int], paths: Collection[str]) -> None:
        # A path that equals a name is taken literally, whatever characters it holds.
        self._filter_tree(content, indices, set(paths), set())
        if wildcards := set(filter(_WILDCARD.search, self.unmatched_paths)):
            self._filter_tree(content, indices, set(paths) - wildcards, wildcards)

    def _filter_tree(
        self, content: ManifestContent, indices: Sequence[int], literals: set[str], wildcards: set[str]
    ) -> None:
        """One traversal of the tree, which enters only the nodes that some path may match."""
        self.unmatched_paths = literals | wildcards
        self.visited_names: list[str] = []  # for suggestions
        self._patterns = PathPatterns(literals, wildcards)
        self._ranks = content.ranks  # read lazily, so they are copied only to be filtered
        self._per_rank_indices: set[int] = set()
        includes_reserved = any(path.startswith(_RESERVED_PREFIX) for path in self.unmatched_paths)
        pairs = content.tree["dict"]
        selected = {index: pairs[index] for index in indices}
        for index, (key, node) in enumerate(pairs):
            if includes_reserved or not format_key(key).startswith(_RESERVED_PREFIX):
                for kept in self._filter_node(node, format_key(key), index in selected):
                    selected[index] = [key, kept]
        tree = self._make_selection(list(selected.values()), "")
        self.content = ManifestContent(tree, content.tensors, self._ranks)

    def _make_selection(self, pairs: list[Any], prefix: str, metadata: RawNode = None) -> SelectionNode:
        patterns = self._patterns
        return SelectionNode("", pairs, lambda key: bool(patterns.find_matches(f"{prefix}{key}")), metadata)

    def _filter_node(self, node: Any, name: str, is_selected: bool) -> list[Any]:
        """Return the filtered node in a list, which is empty if nothing is selected."""
        self.visited_names.append(name)
        # `_has_children` reads every rank manifest for a per-rank value, so it is evaluated lazily.
        matched_paths = self._patterns.find_matches(name, lambda: self._has_children(node))
        self.unmatched_paths.difference_update(matched_paths)
        if not matched_paths and not is_selected:
            may_match = self._patterns.may_match_descendant(name)
            return self._filter_children(node, name, False) if may_match else []
        if self.unmatched_paths and self._patterns.may_match_descendant(name):
            self._filter_children(node, name, True)  # only to learn whether another path matches too
        return [node]

    def _has_children(self, raw: RawNode) -> bool:
        match node := parse_node(raw):
            case nodes.PerRankNode(index=index):
                return any(self._has_children(rank.values[index]) for rank in self._ranks)
            case nodes.ObjectNode(state=state):
                return self._has_children(state)
        return node.get_items() is not None

    def _filter_children(self, raw: RawNode, name: str, is_selected: bool) -> list[RawNode]:
        node = parse_node(raw)
        if isinstance(node, nodes.PerRankNode):
            return [raw] if self._filter_rank_values(node.index, name, is_selected) else []
        if isinstance(node, nodes.ObjectNode):
            return self._filter_children(node.state, name, is_selected)
        pairs = [
            [key, kept]
            for key, child in node.get_items() or ()
            for kept in self._filter_node(child, f"{name}.{format_key(key)}", is_selected)
        ]
        if not pairs:
            return []
        if isinstance(node, nodes.FolderNode):  # a restore keeps other files, so a subset is a `Folder` too
            return [{node.tag: pairs + node.get_mode_entries()}]
        metadata = node.metadata if isinstance(node, nodes.StateDictNode) else None
        return [self._make_selection(pairs, f"{name}.", metadata)]

    def _filter_rank_values(self, index: int, name: str, is_selected: bool) -> bool:
        """A path names no rank. It applies to the value of each."""
        if index in self._per_rank_indices:  # a cycle would never end
            raise ValueError("a per-rank value is used twice")
        if not self._per_rank_indices:
            self._ranks = [replace(rank, values=list(rank.values)) for rank in self._ranks]
        self._per_rank_indices.add(index)
        found = [self._filter_children(rank.values[index], name, is_selected) for rank in self._ranks]
        if not is_selected:
            for rank, kept in zip(self._ranks, found, strict=True):
                rank.values[index] = kept[0] if kept else self._make_selection([], f"{name}.")
        return any(found)
