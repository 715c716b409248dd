"""Gathers what scripts/gpu-check needs on a machine with no network into one folder.

Run as a program, it only prints the names of the Debian packages that it would gather.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "build/offline"
PREFIX = FOLDER / "usr"
PYTHON_PACKAGES = FOLDER / "python"
LIMIT_MIB = 64

# These are Debian 12's names. Its libraries also run on newer systems, such as Ubuntu 24.04.
DEBIAN_PACKAGES = (
    "catch2",
    "nlohmann-json3-dev",
    *("libfmt-dev", "libfmt9"),
    *("libhwloc-dev", "libhwloc15", "libudev1"),
    *("libhwy-dev", "libhwy1"),
    *("libjpeg62-turbo-dev", "libjpeg62-turbo"),
    *("libpng-dev", "libpng16-16"),
    *("libspdlog-dev", "libspdlog1.10"),
    *("libwebp-dev", "libwebp7"),
    *("libyaml-cpp-dev", "libyaml-cpp0.7"),
    *("zlib1g-dev", "zlib1g"),
)
PYTHON_TOOLS = ("cloudpickle>=2", "pytest>=8", "pytest-xdist>=3.8", "hypothesis>=6")
# What else these need is either large or comes with torch, so it is left to the other machine.
WITHOUT_DEPENDENCIES = ("pytorch-autotune==2.0.*", "optuna>=4", "colorlog", "tqdm")


def _run(*command: str | Path, remedy: str, cwd: Path = ROOT) -> str:
    """Returns the command's output, or exits with that output and the remedy."""
    if not shutil.which(command[0]):
        sys.exit(f"{command[0]} was not found. {remedy}")
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{result.stdout}{result.stderr}{command[0]} failed. {remedy}")
    return result.stdout


def _unpack_debian_packages(folder: Path) -> None:
    remedy = "Gather on Debian 12, with a network and after apt-get update."
    # Older packages use /lib. The link puts all libraries into one folder.
    (folder / "usr/lib").mkdir(parents=True)
    (folder / "lib").symlink_to("usr/lib")
    with tempfile.TemporaryDirectory() as name:
        _run("apt-get", "download", *DEBIAN_PACKAGES, remedy=remedy, cwd=Path(name))
        for package in Path(name).glob("*.deb"):
            archive = package.with_suffix(".tar")
            with archive.open("wb") as file:
                subprocess.run(["dpkg-deb", "--fsys-tarfile", package], stdout=file, check=True)
            subprocess.run(
                ["tar", "-xf", archive, "--keep-directory-symlink"], cwd=folder, check=True
            )


def _make_movable(folder: Path) -> None:
    """Makes the unpacked packages work from any place, and not only from the root."""
    for link in [path for path in folder.rglob("*") if path.is_symlink()]:
        if (target := link.readlink()).is_absolute():
            link.unlink()
            inside = (folder / target.relative_to("/")).resolve()
            link.symlink_to(os.path.relpath(inside, link.parent))
    # A compiler looks for the headers of its architecture only below /usr/include.
    for headers in folder.glob("usr/include/*-linux-gnu"):
        shutil.copytree(headers, headers.parent, dirs_exist_ok=True)
        shutil.rmtree(headers)


def _unpack_wheels(folder: Path) -> None:
    """Takes only pure-Python wheels, since the other machine may have another Python."""
    pure = "--only-binary=:all:", "--implementation=py", "--abi=none", "--platform=any"
    install = sys.executable, "-m", "pip", "install", "--no-compile", "--target", folder, *pure
    remedy = "Gather on a machine where pip reaches its index."
    _run(*install, *PYTHON_TOOLS, remedy=remedy)
    _run(*install, "--no-deps", *WITHOUT_DEPENDENCIES, remedy=remedy)


def _mebibytes(paths: Iterable[Path]) -> float:
    return sum(path.lstat().st_size for path in paths if path.is_file()) / 2**20


def _source_files() -> list[Path]:
    listing = "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"
    names = _run(*listing, remedy="Gather in a git checkout.")
    return [ROOT / name for name in names.split("\0")]


def gather() -> None:
    """Fills the folder anew. It is left absent if it and the sources together exceed the limit."""
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER.parent) as name:
        draft = Path(name, FOLDER.name)
        _unpack_debian_packages(draft)
        _make_movable(draft)
        _unpack_wheels(draft / PYTHON_PACKAGES.name)
        gathered, sources = _mebibytes(draft.rglob("*")), _mebibytes(_source_files())
        sizes = f"The packages take {gathered:.1f} MiB and the sources {sources:.1f} MiB"
        if gathered + sources > LIMIT_MIB:
            sys.exit(
                f"{sizes}, but only {LIMIT_MIB} MiB may travel. Delete or ignore large files in "
                "the checkout, or shorten the lists in scripts/offline.py."
            )
        draft.rename(FOLDER)
    print(f"{sizes}. Copy {FOLDER.relative_to(ROOT)} to the other machine with the sources.")


def library_folders() -> list[Path]:
    """Returns the folders of the gathered shared libraries, or none if nothing was gathered."""
    return list(PREFIX.glob("lib/*-linux-gnu"))


if __name__ == "__main__":
    print(*DEBIAN_PACKAGES, sep="\n")
