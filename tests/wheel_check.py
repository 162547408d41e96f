"""Installs the built wheel, and then a git URL, outside the checkout: bare, and with each extra in turn."""

import re
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from importlib import metadata
from pathlib import Path
from urllib.parse import quote

from packaging.requirements import Requirement

import tests.conftest  # noqa: F401  (keeps the SDKs on loopback)

ROOT = Path(__file__).parent.parent
# The code that needs each extra. Constructing a Checkpointer makes no request.
EXTRAS = {
    "s3": "import cloudckpt; cloudckpt.Checkpointer('s3://bucket/run')",
    "gcs": "import cloudckpt; cloudckpt.Checkpointer('gs://bucket/run')",
    "lightning": "import cloudckpt.integrations.lightning",
    "transformers": "import cloudckpt.integrations.transformers",
}


def find_distributions(requirement, visited):
    """Yield the installed distribution of `requirement`, and those of its transitive dependencies."""
    if (key := (requirement.name, frozenset(requirement.extras))) in visited:
        return
    visited.add(key)
    yield (distribution := metadata.distribution(requirement.name))
    extras = {"", *requirement.extras}
    for dependency in map(Requirement, distribution.requires or ()):
        if not dependency.marker or any(dependency.marker.evaluate({"extra": extra}) for extra in extras):
            yield from find_distributions(dependency, visited)


def link_torch(environment, link_directory):
    """Expose this environment's torch and its dependencies, and nothing else, to `environment`.

    pip then need not unpack 3 GB again. It uninstalls nothing outside `environment`, so `link_directory`
    must be outside it too.
    """
    link_directory.mkdir()
    for distribution in find_distributions(Requirement("torch"), set()):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (link := link_directory / name).is_symlink():
                link.symlink_to(distribution.locate_file(name))
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    (site_packages / "torch.pth").write_text(str(link_directory))


def check(folder):
    def run(*command, check=True):
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if check and result.returncode:
            sys.exit(f"{command} failed:\n{result.stdout}{result.stderr}")
        return result

    run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    (wheel,) = folder.glob("dist/*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "cloudckpt/py.typed" in names
    assert all(name.startswith("cloudckpt") for name in names)

    venv.create(folder / "env", with_pip=True)
    link_torch(folder / "env", folder / "torch-links")
    python, cli = folder / "env/bin/python", folder / "env/bin/cloudckpt"
    install = python, "-m", "pip", "install", "--no-compile"
    readme = (ROOT / "README.md").read_text()
    config, example = (
        re.search(rf"```{kind}\n(.*?)```", readme, re.DOTALL)[1] for kind in ("yaml", "python")
    )
    # The bare wheel has no SDK, so the run goes to a folder.
    (folder / "config.yaml").write_text(config.replace("s3://my-bucket/run-1", "runs/first"))

    def use(source):
        run(python, "-c", example)
        assert "latest" in run(cli, "ls", "runs/first").stdout
        assert "finished" in run(cli, "status", "runs/first").stdout
        run(cli, "verify", "runs/first")
        print(f"{source}: the README's example and the command line work")

    run(*install, wheel)
    # torch is linked in any case, so only the metadata shows that the wheel requires it.
    requirements = run(python, "-m", "pip", "show", "cloudckpt").stdout
    assert re.search(r"^Requires:.* torch(,|$)", requirements, re.MULTILINE), requirements
    use("bare wheel")
    run(python, "-c", "import cloudckpt.integrations.dcp")
    for extra, code in EXTRAS.items():
        assert f"cloudckpt[{extra}]" in run(python, "-c", code, check=False).stderr
        run(*install, f"{wheel}[{extra}]")
        run(python, "-c", code)
        print(f"[{extra}]: named while it is missing, and works once installed")

    run(python, "-m", "pip", "uninstall", "--yes", "cloudckpt")
    run(*install, f"cloudckpt[all,dcp] @ git+file://localhost{quote(str(ROOT))}")
    use("git URL")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        check(Path(temporary))
