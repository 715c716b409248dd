"""Keras on whatever the job has: one device, several, or the tasks of an srun.

It steps with `strategy.run`, since Keras 3's own `fit` fails across several workers.
"""

import keras
import tensorflow as tf
from sklearn.datasets import load_digits

import autotrainer

with autotrainer.scope():
    strategy = tf.distribute.get_strategy()
    layers = keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)
    model, optimizer = keras.Sequential(list(layers)), keras.optimizers.Adam(1e-2)
    optimizer.build(model.trainable_variables)

x, y = load_digits(return_X_y=True)
x = (x / 16).astype("float32")
batches = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x), seed=0)
batches = batches.batch(autotrainer.scale_batch_size(32), drop_remainder=True).repeat(5)


def step(inputs: tf.Tensor, targets: tf.Tensor) -> None:
    with tf.GradientTape() as tape:
        losses = keras.losses.sparse_categorical_crossentropy(targets, model(inputs), True)
        loss = tf.nn.compute_average_loss(losses)
    weights = model.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))


train = tf.function(lambda batch: strategy.run(step, batch))
for batch in strategy.experimental_distribute_dataset(batches):
    train(batch)
print(f"accuracy {(model(x).numpy().argmax(1) == y).mean():.3f}")
