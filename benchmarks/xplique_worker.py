"""Runs Xplique in its own environment, answering pickled requests on standard input."""

import os
import pickle
import sys

from benchmarks import networks
from benchmarks.timing import measure


def main():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the libraries print must not mix with the replies.
    import numpy as np
    from xplique.attributions import IntegratedGradients

    explainers = {}
    while sys.stdin.buffer.peek(1):
        name, batch_size, weights, x, with_memory = pickle.load(sys.stdin.buffer)
        if (name, batch_size) not in explainers:
            model = getattr(networks, name)()
            explainer = IntegratedGradients(model, batch_size=batch_size, steps=networks.IG_STEPS)
            explainers[name, batch_size] = model, explainer
        model, explainer = explainers[name, batch_size]
        model.set_weights([np.array(weight, "float32") for weight in weights])
        x, targets = np.array(x, "float32"), np.eye(10, dtype="float32")[[0] * len(x)]

        def run(explainer=explainer, x=x, targets=targets):
            return explainer(x, targets).numpy().tolist

        pickle.dump(measure(run, with_memory), replies)
        replies.flush()


if __name__ == "__main__":
    main()
