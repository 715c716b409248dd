"""Prints the requirements of extras in pyproject.toml, for installing them before a build.

Usage: requirements.py EXTRA...
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def requirements(extras: dict[str, list[str]], name: str) -> Iterator[str]:
    for entry in extras[name]:
        if own := re.fullmatch(r"autotrainer\[(.*)\]", entry):
            for other in own[1].split(","):
                yield from requirements(extras, other)
        else:
            yield entry


project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
print(*project["dependencies"], sep="\n")
for extra in sys.argv[1:]:
    print(*requirements(project["optional-dependencies"], extra), sep="\n")
