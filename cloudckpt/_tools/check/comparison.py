"""Compare the records of launches with those of the uninterrupted launch, and name a likely cause."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cloudckpt._config.check import ObservedValue, RestoreRecord, StepRecord
from cloudckpt._tools.check.dataflow import classify_accumulators, classify_loop_variables

type Verdict = Literal["exact", "differs", "nondeterministic", "inconclusive"]
type Step = tuple[StepRecord, ...]  # by rank
type ValueKey = tuple[str, tuple[str, ...]]  # the source and the path

_STEP_KEY = "state", ("(step)",)
_MAX_NAMES = 5
_MAX_STATISTIC_ELEMENTS = 8  # a larger tensor is never taken for a running loss
_SEED_CALLS = {"python": "random.seed", "numpy": "numpy.random.seed"}


class Difference(NamedTuple):
    """A value that two launches disagree on. A side is None if that launch lacks the value."""

    key: ValueKey
    step: int
    rank: int
    expected: ObservedValue | None
    actual: ObservedValue | None

    @property
    def name(self) -> str:
        return ("/" if self.key[0] == "state" else ".").join(self.key[1])

    @property
    def is_saved(self) -> bool:
        return self.key[0] in ("state", "generator")

    @property
    def kind(self) -> str:
        return next(value.kind for value in (self.expected, self.actual) if value)

    @property
    def is_missing(self) -> bool:
        return not (self.expected and self.actual)


@dataclass(frozen=True)
class Finding:
    """The verdict of a check, with its evidence."""

    verdict: Verdict
    summary: str
    cause: str | None = None
    step: int | None = None  # the first that differs
    differences: Sequence[Difference] = ()
    output: Sequence[str] = ()  # the last lines of a launch that failed


class Comparison:
    """Holds the uninterrupted launch's `steps`, and what the other launches have shown so far.

    A value is *volatile* if it differs between launches that were not interrupted. Times and unused random
    generators are, so a volatile value is excluded unless it is a tensor of the state or of an optimizer.
    """

    def __init__(self, steps: Sequence[Step], restores: Sequence[RestoreRecord]) -> None:
        self._steps = steps
        # A variable that existed at the restore can carry a value from step to step. Others show the effect.
        self._initial_names = {name for restore in restores for name in restore.variable_names}
        filenames = {filename for step in steps for filename, _ in step[0].script_lines}
        self._has_effect = classify_accumulators(filenames)
        self._volatile: dict[ValueKey, Difference] = {}
        self._variable_differences: dict[ValueKey, Difference] = {}
        # The values that training changes, each with its first change.
        self._changes: dict[ValueKey, Difference] = {}
        for step in steps[1:]:
            for change in _compare_step(steps[0], step):
                self._changes.setdefault(change.key, change._replace(step=step[0].step))
        del self._changes[_STEP_KEY]

    @property
    def ignored_names(self) -> list[str]:
        return [difference.name for key, difference in self._volatile.items() if key[0] == "state"]

    @property
    def unsaved_variables(self) -> list[Difference]:
        """The variables that a relaunch has changed without an effect on the state."""
        return [item for key, item in self._variable_differences.items() if key not in self._volatile]

    def find_control_changes(self) -> dict[str, list[int]]:
        """For each unsaved variable that controls training, return the step counts at which it has changed.

        A relaunch resets such a variable, so only a preemption after one of these counts tests it.
        """
        changes: dict[str, list[int]] = {}
        for rank, first_record in enumerate(self._steps[0]):
            for key, first in _get_values(first_record).items():
                if not self._controls_training(first):
                    continue
                counts = [
                    count
                    for count, step in enumerate(self._steps, 1)
                    for value in step[rank].values
                    if (value.source, value.path) == key and value.digest != first.digest
                ]
                if counts or first.kind == "number":  # a constant tensor is usually a dataset
                    name = ".".join(first.path)
                    changes[name] = changes.get(name) or counts
        return changes

    def _controls_training(self, value: ObservedValue) -> bool:
        return (
            value.source == "variable"
            and value.kind in ("number", "tensor")
            and value.path[0] in self._initial_names
            and bool(self._get_effect(value))
        )

    def _get_effect(self, value: ObservedValue) -> bool | None:
        """Return None unless the script updates the variable from its own value."""
        return self._has_effect.get(f".{value.path[-1]}" if value.path[1:] else value.path[0])

    def _is_statistic(self, value: ObservedValue) -> bool:
        return value.element_count <= _MAX_STATISTIC_ELEMENTS and self._get_effect(value) is False

    def compare_uninterrupted(self, steps: Sequence[Step], expected_count: int) -> Finding | None:
        """Find the volatile values with `steps`, which start at the beginning."""
        for differences in self._compare_steps(steps, 0, expected_count):
            self._volatile = {difference.key: difference for difference in differences} | self._volatile
            if any(
                d.key == _STEP_KEY or (d.kind == "tensor" and d.key[0] != "variable") for d in differences
            ):
                return self._explain_nondeterminism(differences)
        return None

    def compare_relaunch(self, steps: Sequence[Step], start: int, expected_count: int) -> Finding | None:
        """Compare `steps`, which continue from a preemption after the first `start` steps."""
        by_step = [
            [d for d in differences if self._is_comparable(d)]
            for differences in self._compare_steps(steps, start, expected_count)
        ]
        lasting_keys = {difference.key for difference in by_step[-1]}
        for index, differences in enumerate(by_step):
            if any(self._affects_training(d, d.key in lasting_keys) for d in differences):
                step, preempted_step = differences[0].step, self._steps[start - 1][0].step
                records = *self._steps[start + index], *(steps[index] if index < len(steps) else ())
                return Finding(
                    "differs",
                    f"The resume differs at step {step}, after a preemption at step {preempted_step}.",
                    self._explain_difference(differences, records),
                    step,
                    differences,
                )
        for difference in (difference for differences in by_step for difference in differences):
            self._variable_differences.setdefault(difference.key, difference)
        return None

    def _is_comparable(self, difference: Difference) -> bool:
        if volatile := self._volatile.get(difference.key):
            return difference.is_missing and not volatile.is_missing  # a time may differ, but must exist
        return difference.is_saved or difference.key in self._changes

    def _affects_training(self, difference: Difference, is_lasting: bool) -> bool:
        """A running loss, a stale tensor and a cache that fills again differ without an effect."""
        (source, path), expected, actual = difference.key, difference.expected, difference.actual
        if source != "variable":
            return is_lasting or difference.is_saved
        if path[0] not in self._initial_names or not (expected and actual):
            return False
        if difference.kind == "tensor":
            is_stale = expected.element_count != actual.element_count
            return is_lasting and not is_stale and not self._is_statistic(actual)
        return self._controls_training(expected)

    def compute_verdict(self) -> Finding:
        """Return the verdict after all relaunches have matched."""
        changes = [change for key, change in self._changes.items() if key not in self._volatile]
        changed_keys = {key[1][0] for key in self._changes if key[0] == "state" and key[1]}
        # A variable such as `best` may agree by chance, so this needs no difference between the launches.
        candidates = self._initial_names.intersection(self._steps[-1][0].rebound_names) - changed_keys
        if rebound := [c for c in changes if c.key[0] == "variable" and c.name in candidates]:
            names, step = [change.name for change in rebound], min(change.step for change in rebound)
            summary = (
                f"The resume loses {_join_names(names)}, which changes at step {step} outside the state."
            )
            return Finding("differs", summary, _explain_rebinding(names), step)
        compared = [change for change in changes if change.key[0] in ("state", "optimizer")]
        # If steps draw from an unseeded generator, an excluded value may be a result rather than a time.
        is_random = any(d.kind == "generator" and key in self._changes for key, d in self._volatile.items())
        if self.ignored_names and (is_random or not any(change.kind == "tensor" for change in compared)):
            return self._explain_nondeterminism(list(self._volatile.values()))
        if not compared:
            cause = "Check that the state holds the model and the optimizer that the loop trains."
            return Finding("inconclusive", "No value of the state changed, so nothing was tested.", cause)
        return Finding("exact", "The resume is exact.")

    def _compare_steps(self, steps: Sequence[Step], start: int, count: int) -> Iterator[list[Difference]]:
        for index, expected in enumerate(self._steps[start : start + count]):
            if index == len(steps):  # the launch ended early
                yield [Difference(_STEP_KEY, expected[0].step, 0, _get_values(expected[0])[_STEP_KEY], None)]
                return
            yield _compare_step(expected, steps[index])

    def _explain_nondeterminism(self, differences: list[Difference]) -> Finding:
        generators = [key for key in self._volatile if key[0] == "generator"]
        # torch initializes the model before the first record. Another generator matters if steps use it.
        unseeded = [key[1][0] for key in generators if key in self._changes or key[1] == ("torch",)]
        if any(difference.key == _STEP_KEY for difference in differences):
            cause = (
                "The launches save at different steps, or one of them resumed from the script's own files. "
                "Save by steps rather than by time, and delete what an earlier launch wrote."
            )
        elif calls := sorted({_SEED_CALLS.get(name, "torch.manual_seed") + "(0)" for name in unseeded}):
            cause = f"A random generator has no seed. Call {' and '.join(calls)} before building the model."
        else:
            cause = (
                "Training uses the time, an unseeded generator or a nondeterministic kernel. Seed every "
                "generator, and call torch.use_deterministic_algorithms(True)."
            )
        shown = [d for d in differences if d.key[0] in ("state", "optimizer")]
        step = min(difference.step for difference in shown)
        summary = (
            f"The job differs from itself at step {step} with no interruption, so no resume can be tested."
        )
        return Finding("nondeterministic", summary, cause, step, shown)

    def _find_carried_values(self, differences: list[Difference], record: StepRecord) -> list[ObservedValue]:
        """Return the unsaved variables that carry a value into a step, with tensors first."""
        is_live = classify_loop_variables(record.script_lines)
        variables = [difference for difference in differences if difference.key[0] == "variable"]
        if len(variables) < len(differences):
            # A tensor that a step reads and then replaces, such as a prefetched batch, is equal again by now.
            variables += [
                change
                for key, change in self._changes.items()
                if key[0] == "variable" and change.kind == "tensor" and is_live.get(change.name)
            ]
        else:
            is_live = {}  # the difference of a variable is the whole finding
        return [
            item.expected
            for item in sorted(variables, key=lambda item: item.kind != "tensor")
            if is_live.get(item.key[1][0], item.key[1][0] in self._initial_names)
            and item.expected
            and item.key not in self._volatile
        ]

    def _explain_difference(self, differences: list[Difference], records: Sequence[StepRecord]) -> str:
        if any(difference.key == _STEP_KEY for difference in differences):
            return (
                "The relaunch counts or ends its steps differently. Take its first step from the checkpoint."
            )
        values = self._find_carried_values(differences, records[0])
        carried = _get_names(value for value in values if not self._is_statistic(value))
        saved = {d.key[1][0] for d in differences if d.key[0] == "state" and d.key[1]}
        rebound_names = {name for record in records for name in record.rebound_names}
        if rebound := [name for name in carried if name in rebound_names]:
            return _explain_rebinding(rebound)
        if carried and saved.issuperset(carried):
            return (
                f"Saved, but perhaps not read back: {_join_names(carried)}. A restore puts a number into "
                f"the dict, so use state[{carried[0]!r}] itself."
            )
        if carried:
            return (
                f"Not in the state, and so reset by a relaunch: {_join_names(carried)}. Put each in the "
                "state, and read a plain value from there."
            )
        if any(difference.key[0] == "generator" for difference in differences):
            return (
                "The relaunch draws other random numbers, as when it seeds again, or saves through DCP "
                "without the generators' states. Draw nothing between the restore and a step. If the script "
                "has a loader, put cloudckpt.Batches(loader) in the state."
            )
        if not (saved or values):
            return "The state does not hold the objects that are trained. Build the state after them."
        return (
            "The step reads something that the state lacks, such as the position of an iterator, a library's "
            "simulator, or an attribute that a state_dict() omits. Add it to the state. If it is a loader, "
            "add cloudckpt.Batches(loader)."
        ) + (f" Also reset, but perhaps only logged: {_join_names(_get_names(values))}." if values else "")


def _get_names(values: Iterable[ObservedValue]) -> list[str]:
    """An object's name stands for several of its attributes."""
    paths = dict.fromkeys(value.path for value in values)
    path_counts = Counter(path[0] for path in paths)
    return [path[0] if path_counts[path[0]] > 1 else ".".join(path) for path in paths]


def _explain_rebinding(names: Sequence[str]) -> str:
    return (
        f"Rebound away from the state, and so not restored: {_join_names(names)}. Build the state after "
        f"the last assignment, or use state[{names[0]!r}] itself."
    )


def _join_names(names: Iterable[str]) -> str:
    quoted = [f"`{name}`" for name in dict.fromkeys(names)]
    return ", ".join(quoted[:_MAX_NAMES]) + (" and others" if len(quoted) > _MAX_NAMES else "")


def _get_values(record: StepRecord) -> dict[ValueKey, ObservedValue]:
    step = ObservedValue("state", _STEP_KEY[1], str(record.step), str(record.step))
    return {(value.source, value.path): value for value in (step, *record.values)}


def _compare_step(expected: Step, actual: Step) -> list[Difference]:
    """Return each value that differs once, for the lowest rank on which it does."""
    differences: dict[ValueKey, Difference] = {}
    for first, second in zip(expected, actual, strict=False):
        first_values, second_values = _get_values(first), _get_values(second)
        for key in first_values | second_values:
            a, b = first_values.get(key), second_values.get(key)
            # A variable does not exist until its first assignment.
            if a.digest != b.digest if a and b else key[0] != "variable":
                differences.setdefault(key, Difference(key, first.step, first.rank, a, b))
    return list(differences.values())
