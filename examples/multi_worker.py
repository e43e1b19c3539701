"""One penalised step under `MultiWorkerMirroredStrategy`, on the TensorFlow back end.

Keras's `fit` does not run under this strategy, so the step is written out. Start one process for
each index:

    python examples/multi_worker.py --index 0 & python examples/multi_worker.py --index 1
"""

import argparse
import json
import os

import keras
import numpy as np
import tensorflow as tf

import kgrad

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--index", type=int, required=True)
parser.add_argument("--ports", type=int, nargs="+", default=[23456, 23457])
arguments = parser.parse_args()
os.environ["TF_CONFIG"] = json.dumps(
    {
        "cluster": {"worker": [f"127.0.0.1:{port}" for port in arguments.ports]},
        "task": {"type": "worker", "index": arguments.index},
    }
)
strategy = tf.distribute.MultiWorkerMirroredStrategy()

with strategy.scope():
    half = keras.initializers.Constant(0.5)
    net = keras.Sequential(
        [keras.Input((1,)), kgrad.Linear(1, use_bias=False, kernel_initializer=half)]
    )
    penalty = kgrad.GradientPenalty(10.0, target_norm=0)
    optimizer = keras.optimizers.SGD(0.01)
    optimizer.build(net.trainable_weights)


def replica_step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((net(x, training=True) - y) ** 2) + penalty(net, x)
        loss /= strategy.num_replicas_in_sync  # The replicas' gradients are summed.
    optimizer.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)


x = np.arange(-1, 5, dtype="float32")[:, None]
dataset = tf.data.Dataset.from_tensor_slices((x, 2 * x - 1)).batch(6)
train_step = tf.function(lambda batch: strategy.run(replica_step, args=batch))
for batch in strategy.experimental_distribute_dataset(dataset):
    train_step(batch)
print("weight after one step:", net.get_weights()[0].item())
