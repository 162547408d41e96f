"""The training states of the benchmark, and a fast way to fill them and to verify every byte.

Each block of each tensor is the same pattern of normal random numbers, with a serial number XORed into the
mantissas. So no two blocks are equal, within a state or between its versions, and the expected bytes
can be regenerated in any process.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

State = dict[str, Any]
BLANK_VERSION = 0  # the version that a restore overwrites

_BLOCK_ELEMENTS = 1 << 18  # float32 values: 1 MiB
_BLOCKS_PER_VERSION = 1 << 20
_WIDTH, _LAYER_COUNT, _VOCABULARY_SIZE, _CONTEXT_LENGTH, _LORA_RANK = 768, 12, 50257, 1024, 8
_SMALL_TENSOR_COUNT, _SMALL_TENSOR_ELEMENTS = 50_000, 1024


def build_state(kind: str, scale: float, device: str) -> State:
    """Return an uninitialized state, with its size multiplied by `scale`."""

    def make_parameters(shapes: list[tuple[int, ...]], *, requires_grad: bool = True) -> list[nn.Parameter]:
        return [nn.Parameter(torch.empty(shape, device=device), requires_grad) for shape in shapes]

    tensor_count = max(1, round(_SMALL_TENSOR_COUNT * scale))
    match kind:
        case "gpt2":
            return _build_adamw_state(make_parameters(_get_gpt2_shapes(scale)))
        case "gpt2-x10":
            return _build_adamw_state(make_parameters(_get_gpt2_shapes(scale) * 10))
        case "lora":
            adapters = make_parameters([(_LORA_RANK, _WIDTH), (3 * _WIDTH, _LORA_RANK)] * _LAYER_COUNT)
            return _build_adamw_state(
                make_parameters(_get_gpt2_shapes(scale), requires_grad=False) + adapters
            )
        case "small":
            return {"model": nn.ParameterList(make_parameters([(_SMALL_TENSOR_ELEMENTS,)] * tensor_count))}
        case "small-joined":
            return {"model": nn.ParameterList(make_parameters([(tensor_count, _SMALL_TENSOR_ELEMENTS)]))}
        case "tiny":
            return _build_adamw_state(make_parameters([(16,)]))
    raise ValueError(f"Unknown state kind {kind!r}.")


def _get_gpt2_shapes(scale: float) -> list[tuple[int, ...]]:
    width = _WIDTH
    norm = [(width,), (width,)]
    attention = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    mlp = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    layers = [*norm, *attention, *norm, *mlp] * _LAYER_COUNT
    shapes = [(_VOCABULARY_SIZE, width), (_CONTEXT_LENGTH, width), *layers, *norm]
    return [(max(1, round(shape[0] * scale)), *shape[1:]) for shape in shapes]


def _build_adamw_state(parameters: list[nn.Parameter]) -> State:
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable)
    for parameter in trainable:  # allocate the state that the first step would create
        moments = {name: torch.empty_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.empty(()), **moments}
    return {"model": nn.ParameterList(parameters), "optimizer": optimizer}


def get_state_dicts(state: State) -> dict[str, Any]:
    return {name: value.state_dict() for name, value in state.items()}


def flatten_tensors(tree: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the path and the tensor of each leaf of nested dicts."""
    if isinstance(tree, Tensor):
        yield path, tree
    elif isinstance(tree, dict):
        for key, value in tree.items():
            yield from flatten_tensors(value, f"{path}/{key}")


def get_state_bytes(state: State) -> int:
    return sum(tensor.nbytes for tensor in _iter_tensors(state))


def fill_state(state: State, version: int) -> None:
    for block, pattern, serial_number in _iter_blocks(state, version):
        torch.bitwise_xor(pattern, serial_number, out=block)


def verify_state(state: State, version: int) -> None:
    for index, (block, pattern, serial_number) in enumerate(_iter_blocks(state, version)):
        low, high = torch.aminmax(block ^ pattern)
        if not low.item() == high.item() == serial_number:
            raise ValueError(f"Block {index} of the restored state differs from what was saved.")


def _iter_tensors(state: State) -> Iterator[Tensor]:
    for parameter in state["model"]:
        yield parameter
        if "optimizer" in state and parameter.requires_grad:
            yield from (state["optimizer"].state[parameter][key] for key in ("step", "exp_avg", "exp_avg_sq"))


def _iter_blocks(state: State, version: int) -> Iterator[tuple[Tensor, Tensor, int]]:
    pattern = torch.randn(_BLOCK_ELEMENTS, generator=torch.Generator().manual_seed(0)).view(torch.int32)
    patterns: dict[torch.device, Tensor] = {}
    index = 0
    for tensor in _iter_tensors(state):
        if tensor.device not in patterns:
            patterns[tensor.device] = pattern.to(tensor.device)
        is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        first_serial_number = (min(version, 1) if is_frozen else version) * _BLOCKS_PER_VERSION
        for block in tensor.detach().view(-1).view(torch.int32).split(_BLOCK_ELEMENTS):
            yield block, patterns[tensor.device][: block.numel()], first_serial_number + index
            index += 1
