"""Watches which code makes a batch's samples, and tells what that code can bear."""

import dis
import sys
import types
from collections.abc import Callable
from typing import Any

from autotrainer._base._reach import is_library, package_of

# These libraries may be called from several threads, on objects that the threads do not share.
_BEAR_THREADS = {
    *("autotrainer", "torch", "torchvision", "torchaudio", "timm", "numpy", "scipy", "pandas"),
    *("dateutil", "PIL", "cv2", "skimage", "soundfile"),
}
_STATEFUL_MODULES = {
    *("signal", "subprocess", "shutil", "tempfile", "sqlite3", "dbm", "shelve", "socket"),
    *("ctypes", "multiprocessing", "threading", "asyncio", "locale", "decimal"),
}
# Code that names one of these changes a file or the whole process, which other threads would see.
_SHARED_EFFECTS = {
    *("write", "write_text", "write_bytes", "writelines", "save", "savez", "savez_compressed"),
    *("savetxt", "dump", "tofile", "to_csv", "imwrite", "imsave", "remove", "unlink", "rename"),
    *("mkdir", "makedirs", "chdir", "system", "popen", "putenv", "catch_warnings"),
    *("redirect_stdout", "seed", "manual_seed", "set_rng_state", "setstate", "set_state"),
    *("fork_rng", "set_num_threads", "set_default_dtype", "get_ident", "current_thread"),
}
_STORES = "STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"


class ObservedCode:
    """The program's own functions that ran during a call, and the packages that they used."""

    def __init__(self) -> None:
        self._seen: dict[types.CodeType, dict[str, Any]] = {}  # Each comes with its globals.
        self.is_whole = sys.getprofile() is None  # A profiler leaves no room for watching.

    def run(self, work: Callable[[], Any]) -> Any:
        if not self.is_whole:
            return work()
        sys.setprofile(self._note)
        try:
            return work()
        finally:
            sys.setprofile(None)

    def _note(self, frame: types.FrameType, event: str, _: Any) -> None:
        if event == "call":
            self._seen[frame.f_code] = frame.f_globals

    def _own(self) -> dict[types.CodeType, dict[str, Any]]:
        return {
            c: names for c, names in self._seen.items() if not is_library(names.get("__name__"))
        }

    def asks_for_types(self) -> bool:
        """Return whether the code could tell a stand-in from the tensor that it stands for."""
        telling = {"type", "__class__"}
        return not self.is_whole or any(telling.intersection(c.co_names) for c in self._own())

    def _packages(self) -> set[str]:
        """Compiled code makes no frames, so what the program's code names counts too."""
        packages = {str(names.get("__name__")).partition(".")[0] for names in self._seen.values()}
        named = {
            package_of(n[name]) for c, n in self._own().items() for name in n.keys() & c.co_names
        }
        for code in self._own():
            imports = (each for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME")
            named.update(str(each.argval).partition(".")[0] for each in imports)
        others = {each for each in packages | named if each not in sys.stdlib_module_names}
        return {*filter(is_library, others), *(named & _STATEFUL_MODULES)}

    def obstacle_to_threads(self) -> str:
        if not self.is_whole:
            return "a profiler is running"
        if unknown := sorted(self._packages() - _BEAR_THREADS):
            return f"it uses {unknown[0]}, which is not known to bear threads"
        for code in self._own():
            if effects := sorted(_SHARED_EFFECTS.intersection(code.co_names)):
                return f"{code.co_name} uses {effects[0]}, which other threads would notice"
            stores = (each for each in dis.get_instructions(code) if each.opname in _STORES)
            if code.co_name != "__init__" and (store := next(stores, None)):
                return f"{code.co_name} assigns to {store.argval}"
        return ""
