"""Copies libraries and their licence notices into a wheel, so that it runs on other machines.

auditwheel does similar work, but copies no notices and refuses toolchains newer than its policies.
"""

import argparse
import hashlib
import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_RUN_PATH = "$ORIGIN:$ORIGIN/../torch/lib"
_NOTICE = re.compile(r"/share/licenses/|/(copyright|copying|licen[cs]e|notice)[^/]*$", re.I)


def _ask(*command: str | Path) -> list[str]:
    """Returns the lines that a package manager prints, or none if it is absent or fails."""
    if not shutil.which(command[0]):
        return []
    answer = subprocess.run(command, capture_output=True, text=True)
    return answer.stdout.splitlines() if answer.returncode == 0 else []


def _conda_notices(file: Path) -> list[Path]:
    prefix = next((folder for folder in file.parents if (folder / "conda-meta").is_dir()), None)
    if prefix is None:
        return []
    for record in prefix.glob("conda-meta/*.json"):
        package = json.loads(record.read_text())
        if str(file.relative_to(prefix)) in package.get("files", ()):
            unpacked = package.get("extracted_package_dir") or package["link"]["source"]
            return list(Path(unpacked, "info/licenses").rglob("*"))
    return []


def _system_notices(file: Path) -> list[Path]:
    # With a merged /usr, dpkg may know the file by either path.
    owners = _ask("dpkg", "-S", file) or _ask("dpkg", "-S", str(file).removeprefix("/usr"))
    if not owners:
        return [Path(name) for name in _ask("rpm", "-qfl", file) if _NOTICE.search(name)]
    notice = Path("/usr/share/doc", owners[-1].split(":")[0], "copyright")
    # Debian's notices refer to the long licences, and do not quote them.
    text = notice.read_text(errors="replace") if notice.is_file() else ""
    return [notice, *map(Path, re.findall(r"/usr/share/common-licenses/[\w.-]*\w", text))]


def _copy_notices(notices: list[Path], folder: Path) -> None:
    found = [notice for notice in notices if notice.is_file()]
    if not found:
        print(
            f"warning: found no licence notice for {folder.name}; add it before sharing the wheel",
            file=sys.stderr,
        )
    for notice in found:
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(notice, folder / notice.name)


def _pybind11_notices() -> list[Path]:
    with suppress(importlib.metadata.PackageNotFoundError):
        files = importlib.metadata.files("pybind11") or []
        return [Path(file.locate()) for file in files if file.name == "LICENSE"]
    return []


def _add_notices(files: list[Path], folder: Path) -> None:
    for file in files:
        name = re.sub(r"^lib|-?config$", "", file.name.split(".")[0], flags=re.I)
        real = file.resolve()
        _copy_notices(_conda_notices(real) or _system_notices(real), folder / name)
    _copy_notices(_pybind11_notices(), folder / "pybind11")


def _patchelf(file: Path, *options: str) -> None:
    beside_python = shutil.which("patchelf", path=Path(sys.executable).parent)
    program = shutil.which("patchelf") or beside_python
    if program is None:
        sys.exit("patchelf was not found. Run pip install patchelf.")
    subprocess.run([program, *options, file], check=True)


def _carry(library: Path, package: Path) -> str:
    """Copies a library under a unique name, as the loader reuses any library of the same name."""
    content = library.read_bytes()
    name = library.name.replace(".so", f"-{hashlib.sha256(content).hexdigest()[:8]}.so", 1)
    (package / name).write_bytes(content)
    _patchelf(package / name, "--set-soname", name)
    return name


def _relink(file: Path, names: dict[str, str], dropped: list[str]) -> None:
    _patchelf(file, "--remove-rpath")
    for name in dropped:
        _patchelf(file, "--remove-needed", name)
    _patchelf(file, *(word for pair in names.items() for word in ("--replace-needed", *pair)))
    # This sets the older kind of run path, which LD_LIBRARY_PATH cannot override.
    _patchelf(file, "--force-rpath", "--set-rpath", _RUN_PATH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path)
    parser.add_argument("--carry", type=Path, nargs="*", default=[])
    parser.add_argument("--compiled-in", type=Path, nargs="*", default=[])
    parser.add_argument("--drop", nargs="*", default=[])
    given = parser.parse_args()
    names = {library.name: _carry(library, given.package) for library in given.carry}
    for file in given.package.glob("*.so*"):
        _relink(file, names, given.drop)
    _add_notices([*given.carry, *given.compiled_in], given.package / "licenses")


if __name__ == "__main__":
    main()
