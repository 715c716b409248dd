"""Runs clang-tidy on the C++ sources, reading the heavy headers only once for each folder.

It checks each unit of a build whose files compile together. It joins their text, where the build
has #include lines, because some checks look only at the file that clang-tidy is given. Findings are
reported at their place in the original file.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

# These folders need the headers of CUDA or NCCL, so they are checked only where they are built.
OPTIONAL_FOLDERS = ("cuda", "nccl")
# Another file of the unit could use such a declaration, and so hide that its own file does not.
USING_DECLARATION = re.compile(r"^using [\w:]+::\w+;", re.M)


@dataclass(frozen=True)
class Unit:
    """Source files that are checked together, and the compiler's flags for them."""

    sources: list[Path]
    flags: list[str]


def flags_of(command: str) -> list[str]:
    """Returns a compile command without its compiler, input and output."""
    words = shlex.split(command)
    return words[1 : words.index("-o")]


def built_units(build: Path) -> list[Unit]:
    """Returns the units as CMake compiles them. A file that several targets have appears once."""
    units: dict[tuple[Path, ...], Unit] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = Path(entry["file"])
        names = re.findall(r'^#include "(.*)"', file.read_text(), re.M)
        sources = (
            [Path(name).resolve() for name in names] if file.parent.name == "Unity" else [file]
        )
        units.setdefault(tuple(sources), Unit(sources, flags_of(entry["command"])))
    return list(units.values())


def unbuilt_flags(units: list[Unit]) -> list[str]:
    """Returns flags for the files that this build leaves out, such as the examples."""
    torch = Path(sysconfig.get_path("purelib"), "torch/include")
    return max((unit.flags for unit in units if str(torch) in unit.flags), key=len)


def plan(build: Path, wanted: set[Path], apart: bool) -> list[Unit]:
    """Returns units that hold the wanted files, with the longest first so that no core idles."""
    built, units = built_units(build), []
    for unit in built:
        sources = [source for source in unit.sources if source in wanted]
        alone = [file for file in sources if apart or USING_DECLARATION.search(file.read_text())]
        groups = [[file] for file in alone] + [[file for file in sources if file not in alone]]
        units += [Unit(group, unit.flags) for group in groups if group]
    for source in sorted(wanted.difference(*(unit.sources for unit in built))):
        if source.parent.name not in OPTIONAL_FOLDERS:
            units.append(Unit([source], unbuilt_flags(built)))
    return sorted(units, key=lambda unit: -sum(file.stat().st_size for file in unit.sources))


def join(sources: list[Path], joined: Path) -> list[str]:
    """Writes the sources into one file, and returns the original place of each of its lines."""
    lines, places = [], []
    for source in sources:
        for number, line in enumerate(source.read_text().removesuffix("\n").split("\n"), 1):
            lines.append(line)
            places.append(f"{source}:{number}")
    joined.write_text("\n".join(lines) + "\n")
    return places


def clang_tidy(file: Path, unit: Unit) -> tuple[bool, str]:
    """Returns whether the file is clean, and the findings. The unit's folder gives the rules."""
    folder = unit.sources[0].parent
    rules = next(filter(Path.exists, (up / ".clang-tidy" for up in unit.sources[0].parents)))
    options = "--quiet", f"--config-file={rules}", str(file), "--", f"-iquote{folder}", *unit.flags
    result = subprocess.run(["clang-tidy", *options], capture_output=True, text=True)
    errors = re.sub(r".*warnings? generated.*\n", "", result.stderr)
    return result.returncode == 0, result.stdout + errors


def check(unit: Unit, joined: Path) -> bool:
    """Prints the unit's findings, and returns whether it had none."""
    if len(unit.sources) == 1:
        clean, output = clang_tidy(unit.sources[0], unit)
    else:
        places = join(unit.sources, joined)
        clean, output = clang_tidy(joined, unit)
        place = rf"{re.escape(str(joined))}:(\d+)"
        output = re.sub(place, lambda found: places[int(found[1]) - 1], output)
    print(output, end="", flush=True)
    return clean


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a folder that CMake has configured")
    parser.add_argument("--apart", action="store_true", help="check each file by itself")
    parser.add_argument("files", type=Path, nargs="+")
    given = parser.parse_args()
    if missing := [str(file) for file in given.files if not file.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}. Give paths from the repository's root.")
    build = given.build.resolve()
    units = plan(build, {file.resolve() for file in given.files}, given.apart)
    print(f"clang-tidy on {sum(len(unit.sources) for unit in units)} files in {len(units)} units")
    joined = [build / f"unit_{number}.cpp" for number in range(len(units))]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return 0 if all(list(pool.map(check, units, joined))) else 1


if __name__ == "__main__":
    sys.exit(main())
