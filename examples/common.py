"""What the examples share: their command line and their data."""

import argparse
import gzip
import pathlib

import numpy as np
from sklearn import datasets


def arguments(description: str | None, **options: dict) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a short run, as the tests make")
    parser.add_argument("--output", type=pathlib.Path, default=".", help="where files are written")
    for name, settings in options.items():
        parser.add_argument(f"--{name.replace('_', '-')}", **settings)
    parsed = parser.parse_args()
    parsed.output.mkdir(parents=True, exist_ok=True)
    return parsed


def split(x: np.ndarray, y: np.ndarray) -> tuple:
    """A fixed random three quarters for training, and the rest for testing."""
    order = np.random.default_rng(0).permutation(len(x))
    train, test = np.split(order, [len(x) * 3 // 4])
    return (x[train], y[train]), (x[test], y[test])


def digits() -> tuple:
    """1,797 handwritten digits (Alpaydin and Kaynak, UCI), as rows of 64 pixels from 0 to 1."""
    x, y = datasets.load_digits(return_X_y=True)
    return split((x / 16).astype("float32"), y)


def diabetes() -> tuple[np.ndarray, np.ndarray, list[str]]:
    """442 patients (Efron and others, 2004): standardised features, progression and names."""
    data = datasets.load_diabetes()
    x, y = (((a - a.mean(0)) / a.std(0)).astype("float32") for a in (data.data, data.target))
    return x, y, data.feature_names


def fashion_mnist(folder: pathlib.Path) -> tuple:
    """Fashion-MNIST (Xiao, Rasul and Vollgraf) from its four IDX files, as rows of 784 pixels."""

    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), "uint8", offset=header)

    return tuple(
        (
            read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 784).astype("float32") / 255,
            read(f"{part}-labels-idx1-ubyte.gz", 8).astype("int64"),
        )
        for part in ("train", "t10k")
    )


FASHION = {"type": pathlib.Path, "metavar": "FOLDER", "help": "use Fashion-MNIST, not the digits"}


def accuracy(model, x: np.ndarray, y: np.ndarray) -> float:
    return float(np.mean(model.predict(x, batch_size=1024, verbose=0).argmax(1) == y))


def summary(values: list[float]) -> str:
    """Percentages over seeds, as mean and standard deviation."""
    return f"{100 * np.mean(values):.1f} ± {100 * np.std(values):.1f}"
