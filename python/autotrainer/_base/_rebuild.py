"""The command that rebuilds this installation from the source that it came from.

It never names the package, as PyPI's `autotrainer` is another project.
"""

import importlib.metadata
import json
import shlex
import sys
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit


def _record(name: str) -> str:
    """A file that the installer left beside our metadata."""
    try:
        return importlib.metadata.distribution("autotrainer").read_text(name) or ""
    except importlib.metadata.PackageNotFoundError:
        return ""


def _source(origin: dict[str, Any]) -> list[str]:
    """The installer's arguments for a direct_url.json; none for a wheel or a deleted source."""
    url = urlsplit(origin.get("url", ""))
    local = Path(unquote(url.path)) if url.scheme == "file" else None
    if not url.scheme or url.path.endswith(".whl") or (local and not local.exists()):
        return []
    if vcs := origin.get("vcs_info"):
        part = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return [f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{part}"]
    editable = ["-e"] if origin.get("dir_info", {}).get("editable") else []
    return [*editable, str(local or origin["url"])]


def _installer() -> list[str]:
    if _record("INSTALLER").strip() == "uv":  # Its environments have no pip.
        return ["uv", "pip", "install", "--python", sys.executable]
    return [sys.executable, "-m", "pip", "install"]


def advice(torch_file: str) -> str:
    """What to do to get a build for the torch whose `__file__` this is."""
    source = _source(json.loads(_record("direct_url.json") or "{}"))
    # Without the last option, the wheel cached for the other torch would be installed again.
    options = ["--force-reinstall", "--no-deps", "--no-cache-dir"]
    command = shlex.join([*_installer(), *options, *(source or ["."])])
    root = shlex.quote(str(Path(torch_file).parent))
    return f"Rebuild it{'' if source else ' in its source folder'}: TORCH_ROOT={root} {command}"
