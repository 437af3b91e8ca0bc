import os

import pytest
import torch

import libmoe

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="also run full model shapes")


def pytest_configure(config):
    if "cuda" in os.environ.get("MOE_REQUIRE", "").lower() and "cuda" not in DEVICES:
        raise pytest.UsageError("MOE_REQUIRE names cuda, but PyTorch sees no GPU")
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


def pytest_report_header():
    return [f"PyTorch {torch.__version__}", *(str(libmoe.describe(name)) for name in DEVICES)]


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("large") and not config.getoption("--large"):
            item.add_marker(pytest.mark.skip(reason="needs --large"))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["cuda"])
def gpu(request):
    if request.param not in DEVICES:
        pytest.skip("needs a GPU")
    return torch.device(request.param)
