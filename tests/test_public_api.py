"""What programs may rely on. `public_api.txt` may gain lines, and no line in it may change.

`python -m tests.test_public_api` prints the present surface.
"""

import dataclasses
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import click

from cloudckpt._cli.app import _cli as cli

ROOT = Path(__file__).parent.parent
MODULES = [
    "cloudckpt",
    "cloudckpt.stores",
    "cloudckpt.compat",
    "cloudckpt.integrations.dcp",
    "cloudckpt.integrations.lightning",
    "cloudckpt.integrations.transformers",
]


def parameters(name, function):
    """A line for each, so that a new optional parameter is a new line."""
    yield f"{name}()"
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{position}: "
        if parameter.name != "self":
            yield f"{name}({where}{parameter.replace(annotation=parameter.empty)})"


def members(name, kind):
    if issubclass(kind, BaseException):
        yield f"{name} is a {kind.__base__.__name__}"
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    # A method that a framework's base class defines is that framework's to call.
    inherited = {member for base in kind.__mro__[1:] for member in vars(base)} - {"__init__"}
    for member, value in vars(kind).items():
        if member in inherited or (member.startswith("_") and member != "__init__"):
            continue
        if member == "__init__" and (getattr(kind, "_is_protocol", False) or kind.__name__ == "Preemption"):
            continue  # users never construct these
        if isinstance(value, property):
            yield f"{name}.{member}"
        elif isinstance(value, classmethod) or inspect.isfunction(value):
            yield from parameters(f"{name}.{member}", getattr(kind, member))


def surface():
    for module in map(importlib.import_module, MODULES):
        for public in module.__all__:
            name, value = f"{module.__name__}.{public}", getattr(module, public)
            yield name
            yield from members(name, value) if inspect.isclass(value) else parameters(name, value)
    context = click.Context(cli)
    commands = {name: cli.get_command(context, name) for name in cli.list_commands(context)}
    for name, command in {"": cli, **commands}.items():
        for parameter in (parameter for parameter in command.params if isinstance(parameter, click.Option)):
            yield from (f"$ cloudckpt {name} {spelling}" for spelling in parameter.opts)


def test_the_public_surface_is_the_recorded_one():
    recorded = set((ROOT / "tests/public_api.txt").read_text().splitlines())
    present = set(surface())
    assert not recorded - present, "released programs rely on these"
    assert not present - recorded, "add these to public_api.txt, or make them private"


def test_no_other_module_is_public():
    files = (path.relative_to(ROOT).with_suffix("") for path in (ROOT / "cloudckpt").rglob("*.py"))
    names = {".".join(path.parts).removesuffix(".__init__") for path in files}
    assert {name for name in names if "._" not in name} == {*MODULES, "cloudckpt.integrations"}


def test_the_readme_example_trains_once_and_then_resumes(tmp_path, s3, monkeypatch):
    readme = (ROOT / "README.md").read_text()
    (config,), (example,), (console,) = (
        re.findall(rf"```{language}\n(.*?)```", readme, re.DOTALL)
        for language in ("yaml", "python", "console")
    )
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.options["endpoint_url"])
    (tmp_path / "config.yaml").write_text(config.replace("s3://my-bucket/run-1", s3.uri))

    def python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, text=True)

    report = f"\nprint('step' in dir(), [(c.step, c.final) for c in cloudckpt.checkpoints({s3.uri!r})])"
    outputs = [python("-c", example + report).strip() for _ in range(2)]
    assert outputs == ["True [(10000, True)]", "False [(10000, True)]"]

    command, shown = console.replace("s3://my-bucket/run-1", s3.uri).split("\n", 1)
    printed = python("-m", *command.split()[1:])
    shown_labels, labels = (set(re.findall(r"^\S+", text, re.MULTILINE)) for text in (shown, printed))
    assert shown_labels <= labels


if __name__ == "__main__":
    print("\n".join(dict.fromkeys(surface())))
