"""The memory of one training step of a reversible stack, against its depth.

Run it as `python -m benchmarks.reversible`, with `KERAS_BACKEND` set. Each figure has a fresh
process, and is the rise of its memory during a step that has been compiled already.
"""

import sys

import keras
import numpy as np

from benchmarks import timing
from examples.reversible import Reversible, network

ROWS, WIDTH, DEPTHS = 8192, 256, (12, 48)


class Plain(Reversible):
    def call(self, a, b):
        return self.run(a, b)


class Native(Reversible):
    """The same backward pass, as a `torch.autograd.Function`."""

    def call(self, a, b):
        import torch

        stack = self

        class Function(torch.autograd.Function):
            @staticmethod
            def forward(context, a, b, *weights):
                context.save_for_backward(*(outputs := stack.run(a, b)))
                return outputs

            @staticmethod
            def backward(context, of_a, of_b):
                (a, b), of_weights = context.saved_tensors, []
                for block in reversed(stack.blocks):
                    sources = [a.detach().requires_grad_(), *(w.value for w in block.weights)]
                    with torch.enable_grad():
                        change = block(sources[0])
                    through_block, *of_block = torch.autograd.grad(change, sources, of_b)
                    a, b, of_a, of_b = b - change, a, of_b, of_a + through_block
                    of_weights = of_block + of_weights
                return of_a, of_b, *of_weights

        return Function.apply(a, b, *(weight.value for weight in self.weights))


KINDS = {"`order=1`": Reversible, "autodiff": Plain}
if keras.config.backend() == "torch":
    KINDS["`autograd.Function`"] = Native


def megabytes(name, depth):
    model = network(int(depth), WIDTH, 8, KINDS[name])
    model.compile("sgd", "mse")
    batch = np.ones((ROWS, 8), "float32"), np.ones((ROWS, 10), "float32")
    model.train_on_batch(*batch)
    with timing.PeakMemory() as peak:
        model.train_on_batch(*batch)
    return peak.megabytes


def main():
    timing.header("backward pass", *(f"{depth} blocks, MB" for depth in DEPTHS))
    for name in KINDS:
        sizes = (timing.in_fresh_process("benchmarks.reversible", name, d) for d in DEPTHS)
        timing.row(name, *(f"{size:,.0f}" for size in sizes))


if __name__ == "__main__":
    print(megabytes(*sys.argv[1:])) if sys.argv[1:] else main()
