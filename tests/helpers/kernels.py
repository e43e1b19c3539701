"""Watch torch's kernels: what they make, and which values they reject."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


class Results(TorchDispatchMode):
    """Notes the sizes and the dtypes of what ops return, and the sizes of copies."""

    def __enter__(self):
        self.sizes, self.dtypes, self.copied = [], set(), []
        return super().__enter__()

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not result.is_meta:
            self.sizes.append(result.numel())
            self.dtypes.add(result.dtype)
            if op.overloadpacket.__name__ in ("clone", "_to_copy", "lift_fresh"):
                self.copied.append(result.numel())
        return result


class RejectedValues(TorchDispatchMode):
    """Adds to `found` each op that raises, unless the host could see the fault on any device."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        try:
            return op(*args, **(kwargs or {}))
        except torch.linalg.LinAlgError:
            raise  # A solver reports this to the host.
        except (IndexError, RuntimeError) as error:
            if _accepts_zeros(op, args, kwargs or {}):
                self.found.append(f"{op}: {error}")
            raise


def _accepts_zeros(op, args, kwargs):
    """If so, the fault was in the values, and not in the shapes or the dtypes."""
    try:
        op(*tree_map_only(torch.Tensor, torch.zeros_like, args), **kwargs)
    except (IndexError, RuntimeError):
        return False
    return True
