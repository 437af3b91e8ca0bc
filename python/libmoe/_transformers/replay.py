"""Records which experts each token visits, and makes a later pass visit the same ones."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .choices import Layer, layers_of
from .passes import Call, Pass, each_pass, replay_in_backward


def _refuse_beams(*_: Any) -> None:
    raise NotImplementedError(
        "record_routing: beam search reorders its rows, and cannot be recorded"
    )


def _check_same_batch(first: Call, call: Call, recorded: int) -> None:
    """Generation without a cache starts again from the prompt, at each step."""
    is_same = call.batch == first.batch and call.start <= recorded
    if is_same and call.start == 0:
        is_same = call.length >= first.length
        if is_same and call.tokens is not None and first.tokens is not None:
            is_same = torch.equal(call.tokens[:, : first.length], first.tokens)
    if not is_same:
        raise ValueError("record_routing: records one batch; use a new block for the next")


@contextlib.contextmanager
def record_routing(model: nn.Module) -> Iterator[list[Tensor]]:
    """Records the experts that a transformers model chooses for one batch.

    The block may hold a forward pass or a whole `generate`. When it ends, the list has an int32
    tensor [batch, positions, k] for each MoE layer. Padding counts among the positions.
    """
    stack, layers = layers_of(model)
    passes: list[tuple[Call, list[Tensor]]] = []
    routing: list[Tensor] = []
    guards = contextlib.ExitStack()

    def begin(call: Call) -> Pass:
        if passes:
            last = passes[-1][0]
            _check_same_batch(passes[0][0], call, last.start + last.length)
        if call.cache is not None and "reorder_cache" not in vars(call.cache):
            call.cache.reorder_cache = _refuse_beams
            guards.callback(delattr, call.cache, "reorder_cache")
        return Pass(layers, call, None)

    def end(done: Pass, _output: Any) -> None:
        call = done.call
        while passes and passes[-1][0].start >= call.start:  # as after a rejected draft
            passes.pop()
        ids = [done.chosen[i].int().view(call.batch, call.length, -1) for i in range(len(layers))]
        passes.append((call, ids))

    with guards, each_pass(stack, begin, end):
        yield routing
    if not passes:
        raise ValueError("record_routing: the model was not called in the block")
    ends = [call.start for call, _ in passes[1:]] + [passes[-1][0].start + passes[-1][0].length]
    for index in range(len(layers)):
        parts = [ids[index][:, : end - c.start] for (c, ids), end in zip(passes, ends, strict=True)]
        # Positions that a cache held beforehand were not seen.
        routing.append(
            nn.functional.pad(torch.cat(parts, 1), (0, 0, passes[0][0].start, 0), value=-1)
        )


def _by_layer(routing: Any, layers: list[Layer]) -> list[Tensor]:
    if isinstance(routing, (list, tuple)):
        tensors = [torch.as_tensor(ids) for ids in routing]
    elif (whole := torch.as_tensor(routing)).ndim in (3, 4):
        tensors = [*whole.unbind(-2)]
    else:
        raise ValueError(f"routing: expected [batch, positions, layers, k], got {[*whole.shape]}")
    if len(tensors) != len(layers):
        raise ValueError(f"routing: the model has {len(layers)} MoE layers, got {len(tensors)}")
    for ids in tensors:
        if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
            raise TypeError(f"routing: expected integers, got {ids.dtype}")
        if ids.ndim not in (2, 3):
            raise ValueError(f"routing: expected [batch, positions, k], got {[*ids.shape]}")
    return tensors


def _window(ids: Tensor, call: Call) -> Tensor:
    """[tokens, k]: one layer's ids for the positions of this call."""
    end = call.start + call.length
    if ids.ndim == 2:
        ids = ids.unflatten(0, (call.batch if len(ids) == call.batch * end else 1, -1))
    # The last token that was generated has never been routed.
    if len(ids) != call.batch or ids.shape[1] < end - 1:
        raise ValueError(
            f"routing: has {len(ids)} sequences of {ids.shape[1]} positions, but the model was "
            f"given {call.batch} of {end}"
        )
    window = ids[:, call.start : end].long()
    padding = (0, 0, 0, call.length - window.shape[1])
    return nn.functional.pad(window, padding, value=-1).flatten(0, 1)


def _check_range(done: Pass) -> None:
    assert done.given is not None
    mask = done.call.mask
    real = [
        ids if mask is None else ids * mask.to(ids.device).bool().reshape(-1, 1)
        for ids in done.given
    ]
    tops = torch.stack([ids.max().to(real[0].device) for ids in real]).tolist()
    for index, top in enumerate(tops):
        if top >= done.widths[index]:
            layer, among = done.layers[index], done.widths[index]
            raise ValueError(f"routing: has id {top} for {layer}, which chooses among {among}")


@contextlib.contextmanager
def replay_routing(model: nn.Module, routing: Any) -> Iterator[None]:
    """Makes each forward pass in the block send its tokens to the experts in `routing`.

    The routers still compute those experts' weights, and get their gradients. The backward pass may
    come after the block. `routing` is what `record_routing` gave, or integers of any type: a list
    with [batch, positions, k] for each MoE layer, or one array [batch, positions, layers, k].
    Tokens in order may stand for the first two dimensions. A token with a negative id, and one just
    past the end, is routed as usual.
    """
    stack, layers = layers_of(model)
    tensors = _by_layer(routing, layers)

    def begin(call: Call) -> Pass:
        return Pass(layers, call, [_window(ids, call) for ids in tensors])

    def end(done: Pass, output: Any) -> None:
        _check_range(done)
        replay_in_backward(done, output)

    with each_pass(stack, begin, end):
        yield
