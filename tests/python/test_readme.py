"""The README's Python example."""

from manual import run_examples


def test_the_example_trains_every_tensor():
    example = run_examples("../README.md")
    assert example.y.shape == example.x.shape
    for tensor in example.x, example.router, example.gate_up, example.down:
        assert tensor.grad.isfinite().all() and tensor.grad.any()
