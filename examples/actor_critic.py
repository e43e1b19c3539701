"""An advantage actor-critic balances a pole on a cart, in a loop of one's own with `kgrad.jit`.

The cart and pole are those of Barto, Sutton and Anderson (1983), and many run side by side.
"""

import keras
import numpy as np
from common import arguments
from keras import layers, ops

import kgrad

options = arguments(__doc__, seed={"type": int, "default": 0})
CARTS, HORIZON, DISCOUNT, LIMIT = 32, 16, 0.98, 500
random = np.random.default_rng(options.seed)
keras.utils.set_random_seed(options.seed)


def starts():
    return random.uniform(-0.05, 0.05, (CARTS, 4))


def advance(states, actions):
    """Twenty milliseconds of a push to the left or right. Also says which poles have fallen."""
    _, speed, angle, spin = states.T
    push = (20.0 * actions - 10 + 0.05 * spin**2 * np.sin(angle)) / 1.1
    turn = (9.8 * np.sin(angle) - push * np.cos(angle)) / (2 / 3 - np.cos(angle) ** 2 / 22)
    rates = np.stack([speed, push - turn * np.cos(angle) / 22, spin, turn], axis=1)
    states = states + 0.02 * rates
    return states, (np.abs(states[:, 0]) > 2.4) | (np.abs(states[:, 2]) > np.radians(12))


inputs = keras.Input((4,))
scaled = layers.Rescaling([0.5, 1, 10, 1])(inputs)
agent = keras.Model(inputs, [layers.Dense(n)(layers.Dense(64, "tanh")(scaled)) for n in (2, 1)])
optimizer, seed = keras.optimizers.Adam(3e-3), keras.random.SeedGenerator(options.seed)


@kgrad.jit
def act(states):
    logits, values = agent(states)
    return keras.random.categorical(logits, 1, seed=seed)[:, 0], values[:, 0]


@kgrad.jit
def learn(states, actions, returns):
    def loss():
        logits, values = agent(states)
        advantages = returns - values[:, 0]
        surprise = ops.sparse_categorical_crossentropy(actions, logits, from_logits=True)
        return ops.mean(surprise * ops.stop_gradient(advantages) + ops.square(advantages))

    _, gradients = kgrad.ops.value_and_weight_gradient(loss, agent)
    optimizer.apply(gradients, agent.trainable_weights)


def steps_balanced():
    states, standing, total = starts(), np.ones(CARTS, bool), 0
    for _ in range(LIMIT):
        states, fallen = advance(states, ops.convert_to_numpy(act(states)[0]))
        standing &= ~fallen
        states[~standing] = 0
        total += standing.mean()
    return total


print(f"untrained: {steps_balanced():.0f} steps of {LIMIT}")
states = starts()
for _ in range(100 if options.quick else 1500):
    seen = []
    for _ in range(HORIZON):
        actions = ops.convert_to_numpy(act(states)[0])
        following, fallen = advance(states, actions)
        seen.append((states, actions, fallen))
        states = np.where(fallen[:, None], starts(), following)
    # A fall costs one, and the critic estimates what lies beyond the horizon.
    returns = [ops.convert_to_numpy(act(states)[1])]
    for _, _, fallen in reversed(seen):
        returns.insert(0, np.where(fallen, -1, DISCOUNT * returns[0]))
    visited, taken, _ = map(np.concatenate, zip(*seen))
    learn(visited, taken, np.concatenate(returns[:-1]))
print(f"trained: {steps_balanced():.0f} steps of {LIMIT}")
