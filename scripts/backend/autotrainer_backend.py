"""The build back end: it chooses the torch to build for, and then calls scikit-build-core.

The wheel is pinned to that torch. The choice reaches CMake and the metadata through the same two
environment variables, so they cannot differ.
"""

import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import build_sdist as build_sdist
from scikit_build_core.build import get_requires_for_build_sdist as get_requires_for_build_sdist

Settings = dict[str, Any] | None

_LOCATE = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"


def _setting(name: str, settings: Settings) -> str:
    given = (settings or {}).get(f"cmake.define.{name}", os.environ.get(name, ""))
    return str(given[-1] if isinstance(given, list) else given)


def _wants_torch(settings: Settings) -> bool:
    return _setting("AUTOTRAINER_TORCH", settings).upper() not in ("OFF", "0", "NO", "FALSE", "N")


def _torch_root(settings: Settings) -> str:
    """Returns the folder of the torch to build for, or an empty string if there is none."""
    if root := _setting("TORCH_ROOT", settings):
        return root
    # -E looks past pip's build isolation, at the environment that we are installed into.
    for flags in (["-E"], []):
        found = subprocess.run([sys.executable, *flags, "-c", _LOCATE], capture_output=True)
        if found.returncode == 0:
            return os.fsdecode(found.stdout.splitlines()[-1])
    return ""


def _choose_torch(settings: Settings) -> None:
    wanted = _wants_torch(settings)
    root = _torch_root(settings) if wanted else ""
    if wanted and not root:
        sys.exit("torch was not found. Run pip install torch, or set AUTOTRAINER_TORCH=OFF.")
    os.environ.update(AUTOTRAINER_TORCH="ON" if wanted else "OFF", TORCH_ROOT=root)


def _minor_version(root: Path) -> str:
    file = root / "version.py"
    text = file.read_text() if file.is_file() else ""
    if version := re.search(r"^__version__ = .(\d+\.\d+)", text, re.M):
        return version[1]
    sys.exit(f"TORCH_ROOT is {root}, which is not the folder of Python's torch package.")


class Dependencies:
    """The dynamic-metadata provider that adds to the dependencies in pyproject.toml."""

    def build_state(self, state: str) -> None:
        self._compiles = state != "sdist"

    def dynamic_metadata(self, _settings: object, _project: object) -> dict[str, list[str]]:
        if not self._compiles or not _wants_torch(None):
            return {"dependencies": []}
        version = _minor_version(Path(os.environ["TORCH_ROOT"]))
        return {"dependencies": ["numpy", f"torch=={version}.*"]}

    def dynamic_wheel(self, _settings: object) -> Mapping[str, bool]:
        return {"dependencies": True}


def _torch_requirement(settings: Settings) -> list[str]:
    return ["torch>=2.9"] if _wants_torch(settings) and not _torch_root(settings) else []


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    usual = build.get_requires_for_build_wheel(config_settings)
    return [*usual, "patchelf>=0.17.2", *_torch_requirement(config_settings)]


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    usual = build.get_requires_for_build_editable(config_settings)
    return [*usual, *_torch_requirement(config_settings)]


def _with_torch_chosen(hook: Callable[..., str]) -> Callable[..., str]:
    def run(folder: str, config_settings: Settings = None, *rest: Any, **named: Any) -> str:
        _choose_torch(config_settings)
        return hook(folder, config_settings, *rest, **named)

    return run


prepare_metadata_for_build_wheel = _with_torch_chosen(build.prepare_metadata_for_build_wheel)
prepare_metadata_for_build_editable = _with_torch_chosen(build.prepare_metadata_for_build_editable)
build_wheel = _with_torch_chosen(build.build_wheel)
build_editable = _with_torch_chosen(build.build_editable)
