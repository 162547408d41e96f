"""The best score of a run, which decides whether a step that reports `best_metric` must be saved."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from cloudckpt._config.values import format_suggestion
from cloudckpt._engine.run_handle import RunHandle
from cloudckpt._format.records import Summary, parse_metrics
from cloudckpt._repository import retention
from cloudckpt._repository.run_writer import RunWriter

_log = logging.getLogger("cloudckpt")
_SAVES_BEFORE_METRIC_WARNING = 10


class BestScoreTracker:
    """Tracks the scores of the run's checkpoints, signed so that lower is better. Only rank 0 knows them."""

    def __init__(self, run: RunHandle) -> None:
        self._run = run
        self.metric_names: set[str] = set()  # that the job has reported
        self._in_flight: list[Summary] = []
        self._committed_score = self._late_score = math.inf  # of this launch's saves, and of late metrics
        self._commit_count = 0
        self._has_read_late_scores = self._has_warned = False

    def record_start(self, summary: Summary) -> None:
        self.metric_names.update(summary.metrics)
        self._in_flight = [summary]

    def record_commit(self, summary: Summary) -> None:
        self._commit_count += 1
        score = retention.compute_best_score([summary], self._run.rules)
        self._committed_score = min(self._committed_score, score)

    def record_end(self) -> None:
        self._in_flight = []

    def compute_score(self, metrics: Mapping[str, Any]) -> float | None:
        """Return the score of the best metric in `metrics`; None if it is absent or NaN."""
        name = self._run.rules.best_metric or ""
        return retention.compute_score(parse_metrics({name: metrics.get(name, math.nan)}), self._run.rules)

    def is_new_best(self, metrics: Mapping[str, Any]) -> bool:
        """Whether `metrics` beat every save so far. Late metrics are read only if they beat all others."""
        writer, score = self._run.writer, self.compute_score(metrics)
        if writer is None or score is None or score >= self._get_best_score(writer):
            return False
        self._read_late_scores(writer)
        return score < self._late_score

    def warn_if_metric_missing(self, *, is_training: bool = False) -> None:
        """Warn once about a `best_metric` that may be misspelled. If `is_training`, wait for more saves."""
        best_metric, names, writer = self._run.rules.best_metric, self.metric_names, self._run.writer
        if writer is None or best_metric is None or best_metric in names or self._has_warned:
            return
        if self._commit_count < (_SAVES_BEFORE_METRIC_WARNING if is_training else 1):
            return
        # If a checkpoint has a score that this job never reported, an evaluator supplies the metric.
        if self._get_best_score(writer) == math.inf and not self._has_read_late_scores:
            self._read_late_scores(writer)
        if self._get_best_score(writer) == math.inf:
            self._has_warned = True
            _log.warning(
                "best_metric %r has never been reported, so no checkpoint of this job can be the best "
                "unless annotate() scores it. %s",
                best_metric,
                format_suggestion(best_metric, names) if names else "Pass it to report() or save().",
            )

    def _get_best_score(self, writer: RunWriter) -> float:
        in_flight_score = retention.compute_best_score(self._in_flight, self._run.rules)
        return min(in_flight_score, self._committed_score, self._late_score, writer.initial_best_score)

    def _read_late_scores(self, writer: RunWriter) -> None:
        """A failure to read them costs only a needless save."""
        self._has_read_late_scores = True
        scores = (retention.compute_score(late, self._run.rules) for late in writer.read_late_metrics())
        self._late_score = min([self._late_score, *(score for score in scores if score is not None)])
