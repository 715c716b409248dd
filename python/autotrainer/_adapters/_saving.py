"""Saves estimators and boosters atomically, in the format that the file's suffix names."""

import pickle
from pathlib import Path
from typing import Any

from autotrainer import _core
from autotrainer._base._frameworks import packages_of
from autotrainer._base._log import make_log
from autotrainer._base._ranks import PathLike, is_main

_OWN_SUFFIXES = {"xgboost": (".ubj", ".json"), "lightgbm": (".txt",)}
_PICKLES = (".pkl", ".pickle")
_COMPRESSORS = {".z": "zlib", ".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".lzma": "lzma"}
_JOBLIB = (".joblib", *_COMPRESSORS)
# No reader of one of these formats could load a pickle.
_FORMATS = (".ubj", ".json", ".txt", ".onnx", ".skops", ".pmml", ".cbm", ".safetensors", ".h5")


def _suffix(path: PathLike) -> str:
    return Path(path).suffix.lower()


def _own_suffixes(model: Any) -> tuple[str, ...]:
    return next((own for lib, own in _OWN_SUFFIXES.items() if lib in packages_of(model)), ())


def _pickle(model: Any, path: PathLike) -> None:
    def write(temporary: Path) -> None:
        with temporary.open("wb") as file:
            if _suffix(path) in _PICKLES:  # joblib reads these too, but pickle not joblib's.
                pickle.dump(model, file)
            else:
                import joblib

                joblib.dump(model, file, compress=_COMPRESSORS.get(_suffix(path), 0))

    _core.replace_file(path, write)


def save_booster(booster: Any, path: PathLike | None) -> None:
    """Save a booster in its library's format, unless the suffix names a pickle."""
    if path is None or not is_main():
        return
    suffix, own = _suffix(path), _own_suffixes(booster)
    if suffix in (*_PICKLES, *_JOBLIB):
        _pickle(booster, path)
        return
    if suffix in _FORMATS and suffix not in own:
        make_log().warn(f"{path} is in the booster's {own[0]} format, as it has no {suffix} one")
    if hasattr(booster, "save_raw"):
        saved = booster.save_raw("json" if suffix == ".json" else "ubj")
    else:
        saved = booster.model_to_string().encode()
    _core.replace_file(path, lambda temporary: temporary.write_bytes(saved))


def save_estimator(estimator: Any, path: PathLike | None) -> None:
    """Save an estimator with joblib, unless the suffix names another of its formats."""
    if path is None or not is_main():
        return
    if (suffix := _suffix(path)) not in _own_suffixes(estimator):
        if suffix in _FORMATS:
            make_log().warn(
                f"{path} is in joblib's format, as {type(estimator).__name__} has no {suffix} one. "
                "Read it with joblib.load"
            )
        _pickle(estimator, path)
    elif hasattr(estimator, "get_booster"):
        save_booster(estimator.get_booster(), path)
    else:
        save_booster(estimator.booster_, path)
