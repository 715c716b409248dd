"""Watches the code that makes a batch's samples, to tell whether threads or stand-ins are safe."""

import dis
import sys
import types
from collections.abc import Callable
from typing import Any

from autotrainer._base._reach import is_library, package_of
from autotrainer._data._parts._writes import shared_write_in

# These libraries may be called from several threads, on objects that the threads do not share.
_THREAD_SAFE = {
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
    *("lseek", "readinto", "randn", "randu", "randShuffle"),  # OpenCV has a generator a thread.
}
# Code that names one of these could tell a stand-in from a tensor, or read past it.
_SEES_STAND_INS = {"type", "__class__", "to_dlpack"}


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

    def _named_code(self) -> dict[types.CodeType, dict[str, Any]]:
        """Return the code that ran, and the program's functions that it may call later."""
        found = self._own()
        pending = list(found.items())
        while pending:
            code, names = pending.pop()
            holders = [names, *(vars(kind) for kind in names.values() if type(kind) is type)]
            for value in (holder.get(name) for holder in holders for name in code.co_names):
                is_own = isinstance(value, types.FunctionType) and not is_library(package_of(value))
                if (
                    is_own
                    and value
                    and value.__code__ not in found
                    and value.__name__ != "__init__"
                ):
                    found[value.__code__] = value.__globals__
                    pending.append((value.__code__, value.__globals__))
        return found

    def may_see_stand_ins(self) -> bool:
        return any(_SEES_STAND_INS.intersection(code.co_names) for code in self._named_code())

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
        if unknown := sorted(self._packages() - _THREAD_SAFE):
            return f"it uses {unknown[0]}, which is not known to be thread-safe"
        for code, names in self._named_code().items():
            if effects := sorted(_SHARED_EFFECTS.intersection(code.co_names)):
                return f"{code.co_name} uses {effects[0]}, which other threads would notice"
            if write := shared_write_in(code, names):
                return write
        return ""
