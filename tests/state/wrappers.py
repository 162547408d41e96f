"""Optimizers that wrap another, one in each of the styles that libraries use."""

from collections import defaultdict

import torch
from torch import optim


class Forwarding:
    """Not an `Optimizer` at all. It takes every second step back half way, and so keeps slow weights."""

    def __init__(self, base):
        self.base = base

    @property
    def param_groups(self):
        return self.base.param_groups

    def add_param_group(self, group):
        self.base.add_param_group(group)

    def zero_grad(self):
        self.base.zero_grad()

    def state_dict(self):
        return self.base.state_dict()

    def load_state_dict(self, state):
        self.base.load_state_dict(state)

    def slow(self, parameter):
        return self.base.state[parameter]

    @torch.no_grad()
    def step(self):
        self.base.step()
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for parameter in group["params"] if group["count"] % 2 == 0 else ():
                slow = self.slow(parameter).setdefault("slow", parameter.clone())
                parameter.copy_(slow.lerp_(parameter, 0.5))


class SharingGroups(Forwarding, optim.Optimizer):
    """Never runs `Optimizer.__init__`, has an unused state, and must take the groups anew after a load."""

    param_groups = None

    def __init__(self, base):
        self.base, self.param_groups, self.state = base, base.param_groups, defaultdict(dict)

    def load_state_dict(self, state):
        self.base.load_state_dict(state)
        self.param_groups = self.base.param_groups


class ByPlace(Forwarding, optim.Optimizer):
    """Keeps its own state by (group, index) beside the nested one, and wants an entry for each parameter."""

    def __init__(self, base):
        self.base, self.state = base, defaultdict(dict)

    def slow(self, parameter):
        return self.state[parameter]

    def places(self):
        return {(g, i): p for g, group in enumerate(self.param_groups) for i, p in enumerate(group["params"])}

    def state_dict(self):
        return {
            "slow": {key: self.state[p] for key, p in self.places().items()},
            "base": self.base.state_dict(),
        }

    def load_state_dict(self, state):
        self.base.load_state_dict(state["base"])
        self.state = defaultdict(dict, {p: state["slow"][key] for key, p in self.places().items()})


class ByList(Forwarding):
    """Adds a list with a tensor for each parameter to torch's layout, and copies into its own."""

    def __init__(self, base):
        self.base, self.weights = base, {}
        self.listed()

    def listed(self):
        parameters = (p for group in self.param_groups for p in group["params"])
        return [self.weights.setdefault(p, p.detach().clone()) for p in parameters]

    def add_param_group(self, group):
        super().add_param_group(group)
        self.weights |= {p: p.detach().clone() for p in group["params"]}

    def slow(self, parameter):
        return {"slow": self.weights[parameter]}

    def state_dict(self):
        return self.base.state_dict() | {"weights": self.listed()}

    def load_state_dict(self, state):
        self.base.load_state_dict(state)
        for own, saved in zip(self.listed(), state["weights"], strict=True):
            own.copy_(saved)


class Twice(optim.Optimizer):
    """Like sharpness-aware minimization: a whole optimizer that shares its groups with a second one."""

    def __init__(self, base):
        super().__init__(base.param_groups, base.defaults)
        self.base, self.param_groups = base, base.param_groups

    @torch.no_grad()
    def step(self):
        for parameter in (p for group in self.param_groups for p in group["params"]):
            parameter.grad += self.state[parameter].setdefault("exp_avg", parameter * 0).lerp_(parameter, 0.1)
        self.base.step()

    def state_dict(self):
        return super().state_dict() | {"base": self.base.state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base.load_state_dict(state["base"])
        self.param_groups = self.base.param_groups


class Forgetful(Twice):
    """Like the usual SAM: torch's own two methods know nothing of the optimizer that takes the steps."""

    state_dict, load_state_dict = optim.Optimizer.state_dict, optim.Optimizer.load_state_dict


WRAPPERS = {"bare": lambda base: base} | {
    kind.__name__: kind for kind in (Forwarding, SharingGroups, ByPlace, ByList, Twice, Forgetful)
}
