"""Save and restore the global random number generators."""

import logging
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from cloudckpt._state.stateful import validate_rng_position

_log = logging.getLogger("cloudckpt")


def get_rng_states(devices: set[torch.device]) -> dict[str, Any]:
    """Return the generators' states as plain data. Only `devices` are queried, never another rank's GPU."""
    return {
        "python": random.getstate(),
        "numpy": _convert_arrays_to_lists(np.random.get_state(legacy=False)),
        "torch": _to_bytes(torch.get_rng_state()),
        "devices": [
            (device.type, _to_bytes(torch.get_device_module(device).get_rng_state(device)))
            for device in _select_accelerators(devices)
        ],
    }


def set_rng_states(saved: Any, devices: set[torch.device]) -> None:
    """Set each generator's state. If one rejects it, as after an upgrade, this only logs a warning."""
    setters: dict[str, Callable[[Any], object]] = {
        "python": random.setstate,
        "numpy": lambda state: np.random.set_state(validate_rng_position(state)),
        "torch": lambda state: torch.set_rng_state(_to_tensor(state)),
        "devices": lambda states: _set_device_states(states, _select_accelerators(devices)),
    }
    for name, set_state in setters.items():
        try:
            set_state(saved[name])
        except Exception as error:
            _log.warning("The random state of %r was refused, so its draws will differ: %r", name, error)


def _set_device_states(states: list[tuple[str, bytes]], accelerators: list[torch.device]) -> None:
    if [device.type for device in accelerators] != [device_type for device_type, _ in states]:
        _log.info("The checkpoint was saved on other devices, so their random draws will differ.")
    for device, (device_type, state) in zip(accelerators, states, strict=False):
        if device.type == device_type:
            torch.get_device_module(device).set_rng_state(_to_tensor(state), device)


def _select_accelerators(devices: set[torch.device]) -> list[torch.device]:
    if not devices and torch.cuda.is_initialized():
        return [torch.device("cuda", torch.cuda.current_device())]
    return sorted((device for device in devices if device.type in ("cuda", "xpu", "mps")), key=str)


def _convert_arrays_to_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _convert_arrays_to_lists(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def _to_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _to_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(memoryview(state)), dtype=torch.uint8)
