"""Programs and packages that the benchmark installs for itself."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

BENCHMARKS_DIRECTORY = Path(__file__).resolve().parent
PROJECT_DIRECTORY = BENCHMARKS_DIRECTORY.parent
TOOLS_DIRECTORY = PROJECT_DIRECTORY / ".tools"
# The latest Python version of each peer that has no build for the project's.
_LATEST_PYTHON = {"s3torchconnector": (3, 14)}


def find_or_install_minio() -> str:
    """Return the path of the MinIO server: $MINIO, the one on PATH, or conda-forge's."""
    if path := os.environ.get("MINIO") or shutil.which("minio"):
        return path
    prefix = TOOLS_DIRECTORY / "minio"
    executable = prefix / "bin" / "minio"
    if not executable.exists():
        if not shutil.which("micromamba"):
            raise SystemExit("MinIO is missing. Put it on PATH or in $MINIO, or install micromamba.")
        create_command = ["micromamba", "create", "-qy", "-p", str(prefix), "--override-channels"]
        subprocess.run([*create_command, "-c", "conda-forge", "minio-server"], check=True, stdout=sys.stderr)
    return str(executable)


def get_python(peer: str | None) -> str:
    """Return the interpreter of a peer's environment, or this interpreter for None."""
    return str(_get_environment(peer) / "bin/python") if peer else sys.executable


def get_site_packages(peer: str) -> Path:
    return _get_environment(peer) / f"lib/python{get_python_version(peer)}/site-packages"


def get_python_version(peer: str) -> str:
    current = sys.version_info[:2]
    return ".".join(map(str, min(current, _LATEST_PYTHON.get(peer, current))))


def install_peer(peer: str) -> None:
    """Create the environment of a peer, with the release of torch that this environment has."""
    environment, version = _get_environment(peer), get_python_version(peer)
    requirements = BENCHMARKS_DIRECTORY / f"requirements-{peer}.txt"
    torch = f"torch=={metadata.version('torch').partition('+')[0]}"
    stamp, expected = environment / "installed", f"{torch}\n{requirements.read_text()}"
    if stamp.exists() and stamp.read_text() == expected:
        return
    same_version = version == sysconfig.get_python_version()
    python = sys.executable if same_version else shutil.which(f"python{version}")
    print(f"Installing {peer} into {environment}", file=sys.stderr)
    if not python or subprocess.run([python, "-m", "venv", "--clear", environment]).returncode:
        raise SystemExit(
            f"{peer} needs a working python{version} on PATH. Install it, for example with "
            f"`uv python install {version}`, or select other implementations with --contenders."
        )
    arguments: list[str | Path] = [torch, "--requirement", requirements]
    if same_version:  # reuse the packages of this environment, so that pip downloads no second torch
        (get_site_packages(peer) / "parent.pth").write_text(sysconfig.get_path("purelib"))
    else:
        arguments += ["--editable", PROJECT_DIRECTORY]
    pip = [get_python(peer), "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    subprocess.run([*pip, *arguments], check=True)
    stamp.write_text(expected)


def _get_environment(peer: str) -> Path:
    return TOOLS_DIRECTORY / f"{peer}-python{get_python_version(peer)}"
