"""Rebuild the records of a decoded tree, and migrate them to the current definitions of their classes."""

import logging
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from cloudckpt._device.subclasses import has_flatten_protocol, list_safe_globals
from cloudckpt._errors import MismatchError
from cloudckpt._format.nodes import FIELD_KINDS, get_short_name, raise_as_corruption
from cloudckpt._state.containers import contains_target, is_stateful
from cloudckpt._state.markers import PerRank
from cloudckpt._state.restore.plan import ObjectStateMatcher
from cloudckpt._state.restore.type_resolver import TypeResolver, is_still_defined
from cloudckpt._state.stateful import get_state_accessor, get_unwrapped_state_dict
from cloudckpt._state.values.adapters.base import (
    SENTINEL,
    UNSET,
    RecordComponents,
    TypeAdapter,
    get_stored_name,
)
from cloudckpt._state.values.adapters.registry import BUILT_IN_FACTORIES, get_type_adapter
from cloudckpt._state.values.key_path import KeyPath, format_key_path
from cloudckpt._state.values.placeholders import (
    SavedFactory,
    SavedObject,
    SavedRecord,
    SavedSubclass,
    make_unique_key,
    to_plain_key,
    unwrap_object,
)
from cloudckpt._state.values.traversal import (
    contains_match,
    get_items_dict,
    iter_branches,
    needs_target,
    pair_children,
    replace_children,
    resolve_placeholders,
    set_children,
)

_log = logging.getLogger("cloudckpt")

type _MismatchReporter = Callable[[KeyPath, str], None]


def rebuild_registered(saved: Any) -> Any:
    """For `load`: rebuild the records of registered classes, and make plain data of the others."""
    return _RecordRebuilder(TypeResolver(), _raise_mismatch, None).visit(saved, None, ())


def _raise_mismatch(path: KeyPath, text: str) -> None:
    raise MismatchError(f"{format_key_path(path)} {text}.")


def rebuild_records(
    saved: Any,
    target: Any,
    add_mismatch: _MismatchReporter = _raise_mismatch,
    match_object_state: ObjectStateMatcher = lambda target, saved, path: saved,
) -> Any:
    """Return `saved` with its records rebuilt. They may hold placeholders. `target` is not changed.

    A record that cannot be rebuilt is reported as a mismatch, and becomes the target record or plain data.
    """
    rebuilder = _RecordRebuilder(TypeResolver.for_restore(target), add_mismatch, match_object_state)
    rebuilder.collect_object_classes(saved, target)
    return rebuilder.visit(saved, target, ())


def _has_stored_names(saved: Any) -> bool:
    """Whether a decoded value has something inside that is stored by name."""
    return contains_match(saved, lambda item: type(item) in (SavedRecord, defaultdict), keys=True)


class _RecordRebuilder:
    """Resolves the stored names in a decoded tree. `match_object_state` is None if there is no target."""

    def __init__(
        self,
        resolver: TypeResolver,
        add_mismatch: _MismatchReporter,
        match_object_state: ObjectStateMatcher | None,
    ) -> None:
        self._resolver, self._add_mismatch = resolver, add_mismatch
        self._match_object_state = match_object_state
        self._state_cache: dict[int, tuple[Any, Any]] = {}  # by id: each object, with its state
        self._logged_warnings: set[str] = set()

    def collect_object_classes(self, saved: Any, target: Any) -> None:
        """Add the state of each object whose saved state has records to the resolver's search roots."""
        saved = unwrap_object(saved)
        if is_stateful(target := _unwrap_per_rank(target)) and not _has_stored_names(saved):
            return
        branches = iter_branches(saved.data if type(saved) is SavedRecord else saved)
        for _, child, target_child in pair_children(branches, self._get_cached_state(target)):
            if target_child is not None:
                self.collect_object_classes(child, target_child)

    def visit(self, saved: Any, target: Any, path: KeyPath) -> Any:
        kind, target = type(saved), _unwrap_per_rank(target)
        if is_stateful(target):
            if not _has_stored_names(saved):
                return saved
            target = self._get_cached_state(target)
        if kind is SavedObject:
            saved.state = self.visit(saved.state, target, path)
            return saved
        if kind is SavedRecord:
            return self._rebuild_record(saved, target, path)
        if kind is set or kind is frozenset:
            return kind(self._rebuild_keys(saved, path)) if _has_stored_names(saved) else saved
        if (items := get_items_dict(saved)) is not None and _has_stored_names(list(items)):
            keys = self._rebuild_keys(items, path)
            saved = set_children(saved, dict(zip(keys, items.values(), strict=True)))
        if kind is defaultdict:
            self._resolve_factory(saved, target, path)
        if kind is OrderedDict:
            self.visit(vars(saved), None, path)  # a state dict's metadata
        new = {}
        for key, child, target_child in pair_children(iter_branches(saved), target):
            if isinstance(target, defaultdict) and target.default_factory and key not in target:
                new[key] = self._visit_new_key(child, target.default_factory, (*path, key))
            else:
                new[key] = self.visit(child, target_child, (*path, key))
        return replace_children(saved, new)

    def _get_cached_state(self, target: Any) -> Any:
        """Return an object's current state, or any other value unchanged."""
        if (accessor := get_state_accessor(target)) is None:
            return target
        if id(target) not in self._state_cache:
            is_module = isinstance(target, nn.Module)
            get_state = partial(get_unwrapped_state_dict, target) if is_module else accessor.get_state
            state = _call_or_none(get_state)
            self._state_cache[id(target)] = target, state
            self._resolver.add_search_root(state)
        return self._state_cache[id(target)][1]

    def _rebuild_keys(self, keys: Any, path: KeyPath) -> list[Any]:
        rebuilt: dict[Any, None] = {}
        for key in keys:
            with raise_as_corruption():
                hash(plain := to_plain_key(key))
            new = self.visit(key, None, path)
            try:
                hash(new)
            except TypeError:  # the class is unknown, which is already reported, or has become mutable
                new = plain
                if self._match_object_state:
                    self._add_mismatch(path, f"has the key {plain!r}, which cannot be rebuilt as a key")
            rebuilt[make_unique_key(new, rebuilt)] = None
        return list(rebuilt)

    def _resolve_factory(self, saved: "defaultdict[Any, Any]", target: Any, path: KeyPath) -> None:
        factory = saved.default_factory
        if type(factory) is not SavedFactory:
            return
        if isinstance(target, defaultdict) and target.default_factory:
            saved.default_factory = target.default_factory
            return
        name = factory.name
        built_in = BUILT_IN_FACTORIES.get(name)
        saved.default_factory = built_in or self._resolver.resolve_name(name, may_have_moved=False)
        if saved.default_factory is None and self._match_object_state:
            self._add_mismatch(
                path,
                f"is a defaultdict of {get_short_name(name)} in the checkpoint; create it before "
                "restoring. A factory that is a class or a top-level function can be registered instead",
            )

    def _visit_new_key(self, saved: Any, factory: Callable[[], Any], path: KeyPath) -> Any:
        """Restore into what the script's first use of this key of a defaultdict would have made."""
        has_objects = contains_match(saved, lambda item: type(item) is SavedObject)
        if not has_objects and not _has_stored_names(saved):
            return saved
        assert self._match_object_state is not None
        self._resolver.add_search_root(default_value := _call_or_none(factory))
        saved = self.visit(saved, default_value, path)
        return self._match_object_state(default_value, saved, path) if has_objects else saved

    def _rebuild_record(self, saved: SavedRecord, target: Any, path: KeyPath) -> Any:
        cls = self._resolve_class(saved, target, path)
        adapter = get_type_adapter(type(cls) if saved.kind == "code" else cls) if cls is not None else None
        is_same_adapter = adapter is get_type_adapter(type(target))
        template = target if adapter and is_same_adapter and adapter.get_named_object(target) is cls else None
        current = RecordComponents(None, {})
        if adapter and template is not None:
            current = _call_or_none(partial(adapter.decompose, template)) or current
        saved.data = self.visit(saved.data, target if adapter is None else current.data, path)
        saved.attributes = self.visit(saved.attributes, current.attributes, path)

        name = get_short_name(saved.name)
        is_withheld = saved.kind in ("secret", "subclass") and saved.data is None
        if is_withheld and template is None:
            adapter = None
        if adapter is None or (saved.kind == "custom" and adapter.kind != "custom"):
            if not self._match_object_state:
                return saved.to_plain()
            functions = ", to_plain, from_plain" if saved.kind == "custom" else ""
            problem = f"which nothing here can rebuild; call cloudckpt.register({name}{functions}) first"
            if is_withheld:
                problem = "a secret that is never stored; put it into the state before restoring"
        else:
            try:
                return self._build_instance(adapter, cls, saved, template, current, path)
            except Exception as error:  # the class has changed, or `from_plain` has raised
                problem = f"which cannot be rebuilt: {error if type(error) is ValueError else repr(error)}"
        self._add_mismatch(path, f"is a {name} in the checkpoint, {problem}")
        return target if get_type_adapter(type(target)) else saved.to_plain()

    def _build_instance(
        self,
        adapter: TypeAdapter,
        cls: Any,
        saved: SavedRecord,
        template: Any,
        current: RecordComponents,
        path: KeyPath,
    ) -> Any:
        if adapter.kind == "custom":  # it may have been saved before it was registered
            components = RecordComponents(saved.to_plain(), {})
        elif adapter.kind == saved.kind or (adapter.kind in FIELD_KINDS and saved.kind in FIELD_KINDS):
            components = RecordComponents(saved.data, saved.attributes)
        else:
            raise ValueError(f"it was stored as {saved.kind!r}, and is now {adapter.kind!r}")
        if not adapter.is_opaque:
            if self._match_object_state:
                self._warn_about_missing_objects(components.data, current.data, path)
            components = self._migrate_fields(adapter, cls, components, current, path)
            return adapter.build(cls, components, template)

        def build(data: Any, attributes: dict[str, Any]) -> Any:
            return adapter.build(cls, RecordComponents(data, attributes), template)

        if not saved.has_tensors:
            return build(*resolve_placeholders(list(components), dict[str, Any]().__getitem__))
        if self._match_object_state and template is not None:
            data = self._match_object_state(current.data, components.data, path)
            components = components._replace(data=data)
        saved.data, saved.attributes = components
        saved.build = build
        return saved

    def _warn_about_missing_objects(self, saved: Any, target: Any, path: KeyPath) -> None:
        for key, child, target_child in pair_children(iter_branches(saved), target):
            if type(child) is SavedObject and not is_stateful(_unwrap_per_rank(target_child)):
                text = f"gets only the state dict of the saved {key!r}. Create that object before restoring"
                self._warn_once(path, text)

    def _resolve_class(self, saved: SavedRecord, target: Any, path: KeyPath) -> Any:
        """Return the class that the record's name now refers to or, for code, the named object itself."""
        adapter = get_type_adapter(type(target))
        is_same_kind = adapter and (adapter.kind == "code") == (saved.kind == "code")
        target_class = adapter.get_named_object(target) if adapter and is_same_kind else None
        if target_class is not None and get_stored_name(target_class) == saved.name:
            return target_class
        found = self._resolver.resolve_name(saved.name, may_have_moved=False)
        if found is not None and (saved.kind == "code" or isinstance(found, type)):
            return found
        # One sentinel never replaces another, since its identity is its value.
        if adapter and target_class is not None and not isinstance(target_class, SENTINEL):
            is_undefined = not is_still_defined(saved.name, target_class)
            if is_undefined and get_short_name(get_stored_name(target_class)) == get_short_name(saved.name):
                return target_class
            fields = adapter.get_field_defaults(target_class)
            is_compatible = adapter.kind == saved.kind and (fields is None or set(fields) == set(saved.data))
            if saved.kind == "code" or (is_undefined and is_compatible):
                self._warn_once(
                    path,
                    f"was saved as {saved.name} and is restored as {get_stored_name(target_class)}. If the "
                    "two are meant to differ, pass the first to cloudckpt.register",
                )
                return target_class
        found = self._resolver.resolve_name(saved.name)
        return found if saved.kind == "code" or isinstance(found, type) else None

    def _migrate_fields(
        self,
        adapter: TypeAdapter,
        cls: Any,
        saved: RecordComponents,
        current: RecordComponents,
        path: KeyPath,
    ) -> RecordComponents:
        """Return the saved components, migrated to a class that has gained or lost fields."""
        data, attributes, name = saved.data, dict(saved.attributes), cls.__qualname__
        if (fields := adapter.get_field_defaults(cls)) is not None:
            data, rest = {}, dict(saved.data)
            for field, default in fields.items():
                if field in rest or field in attributes:
                    data[field] = (rest if field in rest else attributes).pop(field)
                elif field in (current.data or ()):
                    data[field] = self._report_new_field(current.data[field], name, field, path)
                elif default is None:
                    raise ValueError(f"it has no value for the new field {field!r}. Give that a default")
                elif (value := default()) is not UNSET:
                    data[field] = self._report_new_field(value, name, field, path)
            for field, value in rest.items():
                if field in current.attributes or adapter.allows_extra_fields(cls):
                    (attributes if field in current.attributes else data)[field] = value
                elif needs_target(value):
                    self._add_mismatch((*path, field), "is only in the checkpoint")
                else:
                    self._warn_once(path, f"drops the saved {field!r}, which is no longer a field of {name}")
        for field, value in current.attributes.items():
            if field not in attributes and not field.endswith("__"):
                attributes[field] = self._report_new_field(value, name, field, path)
        return RecordComponents(data, attributes)

    def _report_new_field(self, value: Any, name: str, field: str, path: KeyPath) -> Any:
        if contains_target(value):
            self._add_mismatch((*path, field), "is not in the checkpoint")
        else:
            self._warn_once(path, f"keeps this launch's {field!r}, which the saved {name} lacks")
        return value

    def _warn_once(self, path: KeyPath, text: str) -> None:
        if text not in self._logged_warnings:  # once, and not for each item of a long list
            self._logged_warnings.add(text)
            _log.warning("%s %s.", format_key_path(path), text)


def _unwrap_per_rank(target: Any) -> Any:
    return _unwrap_per_rank(target.value) if isinstance(target, PerRank) else target


def _call_or_none(function: Callable[[], Any]) -> Any:
    """Return `function()`, or None if it raises. A target without a state yet can still be restored."""
    try:
        return function()
    except Exception:
        _log.debug("Could not read the state of a target.", exc_info=True)
        return None


def resolve_tensor_classes(subclasses: list[SavedSubclass], target: Any) -> None:
    """Set the `cls` and `context` of each of a decoder's `subclasses`, or else its `error_message`.

    The candidates are the classes that `target` references, and those that the program has declared.
    """
    if not subclasses:
        return
    sources = {"target": target, "declared": list_safe_globals()}
    resolver = TypeResolver()
    resolver.add_search_root(sources)

    def record_error(path: KeyPath, text: str) -> None:
        subclasses[path[0]].error_message = f"is a tensor whose context holds a value that {text}"

    contexts = rebuild_records([subclass.context for subclass in subclasses], sources, record_error)
    for subclass, context in zip(subclasses, contexts, strict=True):
        cls, name = resolver.resolve_name(subclass.name), get_short_name(subclass.name)
        if not has_flatten_protocol(cls):
            subclass.error_message = (
                f"holds a {name} in the checkpoint, a class of tensor that nothing here shows; import "
                f"its library, or call cloudckpt.register({name}) first"
            )
        for component in subclass.components.values():
            if component.subclass and not subclass.error_message:
                subclass.error_message = component.subclass.error_message
        subclass.context, subclass.cls = context, None if subclass.error_message else cls
