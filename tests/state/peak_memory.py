"""Prints, as JSON, how far blocking saves and restores raise this process's resident memory, in MiB.

python -m tests.state.peak_memory MIB URI STORAGE_OPTIONS_AS_JSON
"""

import json
import re
import sys
from pathlib import Path

import torch

import cloudckpt
from tests.state.crossings import free_memory_of


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def extra(call):
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    call()
    return round(resident("VmHWM") - before)


def main(mib, uri, options):
    blocks = [torch.empty(4096, 2048) for _ in range(mib // 32)]
    rows = torch.arange(2048.0) + torch.arange(4096.0)[:, None]
    figures = {}
    with cloudckpt.Checkpointer(uri, storage_options=options) as checkpointer:
        checkpointer.save(0, {"x": torch.ones(2, 2).t()})  # imports the SDK

        def measure(step, name, state):
            for index, block in enumerate(blocks):
                torch.add(rows, 10_000 * (step * 100 + index), out=block)  # no two chunks are alike
            figures[f"save {name}"] = extra(lambda: checkpointer.save(step, state))
            for block in blocks:
                block.zero_()
            figures[f"restore {name}"] = extra(lambda: checkpointer.restore(state))
            for index, block in enumerate(blocks):
                assert torch.equal(block.sub_(10_000 * (step * 100 + index)), rows)

        measure(1, "contiguous", {"x": blocks})
        measure(2, "transposed", {"x": [block.t() for block in blocks]})
        del figures["save transposed"]  # it follows the number of cores, so it is taken below

        # bfloat16 weights with float32 state, which torch's own loading would copy. The state itself is new.
        weights = [torch.nn.Parameter(block.view(torch.bfloat16)[:, :2048]) for block in blocks]
        optimizer, fresh = torch.optim.SGD(weights), torch.optim.SGD(weights)
        optimizer.state.update(
            {w: {"momentum_buffer": block} for w, block in zip(weights, blocks, strict=True)}
        )
        checkpointer.save(3, {"optimizer": optimizer})
        figures["restore new optimizer"] = extra(lambda: checkpointer.restore({"optimizer": fresh})) - mib
        fresh.state.clear()
        measure(4, "arrays", {"x": {index: block.numpy() for index, block in enumerate(blocks)}})

        # One child's hook costs a copy of that child only, and a cast costs none.
        model = torch.nn.ModuleList([torch.nn.ParameterList(blocks), torch.nn.Linear(2, 2)])
        model[1].register_load_state_dict_pre_hook(lambda *_: None)
        checkpointer.save(5, {"model": model})
        figures["restore a module"] = extra(lambda: checkpointer.restore({"model": model}))
        for parameter in model[0]:
            parameter.data = parameter.data.view(torch.bfloat16)[:, :2048]
        figures["restore with a cast"] = extra(lambda: checkpointer.restore({"model": model}, strict=False))

    tuning = cloudckpt.Tuning(concurrency=2, reuse_for=0)  # a pool of 32 MiB
    with cloudckpt.Checkpointer(uri, storage_options=options, resume="none", tuning=tuning) as checkpointer:
        checkpointer.save(6, {})  # makes the client
        for index, block in enumerate(blocks):
            torch.add(rows, 10_000 * index, out=block)
        state, before = {"x": [block.t() for block in blocks]}, resident("VmRSS")
        figures["save beside its copy"] = extra(lambda: checkpointer.save(7, state)) - mib
        figures["left after that"] = round(resident("VmRSS") - before)
        with free_memory_of(0):
            figures["save with no room"] = extra(lambda: checkpointer.save(8, state))
    print(json.dumps(figures))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]))
