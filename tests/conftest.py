import gc
import os

# Before any framework loads: quiet logs, no window, and two CPU devices to distribute over.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
if "PYTEST_XDIST_WORKER" in os.environ:
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"):
        os.environ.setdefault(name, "1")
# The tests compare more digits than a GPU's default TF32 has.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "float32")
# Several processes share the GPU, so none may take most of its memory at the start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
# The tests compile thousands of tiny programs and run each once, so LLVM need not optimise them.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import hypothesis
import keras
import pytest

from kgrad._analysis.probes import Probe
from tests.helpers import quick_compiling

if keras.config.backend() == "tensorflow":
    import tensorflow as tf

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )

if keras.config.backend() == "jax":
    quick_compiling.on_jax()

# Tracing allocates so much that the collector would keep walking the frameworks' own objects.
gc.freeze()
gc.set_threshold(50_000)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=8,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--compiled",
        action="store_true",
        help="compile each query at its first run, as kgrad does for one that is repeated",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """On TensorFlow, XLA is the third mode of each sweep, and the slowest."""
    for item in items:
        mode = getattr(getattr(item, "callspec", None), "params", {}).get("mode")
        if keras.config.backend() == "tensorflow" and mode == "xla":
            item.add_marker("slow")


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """What outlives a file of tests stays for good, so no later collection need walk it."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def compiled_at_once(monkeypatch):
    monkeypatch.setattr("kgrad._backend.native.brief_runs", 0)


@pytest.fixture(autouse=True)
def _compiled_if_asked(request):
    if request.config.getoption("--compiled"):
        request.getfixturevalue("compiled_at_once")


@pytest.fixture(autouse=True)
def _fresh_state():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")


@pytest.fixture(autouse=keras.config.backend() == "torch")
def _no_kernel_fails_in_a_probe(monkeypatch):
    """On CUDA, such a failure would end the use of the device. Here `attempts` would hide it."""
    from tests.helpers.kernels import RejectedValues

    rejected, run = [], Probe.run

    def watched(*arguments):
        with RejectedValues(rejected):
            return run(*arguments)

    monkeypatch.setattr(Probe, "run", watched)
    yield
    assert not rejected
