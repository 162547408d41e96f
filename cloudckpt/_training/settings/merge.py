"""The three-way merge of the previous launch's initial values, this launch's, and the restored ones."""

import ast
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import torch

from cloudckpt._state.containers import overwrite_plain_value
from cloudckpt._training.settings.generated import MAX_EDITED_ITEMS, LaunchContext, is_job_setting
from cloudckpt._training.settings.snapshot import (
    HASH_PREFIX,
    Role,
    SettingNode,
    has_separate_content,
    rebuild_value,
    write_children,
    write_content,
)

IGNORED_PREFIX = "ignored "  # of the stored name of an initial value that did not apply
ANY_TEXT = "*"  # under such a name, it marks a value that has changed while the inputs have not
INPUTS_NAME = "inputs"  # the stored name of the record of the launch's inputs
_DEVICE_OPTIONS = ("capturable", "foreach", "fused")  # a restore keeps this launch's values

type NodePair = tuple[Any, SettingNode, SettingNode]  # a key of the state, with its new and restored nodes


@dataclass
class MergePlan:
    """The decisions of rank 0, which every rank applies. All names are key paths."""

    applied: dict[str, str] = field(default_factory=dict)  # each gets this launch's value, with a description
    removed: set[str] = field(default_factory=set)
    scaled_rates: dict[str, float] = field(default_factory=dict)
    ignored: dict[str, str] = field(default_factory=dict)  # each keeps the restored value, with a description
    conflicts: dict[str, str] = field(default_factory=dict)  # changes that the restored state cannot follow
    job_changes: list[str] = field(default_factory=list)  # the applied changes that make it another job
    # These values still derive from the previous launch's initial ones, so the next merge must use those.
    inherited: list[str] = field(default_factory=list)
    variable_names: set[str] = field(default_factory=set)  # the stored names that get `ANY_TEXT`


class StoredSettings:
    """The texts that a checkpoint stores, with a lookup of those at or below a key path."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        # Release 1.1 also stored the class name of each record.
        self.texts = {name: text for name, text in texts.items() if not name.endswith("[(class)]")}
        self.input_record = self.texts.pop(INPUTS_NAME, None)
        self._names = sorted(self.texts)

    def get_subtree(self, name: str) -> dict[str, str]:
        start, end = bisect_left(self._names, name), bisect_left(self._names, name + "\\")  # "\\" follows "["
        return {name: self.texts[name] for name in self._names[start:end]}


class MergePlanner:
    """Compares the `new` nodes of this launch and the `restored` ones with the `previous` launch's texts."""

    def __init__(self, previous: StoredSettings, context: LaunchContext) -> None:
        self._previous, self._context = previous, context
        self._plan = MergePlan()
        self._is_schedule_edited = False
        self._generated_reason = "no input assigns it, and it may be generated at each launch"
        if context.is_unchanged:
            self._generated_reason = "the command, the sources and the config files are unchanged"

    def create_plan(self, pairs: list[NodePair], others: list[SettingNode]) -> MergePlan:
        """`others` has the restored nodes under the keys that the script's state lacked."""
        self._is_schedule_edited = self._has_edited_schedule([new for _, new, _ in pairs])
        for key, new, restored in pairs:
            is_empty = new.text == "None" or (new.children == {} and new.content is new.value)
            if is_empty and new.name not in self._previous.texts:
                # A placeholder, as in {"config": None}, asks for the checkpoint's container.
                self._plan.inherited.append(new.name)
            else:
                self._merge_node(key, new, restored)
        plan = self._plan
        added = [n.name for _, n, r in pairs if self._is_added(n) and n.get_texts() == r.get_texts()]
        plan.applied |= dict.fromkeys(added, "is new")
        for node in others:
            if added and self._previous.get_subtree(node.name) not in ({}, node.get_texts()):
                plan.conflicts[node.name] = (
                    "was removed, and holds a trained value; if it is renamed, undo that"
                )
            # A script without an optimizer may restore a part of the state in order to read the rest.
            elif self._is_removed(node) and any(new.contains_role(Role.GROUP_LIST) for _, new, _ in pairs):
                plan.removed.add(node.name)
        marked = {name for name, text in self._previous.texts.items() if text == ANY_TEXT}
        plan.variable_names |= marked - {IGNORED_PREFIX + name for name in plan.applied}
        return plan

    def _is_added(self, new: SettingNode) -> bool:
        return bool(new.get_texts()) and not (new.is_released or self._previous.get_subtree(new.name))

    def _is_removed(self, restored: SettingNode) -> bool:
        """Whether the user removed a value that training has not changed. A script may set one only once."""
        is_conditional = self._context.needs_literal or self._context.known_step is not None
        has_data = any(
            n.text is None and n.children is None and type(n.value) is not set for n in restored.iter_nodes()
        )
        return (
            not (is_conditional or has_data)
            and {} != self._previous.get_subtree(restored.name) == restored.get_texts()
        )

    def _has_edited_schedule(self, roots: list[SettingNode]) -> bool:
        """The numbers of optimizers and schedulers derive from each other, so all apply or none does."""
        is_edited = is_resized = False
        for parent in (node for root in roots for node in root.iter_nodes() if node.role is not Role.PLAIN):
            for key, node in (parent.children or {}).items():
                old_text = self._previous.texts.get(node.name)
                if key in _DEVICE_OPTIONS or node.text in (None, old_text):
                    continue
                if old_text is None:
                    is_resized |= parent.role is Role.SCHEDULE  # a new milestone
                elif parent.role is Role.SCHEDULER and key == "last_epoch":
                    return False  # the script has advanced the scheduler to the checkpoint's step itself
                elif self._has_literal(key, _parse_text(old_text), node):
                    is_edited = True
                else:
                    pairs = _pair_changed_numbers(_parse_text(old_text), node.content)
                    if parent.role is not Role.GROUP and any(self._context.follows_step(*p) for p in pairs):
                        return False  # such as `T_max=total - start`
                    is_edited |= not (self._needs_literal(node) or self._are_generated(pairs))
            if parent.role is Role.SCHEDULE and parent.children is not None:  # a removed milestone
                is_resized |= bool(self._previous.get_subtree(parent.name).keys() - parent.get_texts().keys())
        return is_edited or (is_resized and not self._context.needs_literal)

    def _are_generated(self, pairs: list[tuple[float, float]]) -> bool:
        context = self._context
        return bool(pairs) and all(
            context.is_generated_number(*pair, is_count=True)
            or (type(pair[1]) is float and context.follows_step(*pair))
            for pair in pairs
        )

    def _has_literal(self, key: Any, old: Any, new: SettingNode) -> bool:
        was_ignored = self._previous.texts.get(IGNORED_PREFIX + new.name) == new.text
        return new.children is None and not was_ignored and self._context.has_literal(key, old, new.content)

    def _needs_literal(self, new: SettingNode) -> bool:
        """A value that the previous launch ignored needs one too: what made it look generated may be gone."""
        ignored_texts = self._previous.get_subtree(IGNORED_PREFIX + new.name)
        texts = {IGNORED_PREFIX + name: text for name, text in new.get_texts().items()}
        is_variable = ANY_TEXT in ignored_texts.values() or self._context.rank_ratio != 1
        return self._context.needs_literal or (
            bool(ignored_texts) and (ignored_texts == texts or is_variable)
        )

    def _merge_node(self, key: Any, new: SettingNode, restored: SettingNode) -> None:
        old_texts, new_texts = self._previous.get_subtree(new.name), new.get_texts()
        if old_texts == new_texts or not old_texts or not new_texts:
            return
        if new.children is None or restored.children is None or not _has_same_shape(new, restored):
            self._merge_value(key, new, restored, old_texts)
            return
        if new.role is Role.PLAIN and _is_rebuilt_data(new, self._previous):
            self._ignore_change(new, "has changed", self._generated_reason)
            return
        has_fixed_keys = new.role in (Role.GROUP_LIST, Role.GROUP, Role.SCHEDULER)  # torch decides those
        may_apply = not has_fixed_keys and (new.role is Role.PLAIN or self._is_schedule_edited)
        for child_key, child in new.children.items():
            if child_key in restored.children:
                self._merge_node(child_key, child, restored.children[child_key])
            elif may_apply and self._is_added(child):
                self._plan.applied[child.name] = "is new"  # otherwise, training has removed it
        for child_key, child in restored.children.items():
            if may_apply and child_key not in new.children and self._is_removed(child):
                self._plan.removed.add(child.name)
        if new.role is Role.GROUP_LIST and self._is_schedule_edited:
            self._scale_rates(new, restored)

    def _merge_value(self, key: Any, new: SettingNode, restored: SettingNode, old: dict[str, str]) -> None:
        plan, name, restored_texts = self._plan, new.name, restored.get_texts()
        is_plain = new.role is Role.PLAIN
        change = _describe_change(old.get(name), new.text)
        if new.is_released and (new.content is None or not has_separate_content(restored.value)):
            return  # it holds tensors or objects, which only the restore may replace
        if restored_texts == new.get_texts():
            plan.inherited += [name] if is_plain else []  # the script may have read it from the checkpoint
            return
        if not is_plain and not self._is_schedule_edited:
            self._ignore_change(new, change, self._generated_reason)
        elif restored_texts != old and (is_plain or key != "initial_lr"):  # training never changes that one
            if is_plain and self._is_edited_float(key, _parse_text(old.get(name)), new):
                plan.conflicts[name] = (
                    f"{change}, and training has changed it too; to replace the trained value, assign it in "
                    "the first step"
                )
            elif is_plain or not _is_derived(key, new, self._previous):
                self._ignore_change(new, change, "training has changed it too")
        elif is_plain and self._is_generated(key, new, restored):
            self._ignore_change(new, change, self._generated_reason)
        elif not is_plain and _needs_other_state(key, new, restored, self._previous):
            plan.conflicts[name] = f"{change}, and the saved state depends on the previous value"
        else:
            plan.applied[name] = change
            plan.job_changes += [name] if not is_plain or is_job_setting(key, new.content) else []

    def _ignore_change(self, new: SettingNode, change: str, reason: str) -> None:
        self._plan.ignored[new.name] = f"{change}; {reason}"
        self._plan.inherited.append(new.name)
        is_new = self._previous.texts.get(name := IGNORED_PREFIX + new.name, "") != new.text
        if is_new and self._context.is_unchanged and self._context.rank_ratio == 1:
            self._plan.variable_names.add(name)

    def _is_edited_float(self, key: Any, old: Any, new: SettingNode) -> bool:
        """Only this change is surely an edit: a small integer or a text may be a random initial state."""
        if not (type(old) is type(new.content) is float) or self._context.known_step is not None:
            return False
        is_round = float(f"{new.content:.2g}") == new.content and float(f"{old:.2g}") == old != 0
        return is_round and not self._is_generated(key, new, SettingNode(new.name, old, content=old))

    def _is_generated(self, key: Any, new: SettingNode, restored: SettingNode) -> bool:
        """Here the restored value equals the previous launch's, of which only a hash may be stored."""
        if self._has_literal(key, restored.content, new):
            return False
        if self._needs_literal(new):
            return True
        if new.children is None and restored.children is None:
            return self._context.is_generated(key, restored.content, new.content)
        leaves = (node.content for root in (new, restored) for node in root.iter_nodes() if not node.children)
        return any(self._context.is_generated(key, None, leaf) for leaf in leaves)

    def _scale_rates(self, new_groups: SettingNode, restored_groups: SettingNode) -> None:
        """Multiply each learning rate by the factor of its initial value, which keeps the decay so far."""
        assert new_groups.children is not None and restored_groups.children is not None
        rates = []
        for new, restored in zip(
            new_groups.children.values(), restored_groups.children.values(), strict=False
        ):
            options, saved = new.children or {}, restored.children or {}
            if (base := options.get("initial_lr") or options.get("lr")) and "lr" in saved:
                rates.append((_parse_text(self._previous.texts.get(base.name)), base, saved))
        if sorted(repr(old) for old, _, _ in rates) == sorted(repr(base.content) for _, base, _ in rates):
            return  # at most the order of the groups has changed
        for old, base, saved in rates:
            rate, is_initial_lr = saved["lr"], base.name != saved["lr"].name
            if is_initial_lr:
                is_scaled = base.name in self._plan.applied and "initial_lr" in saved
                old = saved["initial_lr"].content if is_scaled else None
            else:  # without a decay, or if it is restored already, it needs no factor
                is_scaled = old != base.content and rate.content not in (old, base.content)
            if is_scaled and old and len(_list_numbers([old, base.content, rate.content])) == 3:
                scaled = self._plan.scaled_rates[rate.name] = rate.content / old * base.content
                if not is_initial_lr:
                    change = _describe_change(repr(old), base.text)
                    self._plan.applied[rate.name] = f"{change}, so the saved {rate.text} becomes {scaled:g}"
                    self._plan.job_changes.append(rate.name)


def _has_same_shape(new: SettingNode, restored: SettingNode) -> bool:
    """Whether the children of two containers correspond to each other by their keys."""
    new_type, restored_type = new.content_type or object, restored.content_type or object
    if new.role is Role.PLAIN and issubclass(new_type, list | tuple | deque):
        return new_type is restored_type and len(new.children or ()) == len(restored.children or ())
    are_dicts = issubclass(new_type, dict) and issubclass(restored_type, dict)
    return are_dicts or new_type.__name__ == restored_type.__name__


def _is_rebuilt_data(new: SettingNode, previous: StoredSettings) -> bool:
    """Whether `new` is a changed map to or from indices, such as a vocabulary that is built from a set."""
    children = new.children or {}
    old_texts = Counter(previous.texts.get(child.name) for child in children.values())
    new_texts = Counter(child.text for child in children.values())
    indices = set(map(repr, range(len(children))))
    is_index_map = issubclass(new.content_type or object, dict) and indices in (
        set(new_texts),
        set(map(repr, children)),
    )
    return (
        is_index_map
        and None not in new_texts
        and (old_texts == new_texts or len(children) > MAX_EDITED_ITEMS)
    )


def _has_sibling(key: Any, node: SettingNode, sibling_key: str, previous: StoredSettings) -> bool:
    return f"{node.name.removesuffix(f'[{key!r}]')}[{sibling_key!r}]" in previous.texts


def _is_derived(key: Any, new: SettingNode, previous: StoredSettings) -> bool:
    """Whether `_scale_rates` or the replay of a scheduler computes this value from the other settings."""
    is_cycled = key in ("momentum", "betas") and _has_sibling(key, new, "max_momentum", previous)
    return is_cycled or key in ("lr", "base_lrs", "T_i")


def _needs_other_state(key: Any, new: SettingNode, restored: SettingNode, previous: StoredSettings) -> bool:
    """Whether the option needs a buffer that the optimizer lacks, or reverses a scheduler's `best`."""
    if key == "momentum" and _has_sibling(key, new, "centered", previous):  # RMSprop
        return not restored.content
    if key == "mode":
        return _has_sibling(key, new, "best", previous)
    return key in ("amsgrad", "centered") and bool(new.content)


def _describe_change(old: str | None, new: str | None) -> str:
    if old is None or new is None or old.startswith(HASH_PREFIX) or new.startswith(HASH_PREFIX):
        return "has changed"
    return f"was {old} and is now {new}"


def _parse_text(text: str | None) -> Any:
    try:
        return ast.literal_eval(text or "")
    except (ValueError, SyntaxError):  # a hash, inf or nan
        return None


def _list_numbers(value: Any) -> list[float]:
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, int | float)]


def _pair_changed_numbers(old: Any, new: Any) -> list[tuple[float, float]]:
    old_numbers, new_numbers = _list_numbers(old), _list_numbers(new)
    if len(old_numbers) != len(new_numbers):
        return []
    return [pair for pair in zip(old_numbers, new_numbers, strict=True) if pair[0] != pair[1]]


def apply_plan(plan: MergePlan, state: MutableMapping[Any, Any], pairs: list[NodePair]) -> None:
    """Write the new values into the restored `state`, in place where a value is mutable."""
    edited = StoredSettings(dict.fromkeys([*plan.applied, *plan.removed, *plan.scaled_rates], ""))

    def merge_node(new: SettingNode, restored: SettingNode) -> Any:
        if not edited.get_subtree(new.name):
            return restored.value
        if new.name in edited.texts:
            return _replace_value(new, restored, plan.scaled_rates.get(new.name))
        new_children, restored_children = new.children or {}, restored.children or {}
        items = {
            key: merge_node(new_children[key], child) if key in new_children else child.value
            for key, child in restored_children.items()
            if child.name not in plan.removed
        }
        for key, child in new_children.items():
            if key not in items and child.name in plan.applied:
                items[key] = rebuild_value(child)
        return write_children(restored, items)

    for key, new, restored in pairs:
        if (value := merge_node(new, restored)) is not restored.value:
            state[key] = value


def _replace_value(new: SettingNode, restored: SettingNode, scaled_rate: float | None) -> Any:
    if isinstance(restored.value, torch.Tensor):  # a compiled step may refer to it
        with torch.no_grad():
            return restored.value.fill_(new.content if scaled_rate is None else scaled_rate)
    if scaled_rate is not None:
        return scaled_rate
    if isinstance(new.value, torch.Tensor):
        return new.content
    if (new.is_released or has_separate_content(new.value)) and has_separate_content(restored.value):
        return write_content(restored, new.content)
    return overwrite_plain_value(restored.value, rebuild_value(new), {})
