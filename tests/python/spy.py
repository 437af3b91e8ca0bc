from torch.utils._python_dispatch import TorchDispatchMode


class Spy(TorchDispatchMode):
    """Notes libmoe's operators as they run, with the tensors that they return."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        if func.namespace == "libmoe":
            self.calls.append((func, args, results))
        return results

    @property
    def names(self):
        return [func._opname for func, _, _ in self.calls]
