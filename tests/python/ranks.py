"""Runs a function on several ranks of this machine, which meet on the loopback interface."""

import datetime
import os
import sys
import tempfile

import torch
import torch.distributed as dist

# Forking from one server that has imported these saves each rank several seconds.
torch.multiprocessing.get_context("forkserver").set_forkserver_preload(["torch", "libmoe"])


def best_backend():
    return "nccl" if torch.cuda.is_available() else "gloo"


def own_device():
    is_gpu = dist.get_backend() == "nccl"
    return torch.device("cuda", torch.cuda.current_device()) if is_gpu else torch.device("cpu")


def _start(rank, size, folder, function, backend):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    if backend == "nccl":  # lets ranks share a card, by passing as different hosts
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, size, rank)
    function()
    dist.barrier()
    dist.destroy_process_group()


def run(function, size, backend="gloo"):
    with tempfile.TemporaryDirectory() as folder:
        arguments = (size, folder, function, backend)
        torch.multiprocessing.start_processes(_start, arguments, size, start_method="forkserver")
