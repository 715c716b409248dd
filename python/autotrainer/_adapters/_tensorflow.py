"""Chooses TensorFlow's distribution strategy, and implements `train` for a Keras model."""

import functools
import os
import shutil
import sys
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, cast

from autotrainer import _core
from autotrainer._base._log import make_log
from autotrainer._base._ranks import is_main


def _tensorflow() -> Any:
    try:
        import tensorflow
    except ImportError as error:
        raise ImportError("This needs TensorFlow. Run pip install tensorflow.") from error
    return tensorflow


def _across_workers(tf: Any, job: _core.Job) -> Any:
    if "TF_CONFIG" not in os.environ:
        os.environ["TF_CONFIG"] = _core.tf_config(job)
    try:
        gpus = tf.config.list_physical_devices("GPU")
        if job.procs_per_node > 1 and (own := _core.gpu_of(job, len(gpus))) is not None:
            tf.config.set_visible_devices(gpus[own], "GPU")
        return tf.distribute.MultiWorkerMirroredStrategy()
    except RuntimeError as error:
        raise RuntimeError(
            f"TensorFlow cannot join the other workers ({error}). Call scope() or "
            "scale_batch_size() before anything else of TensorFlow's."
        ) from error


@functools.cache
def _strategy() -> Any:
    tf, job = _tensorflow(), _core.detect_job()
    if job.world_size > 1 or "TF_CONFIG" in os.environ:
        strategy, kind = _across_workers(tf, job), "MultiWorkerMirroredStrategy"
    else:
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        names, kind = [device.name for device in devices], "MirroredStrategy"
        strategy = tf.distribute.MirroredStrategy(names) if len(names) > 1 else None
    if strategy is None:
        make_log().info("TensorFlow: one device, so the default strategy")
        return tf.distribute.get_strategy()
    make_log().info(f"TensorFlow: {kind}, with {strategy.num_replicas_in_sync} replicas")
    return strategy


def scope() -> AbstractContextManager[Any]:
    """Return the strategy's context in which to build and compile a Keras model.

    The strategy is the default one on one device, MirroredStrategy on several, and
    MultiWorkerMirroredStrategy in a job of several tasks.
    """
    return cast(AbstractContextManager[Any], _strategy().scope())


def scale_batch_size(per_replica_batch: int) -> int:
    """Return the global batch size that gives each replica `per_replica_batch` samples."""
    if not hasattr(per_replica_batch, "__index__") or per_replica_batch < 1:
        raise ValueError(f"per_replica_batch is {per_replica_batch!r}. Give a whole number from 1.")
    return int(per_replica_batch * _strategy().num_replicas_in_sync)


def _compile(model: Any, keras: Any, lr: float | None, loss: Any, optimizer: Any) -> None:
    if loss is not None or optimizer is not None or getattr(model, "optimizer", None) is None:
        if (loss := loss or getattr(model, "loss", None)) is None:
            raise ValueError("The Keras model has no loss. Compile it, or pass loss_fn.")
        strategy = getattr(model, "distribute_strategy", None) or _strategy()
        with strategy.scope():  # The rest of an earlier compile stays, such as its loss_weights.
            options = keras.saving.deserialize_keras_object(model.get_compile_config() or {})
            chosen = keras.optimizers.get(optimizer or options.get("optimizer") or "adam")
            model.compile(**{**options, "optimizer": chosen, "loss": loss})
    if lr is not None:
        model.optimizer.learning_rate = lr


def _save(model: Any, path: str | os.PathLike[str]) -> None:
    """Save the model from rank 0. Every worker must call Keras's `save`, which picks the format by
    the file's suffix."""
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, Path(path).name)
        _core.write_naming(draft, lambda: model.save(draft))
        if is_main():
            _core.replace_file(path, lambda temporary: shutil.copyfile(draft, temporary))


def train_keras(
    model: Any,
    x: Any,
    y: Any,
    epochs: int,
    lr: float | None,
    loss: Any,
    optimizer: Any,
    patience: int | None,
    save_path: str | os.PathLike[str] | None,
) -> Any:
    if x is None:
        raise TypeError("A Keras model needs its data. Pass a tf.data.Dataset, or inputs and y.")
    if save_path is not None and Path(save_path).suffix not in (".keras", ".h5"):
        raise ValueError(f"Keras cannot save to {save_path}. End the name in .keras.")
    packages = (kind.__module__.split(".")[0] for kind in type(model).__mro__)
    keras = sys.modules[next(name for name in packages if name in ("keras", "tf_keras"))]
    _compile(model, keras, lr, loss, optimizer)
    log = make_log()

    def after_epoch(epoch: int, figures: dict[str, float]) -> None:
        log.info(f"epoch {epoch + 1}/{epochs}: training loss {figures['loss']:.4g}")
        if not abs(figures["loss"]) < float("inf"):
            raise RuntimeError("The loss is NaN or infinite. Check the data for them, or lower lr.")

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=after_epoch)]
    if patience is not None:
        callbacks.append(
            keras.callbacks.EarlyStopping("loss", patience=patience, restore_best_weights=True)
        )
    try:
        model.fit(x, y, epochs=epochs, callbacks=callbacks, verbose=0)
    except ValueError as error:
        if "PerReplica" not in str(error):
            raise
        raise RuntimeError(
            "Keras 3's fit fails across several workers. Step with strategy.run."
        ) from error
    if save_path is not None:
        _save(model, save_path)
    return model
