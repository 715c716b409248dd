"""Puts off the decoding of an image that the program has opened, until its crop is known.

The program keeps ordinary Pillow images. Each has an attribute `load` of ours, which Pillow calls
before it touches a pixel, and which then has Pillow decode the file after all.
"""

import io
import sys
import weakref
from typing import Any

from autotrainer._base import _compat
from autotrainer._base._native import native

_CLASSES = {
    ("PIL.JpegImagePlugin", "JpegImageFile"),
    ("PIL.PngImagePlugin", "PngImageFile"),
    ("PIL.WebPImagePlugin", "WebPImageFile"),
}
# The modes of files that the native decoders turn into each mode exactly as Pillow does.
_CONVERSIONS = {"RGB": ("RGB", "L", "1", "P", "RGBA", "LA", "CMYK"), "L": ("RGB", "L")}


class BadImage(OSError, RuntimeError):
    """A file that does not decode. A script may catch Pillow's type of error or ours."""


def _with_path(error: Exception, path: Any) -> Exception:
    """Return Pillow's error for a bad file, with the file's path in its message."""
    is_of_the_file = isinstance(error, OSError | SyntaxError | EOFError)
    if not path or not is_of_the_file or getattr(error, "errno", None):
        return error
    name = path.decode(errors="backslashreplace") if isinstance(path, bytes) else str(path)
    if name in str(error):
        return error
    message = f"Cannot load {name}: {str(error).rstrip('.')}. Replace or remove it."
    if type(error) is OSError:
        return BadImage(message).with_traceback(error.__traceback__)
    error.args = (message,)
    return error


def load_with_path(image: Any) -> None:
    try:
        image.load()
    except Exception as error:
        raise _with_path(error, getattr(image, "filename", "")) from None


class UnreadFile:
    """The content of a file that is known to decode."""

    def __init__(self, content: bytes, source: "native.ImageSource", image: Any) -> None:
        self.source, self.mode, self._content = source, image.mode, content
        self._path = image.filename

    def opened_by_pillow(self) -> Any:
        try:
            image = sys.modules["PIL.Image"].open(io.BytesIO(self._content))
            image.load()
        except Exception as error:
            raise _with_path(error, self._path) from None
        return image


class LateLoad:
    """Stands in for an image's `load` until it is called."""

    def __init__(self, image: Any, file: UnreadFile) -> None:
        self.file, self._image, self._mode = file, weakref.ref(image), image.mode
        self._is_opened_one = type(image) is not sys.modules["PIL.Image"].Image
        self._keys, image.load = set(image.info), self

    def is_due(self) -> bool:
        """Return whether the image still exists, and has no pixels yet."""
        return (image := self._image()) is not None and vars(image).get("load") is self

    def __call__(self) -> Any:
        whole, image = self.file.opened_by_pillow(), self._image()
        whole = whole if whole.mode == self._mode else whole.convert(self._mode)
        if image is None:  # The call was on a temporary, as in `convert("RGB").load()`.
            return whole.load()
        # A PNG may have more information after its pixels.
        info = {key: whole.info[key] for key in whole.info.keys() - self._keys} | image.info
        if self._is_opened_one:
            vars(image).update(vars(whole), filename=image.filename)
        image.im, image.info = whole.im, info
        vars(image).pop("load", None)
        return image.load()


def late_load_of(image: Any) -> LateLoad | None:
    load = vars(image).get("load")
    return load if type(load) is LateLoad else None


def is_unread(image: Any) -> bool:
    """Return whether this is a still image of a known format that is opened and no more."""
    return (
        (type(image).__module__, type(image).__name__) in _CLASSES
        and not _compat.has_pixels(image)
        and type(image.fp) in (io.BufferedReader, io.BytesIO)
        and not image.fp.closed
        and not image.decoderconfig  # `draft` sets this.
        and not getattr(image, "is_animated", False)
        and "transparency" not in image.info
        and "load" not in vars(image)
    )


def converts(file_mode: str, mode: Any) -> bool:
    return type(mode) is str and file_mode in _CONVERSIONS.get(mode, ())


def put_off(image: Any, cache: "native.SampleCache | None") -> LateLoad | None:
    """Read and close an unread image's file as Pillow's `load` would, but do not decode it. Return
    None, and leave the image to Pillow, if the file might not decode."""
    image.fp.seek(0)
    content = image.fp.read()
    source = native.ImageSource.in_file(content, image.height, image.width, cache)
    if source is None:
        return None
    image.__exit__(None, None, None)
    image.tile = []
    return LateLoad(image, UnreadFile(content, source, image))


def converted(image: Any, file: UnreadFile, mode: str) -> tuple[Any, LateLoad]:
    """Return what `convert` would, without the pixels."""
    new = _compat.image_without_pixels(sys.modules["PIL.Image"].Image, mode, image.size)
    new.info = image.info.copy()
    return new, LateLoad(new, file)
