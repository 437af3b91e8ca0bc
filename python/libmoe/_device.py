"""Which driver serves a PyTorch device, and the stream, threads and memory that it is given."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _C, _cpu_pool
from ._torch_private import current_gpu, current_stream, empty_on_cpu, empty_on_gpu

_GPU_BACKENDS = ("cuda", "hip", "corex")
_ALIGNMENT = _C.MOE_BUFFER_ALIGNMENT


class _Thread(threading.local):
    workspace: Tensor | None = None
    flags = 0  # of its calls on the CPU


this_thread = _Thread()


def backend_for(device: torch.device) -> str:
    """The name of the driver to open. MOE_BACKEND counts only if it can address this memory."""
    wanted = os.environ.get("MOE_BACKEND", "").partition(":")[0].strip().lower()
    if wanted not in ("", "cpu", "opencl", *_GPU_BACKENDS):
        _C.open_device(wanted)  # so that a misspelt name is an error
    if device.type == "cpu":
        return "cpu"
    if wanted in _GPU_BACKENDS:
        return wanted
    if torch.version.hip:
        return "hip"
    return "corex" if hasattr(torch, "corex") or "corex" in torch.__version__ else "cuda"


def _check_hip_version(theirs: str) -> None:
    """Reads the runtime's name in the driver's file, as loading it would bring in a second one."""
    folders = [*os.environ.get("MOE_DRIVER_PATH", "").split(os.pathsep), os.path.dirname(__file__)]
    drivers = (Path(folder, "libmoe_hip.so") for folder in folders if folder)
    driver = next(filter(Path.exists, drivers), None)
    needed = re.search(rb"libamdhip64\.so\.(\d+)\0", driver.read_bytes()) if driver else None
    ours, major = needed and needed[1].decode(), theirs.partition(".")[0]
    if ours and ours != major:
        raise RuntimeError(
            f"{driver} was built for HIP {ours}, but this PyTorch uses HIP {theirs}, and the two "
            f"runtimes cannot share streams. Build libmoe again with ROCM_PATH set to ROCm "
            f"{major}, or install a PyTorch for ROCm {ours}"
        )


def _open(device: torch.device) -> _C.Handle:
    backend = backend_for(device)
    if backend == "hip" and torch.version.hip:
        _check_hip_version(torch.version.hip)
    try:
        return _C.open_device(f"{backend}:{device.index or 0}")
    except RuntimeError as error:
        if "not built" not in str(error):
            raise
        raise RuntimeError(
            f"{error}. Install its toolkit, then build libmoe again with `pip install "
            f"--force-reinstall --no-deps -C cmake.define.MOE_{backend.upper()}=ON SOURCE`"
        ) from None


class Device:
    """An open device of the library, beside PyTorch's name for it."""

    flags = 0

    def __init__(self, device: torch.device) -> None:
        self.handle = _open(device)
        self.device = device
        self.index = device.index
        self.is_gpu = device.type != "cpu"

    def allocate(self, size: int) -> Tensor:
        """Aligned bytes from PyTorch's allocator, at offset 0 of their storage."""
        if self.is_gpu:  # its blocks are aligned to 512 bytes
            return torch.empty(size, dtype=torch.uint8, device=self.device)
        if _cpu_pool.serves(size):
            return _cpu_pool.lend(size)
        padded = torch.empty(size + _ALIGNMENT, dtype=torch.uint8, device=self.device)
        start = -padded.data_ptr() % _ALIGNMENT
        return padded.new_empty(0).set_(padded.untyped_storage()[start : start + size])

    def matrices(self, rows: int, columns: int, *dtypes: torch.dtype) -> list[Tensor]:
        if self.is_gpu and current_gpu() != self.index:
            return [torch.empty(rows, columns, dtype=dtype, device=self.device) for dtype in dtypes]
        empty = empty_on_gpu if self.is_gpu else empty_on_cpu
        return [empty((rows, columns), (columns, 1), dtype) for dtype in dtypes]

    def _borrow(self, size: int) -> Tensor:
        """A CPU workspace. Each thread keeps a small one, as a new one would slow decoding."""
        if size >= _cpu_pool.LARGE:
            return self.allocate(size)
        kept = this_thread.workspace
        if kept is None or kept.nbytes < size:
            kept = this_thread.workspace = self.allocate(size)
        return kept

    def realign(self, buffer: Tensor) -> Tensor:
        """A saved buffer may come back from a hook, such as offloading, at any address."""
        if buffer.data_ptr() % _ALIGNMENT == 0:
            return buffer
        return self.allocate(buffer.numel()).copy_(buffer)

    def stream_and_threads(self) -> tuple[int, int]:
        if self.is_gpu:
            return current_stream(self.index), 0
        return 0, torch.get_num_threads()

    def run(
        self,
        entry: _C.Entry,
        args: tuple[object, ...] | Mapping[str, object],
        outputs: Mapping[str, object],
        grads: Mapping[str, object] | None = None,
        flags: int = 0,
        save: bool = False,
    ) -> Tensor | None:
        stream, threads = self.stream_and_threads()
        allocate = self.allocate if self.is_gpu or save else self._borrow
        saved: Tensor | None = _C.run(
            entry, self.handle, args, outputs, grads, self.device,
            stream, threads, flags | Device.flags, allocate, save,
        )  # fmt: skip
        return saved

    def run_in(
        self,
        allocate: Callable[[int], Tensor] | None,
        entry: _C.Entry,
        args: tuple[Any, ...],
        outputs: Mapping[str, object],
    ) -> Any:
        """A forward call with GEMMs in the caller's workspace. With None, that workspace's size."""
        flags = self.gemm_flags(args[0].dtype) | Device.flags
        return _C.run(
            entry, self.handle, args, outputs, None, self.device,
            *self.stream_and_threads(), flags, allocate, False,
        )  # fmt: skip

    def gemm_flags(self, dtype: torch.dtype) -> int:
        """On a GPU, PyTorch's own switch decides whether fp32 products may be TF32."""
        if not self.is_gpu:
            return this_thread.flags
        if dtype != torch.float32:
            return 0
        return _C.MOE_ALLOW_TF32 if torch.backends.cuda.matmul.fp32_precision == "tf32" else 0


_devices: dict[torch.device, Device] = {}


def find(device: torch.device, operand: str) -> Device:
    found = _devices.get(device)
    if found is None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"{operand}: expected a tensor on cpu or cuda, got one on {device}")
        found = _devices[device] = Device(device)
    return found


class DeviceInfo(NamedTuple):
    """What `describe` returns."""

    backend: str
    name: str
    tiers: tuple[str, ...]


def describe(device: torch.device | str) -> DeviceInfo:
    """The driver that serves tensors on `device`, and its kernel tiers, best first."""
    backend, name, tiers = _C.describe(find(torch.empty(0, device=device).device, "device").handle)
    return DeviceInfo(backend, name, tuple(tiers.split(",")))


def _set_flag(flag: int, enabled: bool) -> None:
    Device.flags = Device.flags | flag if enabled else Device.flags & ~flag


def set_batch_invariant(enabled: bool) -> None:
    """Gives a token's output the same bits alone or in any batch, in the whole process."""
    _set_flag(_C.MOE_BATCH_INVARIANT, enabled)


def set_fp8_arithmetic(enabled: bool) -> None:
    """Lets experts with `Fp8` or `Mxfp4` weights multiply in FP8, in the whole process.

    Their activations are then quantised too. On Hopper that makes large batches faster, and moves
    their results by about 4%. Other devices, other weights and small batches run as without it.
    """
    _set_flag(_C.MOE_ALLOW_FP8, enabled)


def set_int8_arithmetic(enabled: bool) -> None:
    """Lets the CPU round what multiplies quantised weights to int8, in the whole process.

    llama.cpp does the same. It is up to four times as fast, and moves the experts' results by about
    1.3%. Other devices, and FP8 and unquantised weights, run as they do without it.
    """
    _set_flag(_C.MOE_ALLOW_INT8, enabled)
