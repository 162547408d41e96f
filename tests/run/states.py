"""States that show which step they came from, and short ways to save and read them at a Location."""

import torch

import cloudckpt

HASTY = cloudckpt.Tuning(retry_for=0, backup_wait=60)  # for tests in which a store stays down


def noise(seed, count=1000):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def state_at(step):
    """`base` never changes, so later saves reuse it."""
    return {"base": noise(-1), "weights": noise(step), "step": step}


def blank():
    return {"base": torch.zeros(1000), "weights": torch.zeros(1000), "step": None}


def weights(value):
    """A state with a parameter, so that its checkpoint says whether it is finite."""
    return {"weight": torch.nn.Parameter(torch.full((3,), float(value)))}


def step_of(state):
    """The step that every bit of the state belongs to."""
    expected = state_at(state["step"])
    assert all(torch.equal(state[key], expected[key]) for key in ("base", "weights"))
    return state["step"]


def where(location, backup=None):
    arguments = {"uri": location.uri, "storage_options": location.options}
    return arguments | ({"backup": backup.uri, "backup_storage_options": backup.options} if backup else {})


def job(location, backup=None, **settings):
    return cloudckpt.Checkpointer(**where(location, backup), **settings)


def save_steps(location, steps, backup=None, *, losses=None, **settings):
    """One launch: it resumes, saves these steps and closes."""
    with job(location, backup, **settings) as ckpt:
        ckpt.restore(blank())
        metrics = [{"loss": loss} for loss in losses] if losses else [None] * len(steps)
        return [ckpt.save(step, state_at(step), metrics=m) for step, m in zip(steps, metrics, strict=True)]


def resumed(location, backup=None, **settings):
    """The step that a new launch starts from; None for a fresh start."""
    state = blank()
    with job(location, backup, **settings) as ckpt:
        return ckpt.restore(state) and step_of(state)


def loaded(location, which="latest", backup=None, **settings):
    return step_of(cloudckpt.load(which=which, **where(location, backup), **settings))


def listed(location, backup=None):
    return [checkpoint.step for checkpoint in cloudckpt.checkpoints(**where(location, backup))]


def keys_in(location, folder):
    return [key for key in location.keys() if key.startswith(folder)]  # noqa: SIM118


def contents(location):
    return {key: location.get(key) for key in keys_in(location, "")}


def stored_bytes(location):
    return sum(entry.size for entry in location.store().list("data/"))


def flip(location, key):
    data = bytearray(location.get(key))
    data[len(data) // 2] ^= 1
    location.put(key, data)


def truncate(location, key):
    data = location.get(key)
    location.put(key, data[: len(data) // 2])


def delete(location, key):
    location.remove(key)


def object_with(location, tensor):
    """The key of the newest data object that holds these bytes."""
    return [key for key in keys_in(location, "data/") if tensor.numpy().tobytes() in location.get(key)][-1]
