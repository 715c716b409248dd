"""Makes a folder that is laid out like LibTorch's download, from PyPI's torch."""

from pathlib import Path


def standalone_libtorch(torch_folder: Path, root: Path) -> Path:
    """Fills `root` with links to torch's headers and libraries, except the library for Python."""
    (root / "lib").mkdir(parents=True)
    (root / "include").symlink_to(torch_folder / "include")
    found = [*torch_folder.parent.glob("nvidia/*/lib/*.so*"), *torch_folder.glob("lib/*.so*")]
    for name, library in {library.name: library for library in found}.items():
        if name != "libtorch_python.so":
            (root / "lib" / name).symlink_to(library)
    return root
