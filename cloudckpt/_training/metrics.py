"""The metrics that the user or a framework reports with a step."""

from collections.abc import Mapping
from typing import Any

import torch

from cloudckpt._format.records import (
    make_non_numeric_error,
    parse_metrics,
    validate_metric_count,
    validate_metric_name,
)

_MAX_FRAMEWORK_METRICS = 100


def snapshot_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the values of `metrics`, since the user may reuse a tensor. This never waits for a GPU."""
    validate_metric_count(metrics)
    values: dict[str, Any] = {}
    for name, value in metrics.items():
        if isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta):
            validate_metric_name(name)
            if value.numel() != 1 or value.is_complex():
                raise make_non_numeric_error(name, value)
            values[name] = value.detach().clone()
        else:
            values[name] = float(parse_metrics({name: value})[name])
    return values


def limit_metrics(logged: Mapping[str, Any], best_metric: str | None) -> dict[str, Any]:
    """Return `best_metric` and the first others, so that a model with a metric per class is still saved."""
    names = sorted(logged, key=lambda name: name != best_metric)
    return {name: logged[name] for name in names[:_MAX_FRAMEWORK_METRICS]}
