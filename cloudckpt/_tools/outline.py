"""Outlines of checkpoints, restricted to the --only selection. They are built from the manifests alone."""

from collections.abc import Sequence

from cloudckpt._errors import ConfigError
from cloudckpt._format.manifest import ManifestContent
from cloudckpt._format.nodes import raise_as_corruption
from cloudckpt._format.outline import OutlineBuilder, OutlineEntry, OutlinePath
from cloudckpt._format.selection import Selection, get_top_level_names, suggest_paths

type Outline = dict[OutlinePath, OutlineEntry]


def build_outline(content: ManifestContent, only: Sequence[str] = ()) -> Outline:
    return build_outlines([content], only)[0]


def build_outlines(contents: Sequence[ManifestContent], only: Sequence[str]) -> list[Outline]:
    with raise_as_corruption():
        return [_collect_entries(content) for content in apply_selection(contents, only)]


def classify_change(a: OutlineEntry | None, b: OutlineEntry | None) -> str | None:
    """Return the kind of change from `a` to `b`, or None if they are equal."""
    if a is None or b is None:
        return "added" if a is None else "removed"
    if a.tensor and b.tensor and (a.tensor.dtype, a.tensor.shape) == (b.tensor.dtype, b.tensor.shape):
        shards_a, shards_b = ({(s.offset, s.size): s.chunks for s in t.shards} for t in (a.tensor, b.tensor))
        if shards_a.keys() != shards_b.keys():
            return "resharded"  # the chunk boundaries differ, so the hashes are not comparable
        return None if shards_a == shards_b else "changed"
    return None if a == b else "changed"


def apply_selection(contents: Sequence[ManifestContent], only: Sequence[str]) -> Sequence[ManifestContent]:
    """Each name in `only` must exist in at least one of the checkpoints. An empty `only` selects all."""
    if not only:
        return contents
    keys = [get_top_level_names(content) for content in contents]
    all_keys = {key for names in keys for key in names}
    paths = [path for path in only if path not in all_keys]
    selections = [
        Selection(content, [index for index, key in enumerate(names) if key in only], paths)
        for content, names in zip(contents, keys, strict=True)
    ]
    for path in paths:
        if all(path in selection.unmatched_paths for selection in selections):
            names = [name for selection in selections for name in selection.visited_names]
            advice = suggest_paths(path, all_keys, names)
            raise ConfigError(f"--only names {path!r}, which the checkpoint lacks. {advice}")
    return [selection.content for selection in selections]


def _collect_entries(content: ManifestContent) -> Outline:
    builder = OutlineBuilder(content)
    builder.add_node((), content.tree)
    builder.entries.pop((), None)  # an empty state has no entries
    return builder.entries
