"""The `Handler` interface, and the contexts through which a handler processes a value's children.

`Encoder`, `Decoder` and `Matcher` implement the contexts. They dispatch through the registry, which imports
every handler, so the handlers depend only on these base classes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cloudckpt._format.manifest import ManifestContent
from cloudckpt._format.nodes import JSON_SCALAR_TYPES, RawNode
from cloudckpt._state.restore.plan import RestorePlan
from cloudckpt._state.values.collector import TensorCollector
from cloudckpt._state.values.key_path import KeyPath
from cloudckpt._state.values.placeholders import (
    Placeholder,
    SavedSubclass,
    make_constant_placeholder,
    make_unique_key,
)

type Setter = Callable[[Any], None]


class EncodeContext(ABC):
    """The state of one traversal that encodes `state`."""

    def __init__(self, collector: TensorCollector, state: Mapping[Any, Any]) -> None:
        self.collector, self.state = collector, state
        self.per_rank_nodes: list[RawNode] = []
        self.record_paths: dict[str, KeyPath] = {}  # each record's class name, with its first path
        self.optimizers: list[Any] = []  # those encoded so far, and those in the attributes of objects
        self.modules: list[Any] = []  # likewise
        self.owned_optimizers: list[Any] = []  # in the attributes of the objects that are being encoded
        self.in_key = False  # inside a mapping's key or a set's member
        self.code_reference_depth = 0  # how many enclosing values allow classes and functions
        self._depth = 0

    @abstractmethod
    def encode(self, value: Any, path: KeyPath) -> RawNode: ...

    @abstractmethod
    def encode_items(self, values: Iterable[Any], path: KeyPath) -> list[RawNode]: ...

    def encode_key(self, key: Any, path: KeyPath) -> RawNode:
        outer, self.in_key = self.in_key, True
        node = self.encode(key, path)
        self.in_key = outer
        return node

    def encode_pairs(self, items: Iterable[tuple[Any, Any]], path: KeyPath) -> list[Any]:
        return [
            [
                key if type(key) is str and key.isascii() else self.encode_key(key, (*path, key)),
                self.encode(value, (*path, key)),
            ]
            for key, value in items
        ]


class DecodeContext(ABC):
    """The state of one traversal that decodes a tree of `content` for `rank`, or for all ranks if None."""

    def __init__(self, content: ManifestContent, rank: int | None) -> None:
        self.content, self.rank = content, rank
        self.per_rank_count = 0  # of the per-rank values decoded so far
        self.placeholder_count = 0
        # What must be resolved against the script's classes, so that no later stage searches the tree for it.
        self.has_stored_names = False  # whether a record or a defaultdict was decoded
        self.subclasses: list[SavedSubclass] = []  # the inner ones first
        self.shared_values: dict[object, Any] = {}  # the values that tied placeholders share
        self.in_key = False  # inside a mapping's key or a set's member
        self._depth = 0
        self._used_references: set[object] = set()

    @abstractmethod
    def decode(self, raw: RawNode) -> Any: ...

    def decode_items(self, items: Iterable[RawNode]) -> list[Any]:
        # Bare scalars skip the call of `decode`, which matters in a list of a million numbers.
        return [raw if type(raw) in JSON_SCALAR_TYPES else self.decode(raw) for raw in items]

    def decode_key(self, raw: RawNode) -> Any:
        outer, self.in_key = self.in_key, True
        key = self.decode(raw)
        self.in_key = outer
        return key

    def decode_pairs(self, pairs: Any) -> dict[Any, Any]:
        # On a Python without frozendict, the substitute for one may equal another key.
        items: dict[Any, Any] = {}
        for raw, value in pairs:
            key = raw if type(raw) in JSON_SCALAR_TYPES else make_unique_key(self.decode_key(raw), items)
            items[key] = value if type(value) in JSON_SCALAR_TYPES else self.decode(value)
        return items

    def create_placeholder(
        self, handler: "Handler", names: tuple[str, ...], build: Callable[..., Any], may_be_tied: bool = False
    ) -> Placeholder:
        """Return a placeholder for the value that `build` makes from the tensors in `names`."""
        for name in names:
            if name not in self.content.tensors:
                raise ValueError(f"there is no tensor {name!r}")
            if not may_be_tied:
                self.reject_reuse(name)
        self.placeholder_count += 1
        return Placeholder(handler.tag, names, build, handler.needs_target)

    def reject_reuse(self, reference: object) -> None:
        """Reject a second use. It could be a cycle, or let a small manifest fill the memory with copies."""
        if reference in self._used_references:
            raise ValueError(f"{reference!r} is used twice")
        self._used_references.add(reference)


class MatchContext(ABC):
    """The state of the traversal that matches saved values to their targets, and fills `plan`."""

    def __init__(self, plan: RestorePlan, is_imported: bool) -> None:
        self.plan = plan
        self.is_imported = is_imported  # whether an import or DCP wrote the checkpoint

    @abstractmethod
    def match(self, target: Any, saved: Any, path: KeyPath, assign: Setter) -> None:
        """Plan the restore of `saved` into `target`. `assign` replaces `target` in its parent."""

    @abstractmethod
    def match_immediately(self, target: Any, saved: Any, path: KeyPath, assign: Setter) -> None:
        """`match` with nothing deferred, for a caller whose load action must follow the value's."""

    @abstractmethod
    def match_object_state(self, target: Any, saved: Any, path: KeyPath) -> Any:
        """Return the value to pass to the object whose current state is, or contains, `target`."""

    @abstractmethod
    def defer_match(self, match: Callable[..., None], *arguments: Any) -> None:
        """Call `match(*arguments)` after all modules are matched."""

    @abstractmethod
    def create_encoder(self) -> EncodeContext:
        """Return a new encoder, to compare a target with a stored node."""


class Handler(ABC):
    """Encodes and decodes one type of value. A restore replaces the target with the decoded value."""

    tag = ""  # empty if the node is bare JSON
    types: tuple[type, ...] = ()  # exact classes, since a subclass would not be restored as itself
    base_types: tuple[type, ...] = ()  # it is also tried for their subclasses that no handler lists
    can_be_key = False  # whether its values may be keys of a mapping and members of a set, or inside those
    allows_code_references = False  # whether classes and functions inside its values are stored, by name
    needs_target = False  # whether its placeholders are a mismatch where the state has no target for them

    def can_encode(self, value: Any, encoder: EncodeContext) -> bool:
        """Whether this handler encodes `value`. If not, the next one in the registry is tried."""
        return True

    @abstractmethod
    def encode(self, value: Any, encoder: EncodeContext, path: KeyPath) -> RawNode:
        """Return the node of `value`, including its tag."""

    @abstractmethod
    def decode(self, node: Any, decoder: DecodeContext) -> Any:
        """Return the value of a parsed node, or a `Placeholder`. A malformed node may raise any error."""


class InPlaceHandler(Handler):
    """A handler whose targets are restored in place, because the training code references them.

    Its `decode` returns a `Placeholder` or a `SavedObject`, which `match` receives.
    """

    needs_target = True

    def is_target(self, value: Any) -> bool:
        """Whether this handler restores `value`. If not, the next one in the registry is tried."""
        return isinstance(value, self.types)

    @abstractmethod
    def match(self, target: Any, saved: Any, matcher: MatchContext, path: KeyPath, assign: Setter) -> None:
        """Add the destinations, load actions and mismatches of `target` to the plan. Change nothing."""

    def match_in_object(self, target: Any, saved: Any, matcher: MatchContext, path: KeyPath) -> Any:
        """Match a `target` inside an object's state, and return the value to pass to that object.

        `NotImplemented` makes the matcher treat `target` like plain data.
        """
        matcher.match_immediately(target, saved, path, lambda _: None)  # the owner may read it as it loads
        return make_constant_placeholder(target)
