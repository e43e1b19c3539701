"""The tests compile thousands of tiny programs and run each once. This makes that cheaper.

Nothing here changes what a program computes. It uses private names, so each part acts only on the
release that it was written for.
"""

import functools
import itertools
import os
import threading
from unittest import mock

_PROGRAMS_PER_CONTEXT = 200


def on_jax():
    import jax

    if not jax.__version__.startswith("0.10."):
        return
    from jax._src.interpreters import mlir

    # An XLA that does not know a flag ends the process, so these are set only while JAX reads
    # them, and TensorFlow never does.
    flags = (
        " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        " --xla_llvm_disable_expensive_passes=true"
    )
    with mock.patch.dict(os.environ, XLA_FLAGS=os.environ["XLA_FLAGS"] + flags):
        jax.jit(lambda x: x + 1)(0)
    jax.config.update("jax_traceback_in_locations_limit", 0)

    # JAX would make an MLIR context for each program, in a tenth of the tests' time.
    new_context, programs = mlir.make_ir_context, itertools.count()
    shared = functools.lru_cache(4)(lambda *_: new_context())
    mlir.make_ir_context = lambda: shared(
        threading.get_ident(), next(programs) // _PROGRAMS_PER_CONTEXT
    )
