"""Support for Accelerate's objects. It is never imported here: a job that uses it has imported it."""

import sys
from typing import Any

from cloudckpt._state.search import iter_state_values


def is_accelerator(value: object) -> bool:
    module = sys.modules.get("accelerate.accelerator")
    return module is not None and isinstance(value, module.Accelerator)


def get_accelerator_state(accelerator: Any) -> dict[str, Any]:
    """Return the state that no prepared object holds: the accumulation counter and the loss scale."""
    scaler = accelerator.scaler and accelerator.scaler.state_dict()
    return {"step": accelerator.step, "sync_gradients": accelerator.sync_gradients, "scaler": scaler}


def load_accelerator_state(accelerator: Any, state: dict[str, Any]) -> None:
    accelerator.step, accelerator.sync_gradients = state["step"], state["sync_gradients"]
    if accelerator.scaler and state["scaler"]:  # a relaunch may have changed `mixed_precision`
        accelerator.scaler.load_state_dict(state["scaler"])


def get_pending_accumulation_steps(state: object) -> int:
    """Return the length, in batches, of the gradient accumulation in progress, or 0 if there is none."""
    if module := sys.modules.get("accelerate.optimizer"):
        for _, value in iter_state_values(state):
            is_prepared = isinstance(value, module.AcceleratedOptimizer) or is_accelerator(value)
            if is_prepared and not value.gradient_state.sync_gradients:
                return int(value.gradient_state.num_steps)
    return 0
