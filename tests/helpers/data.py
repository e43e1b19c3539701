"""Small data, in the forms that users hold it."""

import keras
import numpy as np

LINE_X = np.arange(-1, 5, dtype="float32")[:, None]


LINE_Y = 2 * LINE_X - 1


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


class Rows(keras.utils.PyDataset):
    def __init__(self, x, y=None, endless=False, **kwargs):
        super().__init__(**kwargs)
        self.x, self.y, self.endless = x, x if y is None else y, endless

    @property
    def num_batches(self):
        return None if self.endless else -(-len(self.x) // 4)

    def __getitem__(self, index):
        part = slice(4 * (index % 3), 4 * (index % 3) + 4)
        return self.x[part], self.y[part]


def dataset(*arrays):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices(arrays).batch(4)
