"""kgrad, hand-written code and the peers, each behind the interface of `Contender`."""

import functools
import importlib
import os
import pickle
import subprocess

import keras
import numpy as np

from benchmarks.networks import IG_STEPS, RATE
from benchmarks.timing import Contender, on_host

BACKEND = keras.config.backend()


def native(backend=BACKEND):
    return importlib.import_module(f"benchmarks.native_{backend}")


def query(name, model, function, tolerance=2e-3):
    """A kgrad function of `model` and NumPy data."""

    def prepare(weights, x):
        model.set_weights(weights)

        def run():
            result = function(model, x)
            return lambda: result

        return run

    return Contender(name, prepare, tolerance, warm_up=33 if BACKEND == "torch" else 5)


def in_batches(name, module, function, rows, *extra):
    """A loop of `function(weights, batch, *extra)`, from NumPy to NumPy."""

    def prepare(weights, x):
        weights, tensors = ([module.tensor(a) for a in arrays] for arrays in (weights, extra))

        def run():
            batches = (module.tensor(x[start : start + rows]) for start in range(0, len(x), rows))
            parts = [on_host(function(weights, batch, *tensors)) for batch in batches]
            result = parts[0] if len(parts) == 1 else np.concatenate(parts)
            return lambda: result

        return run

    return Contender(f"{name}, {rows} rows", prepare, tolerance=1e-5)


def handwritten(name, sizes, *extra):
    module = native()
    return [
        in_batches(f"by hand, {label}", module, compiler(getattr(module, name)), rows, *extra)
        for label, compiler in module.COMPILERS.items()
        for rows in sizes
    ]


def captum(method, sizes):
    from captum import attr

    module = native("torch")

    def attribute(weights, x):
        forward, x = functools.partial(module.forward, weights), x.requires_grad_()
        if method == "gradient":
            return attr.Saliency(forward).attribute(x, target=0, abs=False).detach()
        return attr.IntegratedGradients(forward).attribute(x, target=0, n_steps=IG_STEPS).detach()

    return [in_batches("Captum", module, attribute, rows) for rows in sizes]


@functools.cache
def _xplique_process(python):
    command = [python, "-m", "benchmarks.xplique_worker"]
    environment = {**os.environ, "KERAS_BACKEND": "tensorflow"}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


class _Remote:
    def __init__(self, python, network, batch_size, weights, x):
        # As lists, since the two environments have different versions of NumPy.
        self.request = (network, batch_size, [weight.tolist() for weight in weights], x.tolist())
        self.process = _xplique_process(python)

    def measure(self, with_memory):
        pickle.dump((*self.request, with_memory), self.process.stdin)
        self.process.stdin.flush()
        seconds, peak, result = pickle.load(self.process.stdout)
        return seconds, peak, np.array(result)


def xplique(python, network, sizes):
    # It uses the trapezoid rule, so it agrees only as far as 32 steps have converged.
    return [
        Contender(
            f"Xplique, {size} points", functools.partial(_Remote, python, network, size), 0.15
        )
        for size in sizes
        if python
    ]


def _update(before, after):
    return np.concatenate([(on_host(new) - old).ravel() for old, new in zip(before, after)])


def keras_steps(name, model, net, loss, *, jit="auto", tolerance=2e-3):
    """The step that `fit` compiles, without the input pipeline around it."""
    model.compile(keras.optimizers.SGD(RATE), loss, jit_compile=jit)

    def prepare(weights, batch):
        net.set_weights(weights)
        batch = tuple(keras.ops.convert_to_tensor(array) for array in batch)
        state = []
        if BACKEND == "jax":
            if not model.optimizer.built:
                model.test_on_batch(*batch)
            groups = (model.trainable_variables, model.non_trainable_variables)
            groups += (model.optimizer.variables, model.metrics_variables)
            state = [tuple([variable.value.copy() for variable in group] for group in groups)]
        model.make_train_function()

        def run():
            result = model.train_function(*state, iter([batch]))
            # On JAX a stock model returns its new weights, and kgrad's put them in place.
            after = result[1][0] if state else None
            if state:
                (after[0] if after else net.weights[0].value).block_until_ready()
            return lambda: _update(weights, after or net.get_weights())

        return run

    return Contender(name, prepare, tolerance)


def native_steps(name, module, step, compilers=None, tolerance=2e-3):
    def prepare(compiled, weights, batch):
        tensors, batch = ([module.tensor(a) for a in arrays] for arrays in (weights, batch))

        def run():
            updated = compiled(tensors, *batch)
            on_host(updated[-1])  # Waits for the result.
            return lambda: _update(weights, updated)

        return run

    return [
        Contender(
            f"{name}, {label}",
            functools.partial(prepare, module.COMPILERS[label](step)),
            tolerance,
        )
        for label in compilers or module.COMPILERS
    ]


def folx():
    from folx import forward_laplacian

    def operator(f):
        return lambda point: forward_laplacian(f)(point).laplacian

    module = native("jax")
    return native_steps("folx", module, functools.partial(module.laplacian_step, operator=operator))


def deepxde():
    os.environ["DDE_BACKEND"] = "pytorch"
    import deepxde as dde

    def operator(u, x):
        total = sum(dde.grad.hessian(u, x, i=i, j=i) for i in range(x.shape[1]))
        dde.grad.clear()
        return total[:, 0]

    module = native("torch")
    return native_steps(
        "DeepXDE on torch", module, functools.partial(module.laplacian_step, operator=operator)
    )
