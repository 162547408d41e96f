"""Retention and best-checkpoint selection, as pure functions of a history that is ordered oldest first."""

import math
from collections.abc import Mapping, Sequence

from cloudckpt._config.values import format_value, parse_choice, parse_count, parse_duration_with_unit
from cloudckpt._errors import ConfigError
from cloudckpt._format.records import Metric, RetentionRules, Summary, is_valid_metric_name


def compute_score(metrics: Mapping[str, Metric], rules: RetentionRules) -> float | None:
    """Return the value of `rules.best_metric`, signed so that lower is better; None if absent or NaN."""
    value = float(metrics.get(rules.best_metric or "", "nan"))
    return None if math.isnan(value) else value if rules.best_mode == "min" else -value


def compute_best_score(history: Sequence[Summary], rules: RetentionRules) -> float:
    """Return the lowest score in `history`, or infinity if it has none."""
    scores = (compute_score(summary.metrics, rules) for summary in history)
    return min((value for value in scores if value is not None), default=math.inf)


def select_best(history: Sequence[Summary], rules: RetentionRules) -> Summary | None:
    """Return the later of the best-scoring checkpoint and the newest that was saved with `best=True`."""
    leaders = sort_by_score(history, rules)[:1] + _get_flagged_best(history)[:1]
    return max(leaders, key=history.index, default=None)


def select_last_resumable(history: Sequence[Summary]) -> Summary | None:
    """Return the newest checkpoint that was saved between two steps."""
    return next((summary for summary in reversed(history) if not summary.mid_step), None)


def get_recovery_checkpoints(history: Sequence[Summary]) -> list[Summary]:
    """Return those that a relaunch may resume: the last finite, the last possibly finite, and the last."""
    resumable = [summary for summary in history if not summary.mid_step]
    known = [summary for summary in resumable if summary.finite]
    possible = [summary for summary in resumable if summary.finite is not False]
    return known[-1:] + possible[-1:] + (resumable[-1:] if history and history[-1].mid_step else [])


def select_last_finite(history: Sequence[Summary]) -> Summary | None:
    """Return the newest finite checkpoint or, if there is none after a NaN, the newest possibly finite."""
    history = [summary for summary in history if not summary.mid_step]
    first = next(iter(get_recovery_checkpoints(history)), None)
    return first if first and (first.finite or history[-1].finite is False) else None


def compute_retained_ids(history: Sequence[Summary], rules: RetentionRules) -> set[str]:
    """Return the ids that `rules` retain. Pruning the other checkpoints does not change the result."""
    if not rules.is_pruning_enabled or not history:
        return {summary.id for summary in history}
    retained = [
        *history[-(rules.keep_last or 1) :],
        *sort_by_score(history, rules)[: rules.keep_best],
        *_get_flagged_best(history)[: rules.keep_best],
        *[summary for summary in history if summary.final][-1:],
        *get_recovery_checkpoints(history),
        *[summary for summary in history if summary.tags],
    ]
    if rules.keep_within is not None:
        # Measured from the latest checkpoint, so a run that is idle for a month loses nothing.
        retained += [each for each in history if history[-1].created - each.created <= rules.keep_within]
    if rules.keep_every is not None:
        # Timed saves rarely hit a multiple, so keep the first at or after each.
        first: dict[int, Summary] = {}
        for summary in history:
            window = summary.step // rules.keep_every
            if (window or not summary.step) and summary.step <= first.get(window, summary).step:
                first[window] = summary
        retained += first.values()
    return {summary.id for summary in retained}


def sort_by_score(history: Sequence[Summary], rules: RetentionRules) -> list[Summary]:
    """Return the scored checkpoints, best first. Of two equal scores, the earlier wins."""
    scores = ((compute_score(summary.metrics, rules), summary) for summary in history)
    scored = [(score, summary) for score, summary in scores if score is not None]
    return [summary for _, summary in sorted(scored, key=lambda pair: pair[0])]


def _get_flagged_best(history: Sequence[Summary]) -> list[Summary]:
    return [summary for summary in reversed(history) if summary.best]


def parse_retention_rules(
    keep_last: object,
    keep_best: object,
    keep_every: object,
    keep_within: object,
    metric: object,
    mode: object,
) -> RetentionRules:
    if metric is not None and not (isinstance(metric, str) and metric and is_valid_metric_name(metric)):
        raise ConfigError(
            f"best_metric cannot be {format_value(metric)}. Give the name of a metric, such as 'val_loss'."
        )
    return RetentionRules(
        keep_last=None if keep_last is None else parse_count("keep_last", keep_last, 1),
        keep_best=parse_count("keep_best", keep_best, 0),
        keep_every=None if keep_every is None else parse_count("keep_every", keep_every, 1),
        keep_within=None if keep_within is None else parse_duration_with_unit("keep_within", keep_within),
        best_metric=metric,
        best_mode="min" if parse_choice("best_mode", mode, ("min", "max")) == "min" else "max",
    )
