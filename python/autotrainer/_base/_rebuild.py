"""Finds the source that this installation came from, and the command that rebuilds it from there.

The command never names the package, as PyPI's `autotrainer` is another project.
"""

import importlib.metadata
import json
import shlex
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit


def _record(name: str) -> str:
    """Return a file that the installer left beside our metadata, or an empty string."""
    try:
        return importlib.metadata.distribution("autotrainer").read_text(name) or ""
    except importlib.metadata.PackageNotFoundError:
        return ""


def installed_from() -> list[str]:
    """Return the installer's arguments for our source, whose place is last and empty if gone."""
    origin = json.loads(_record("direct_url.json") or "{}")
    url = urlsplit(origin.get("url", ""))
    place = unquote(url.path) if url.scheme == "file" else origin.get("url", "")
    if url.scheme == "file" and not Path(place).exists():
        return [""]
    if vcs := origin.get("vcs_info"):
        part = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return [f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{part}"]
    return ["-e", place] if origin.get("dir_info", {}).get("editable") else [place]


def _installer() -> list[str]:
    if _record("INSTALLER").strip() == "uv":  # Its environments have no pip.
        return ["uv", "pip", "install", "--python", sys.executable]
    return [sys.executable, "-m", "pip", "install"]


def advice(torch_file: str) -> str:
    """Return how to get a build for the torch whose `__file__` this is."""
    *editable, place = installed_from()
    source = [*editable, place] if place and not urlsplit(place).path.endswith(".whl") else []
    # Without the last option, the wheel cached for the other torch would be installed again.
    options = ["--force-reinstall", "--no-deps", "--no-cache-dir"]
    command = shlex.join([*_installer(), *options, *(source or ["."])])
    root = shlex.quote(str(Path(torch_file).parent))
    return f"Rebuild it{'' if source else ' in its source folder'}: TORCH_ROOT={root} {command}"
