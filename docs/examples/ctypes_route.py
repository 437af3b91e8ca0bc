"""Top-k softmax on PyTorch's tensors through the C library alone, for a PyTorch that is too old for
the Python package.

usage: python ctypes_route.py /path/to/libmoe.so [BACKEND]    such as corex; cpu by default
"""

import ctypes
import sys
from ctypes import POINTER, Structure, byref, c_char_p, c_int32, c_int64, c_uint64, c_void_p, sizeof

import torch

DTYPES = {torch.float32: 1, torch.float16: 3, torch.bfloat16: 4, torch.int32: 5}


# The structs of moe.h. One that starts with its size may stop early, and the rest are defaults.
class Tensor(Structure):
    _fields_ = (("memory", c_void_p), ("offset", c_int64), ("dtype", c_int32), ("rank", c_int32),
                ("shape", c_int64 * 4), ("stride", c_int64 * 4))  # fmt: skip


class Context(Structure):
    _fields_ = (("size", c_uint64), ("device", c_void_p), ("stream", c_void_p),
                ("workspace", c_void_p), ("workspace_offset", c_int64),
                ("workspace_bytes", c_int64), ("measure", POINTER(c_int64)))  # fmt: skip


class Routing(Structure):
    _fields_ = (("size", c_uint64), ("top_k", c_int32), ("score", c_int32))


class RouteArgs(Structure):
    _fields_ = (("size", c_uint64), ("routing", POINTER(Routing)), ("logits", Tensor),
                ("live_tokens", Tensor), ("ids", Tensor), ("weights", Tensor))  # fmt: skip


def view(tensor: torch.Tensor) -> Tensor:
    return Tensor(tensor.data_ptr(), 0, DTYPES[tensor.dtype], 2, (*tensor.shape,), tensor.stride())


class Router:
    def __init__(self, library: str, backend: str) -> None:
        self.library, self.device = ctypes.CDLL(library), c_void_p()
        self.library.moe_error_get.restype = c_char_p
        self.check(self.library.moe_device_open(backend.encode(), None, byref(self.device)))

    def check(self, status: int) -> None:
        if status:
            raise RuntimeError(self.library.moe_error_get().decode())

    def __call__(self, logits: torch.Tensor, k: int) -> "tuple[torch.Tensor, torch.Tensor]":
        """The weights, which sum to one, and the ids of each token's best k experts."""
        weights = logits.new_empty((len(logits), k), dtype=torch.float32)
        ids = torch.empty_like(weights, dtype=torch.int32)
        routing = ctypes.pointer(Routing(sizeof(Routing), k))
        args = RouteArgs(
            sizeof(RouteArgs), routing, view(logits), Tensor(), view(ids), view(weights)
        )
        stream = torch.cuda.current_stream(logits.device).cuda_stream if logits.is_cuda else None
        context = Context(sizeof(Context), self.device, stream)

        # The first call only gives the workspace's size. PyTorch's CPU memory needs aligning.
        context.measure = sizes = (c_int64 * 2)()
        self.check(self.library.moe_route_forward(byref(context), byref(args)))
        workspace = logits.new_empty(sizes[0] + 256, dtype=torch.uint8)
        context.workspace = workspace.data_ptr() + -workspace.data_ptr() % 256
        context.workspace_bytes, context.measure = sizes[0], None
        self.check(self.library.moe_route_forward(byref(context), byref(args)))
        return weights, ids


if __name__ == "__main__":
    backend = sys.argv[2] if len(sys.argv) > 2 else "cpu"
    torch.manual_seed(0)
    logits = torch.randn(300, 256).to("cpu" if backend == "cpu" else "cuda")
    weights, ids = Router(sys.argv[1], backend)(logits, 8)
    best = logits.topk(8)
    torch.testing.assert_close(ids.long(), best.indices)
    torch.testing.assert_close(weights, best.values.softmax(-1))
    print(f"PyTorch {torch.__version__} agrees on {backend}")
