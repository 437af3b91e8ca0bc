"""Follows each pass through a model, forward or recomputed, with hooks on its routers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch_private import after_backward, is_in_backward
from .choices import Interception, Layer

_stance, _holders = contextlib.ExitStack(), set[object]()


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """Compiled code would not see new hooks. Unlike set_stance's, these may end in any order."""
    if not _holders:
        _stance.enter_context(torch.compiler.set_stance("force_eager"))
    _holders.add(holder := object())
    try:
        yield
    finally:
        _holders.remove(holder)
        if not _holders:
            _stance.close()


class Call(NamedTuple):
    """One forward pass of the stack of layers."""

    batch: int
    start: int
    """How many positions its cache already holds."""
    length: int
    tokens: Tensor | None
    mask: Tensor | None
    cache: Any


def _describe(args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    tokens = args[0] if args else kwargs.get("input_ids")
    given = kwargs.get("inputs_embeds") if tokens is None else tokens
    if given is None:
        raise ValueError("routing: the model was called with no input_ids or inputs_embeds")
    cache = next((v for v in (*args, *kwargs.values()) if hasattr(v, "get_seq_length")), None)
    start, (batch, length) = 0 if cache is None else int(cache.get_seq_length()), given.shape[:2]
    mask = args[1] if args[1:] else kwargs.get("attention_mask")
    is_plain = isinstance(mask, Tensor) and mask.shape == (batch, start + length)
    return Call(batch, start, length, tokens, mask[:, start:] if is_plain else None, cache)  # type: ignore[index]


class Pass(contextlib.ExitStack):
    """Hooks on every router, for one pass through the model. Closing it removes them."""

    def __init__(self, layers: list[Layer], call: Call, given: list[Tensor] | None) -> None:
        """With ids `given`, [tokens, k] for each layer, it replays them. Otherwise it watches."""
        super().__init__()
        self.layers, self.call, self.given = layers, call, given
        self.chosen: dict[int, Tensor] = {}
        self.widths: dict[int, int] = {}
        self.is_recomputing = False
        for index, layer in enumerate(layers):
            self._hook(index, layer)

    def _hook(self, index: int, layer: Layer) -> None:
        active = self.enter_context(contextlib.ExitStack())

        def enter(*_: Any) -> None:
            if self.is_recomputing and not is_in_backward():  # the backward pass had failed
                self.close()
            elif index not in self.chosen:
                mode = Interception(layer, lambda own, among: self._choose(index, own, among))
                active.enter_context(mode)
            elif not self.is_recomputing:
                raise NotImplementedError(f"{layer}: routes more than once in a forward pass")

        # What is watched is what is replayed, so a watcher's mode is the inner one.
        is_outer = self.given is not None
        self.enter_context(layer.router.register_forward_pre_hook(enter, prepend=is_outer))
        self.enter_context(
            layer.router.register_forward_hook(
                lambda *_: active.close(), prepend=not is_outer, always_call=True
            )
        )

    def _choose(self, index: int, own: Tensor, among: int) -> Tensor:
        if len(own) != self.call.batch * self.call.length:
            raise NotImplementedError(f"{self.layers[index]}: does not route each token once")
        self.widths[index] = among
        if self.given is not None:
            given = self.given[index].to(own.device)
            if given.shape != own.shape:  # the best two of a single group, or else a wrong k
                self.chosen.pop(index, None)
                return own
            is_given = ((given >= 0) & (given < among)).all(1, keepdim=True)
            own = torch.where(is_given, given, own)
        self.chosen[index] = own
        return own

    def check(self) -> None:
        for index, layer in enumerate(self.layers):
            if index not in self.widths:
                raise NotImplementedError(f"{layer}: took no top-k of its experts in this pass")
            if self.given is not None and index not in self.chosen:
                k = self.given[index].shape[1]
                raise ValueError(f"routing: has {k} ids for a token, which is not the k of {layer}")


@contextlib.contextmanager
def each_pass(
    stack: nn.Module, begin: Callable[[Call], Pass], end: Callable[[Pass, Any], None]
) -> Iterator[None]:
    running: list[Pass] = []

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        if module is not stack:
            raise NotImplementedError("routing: cannot follow a copy or a replica of the model")
        running.append(begin(_describe(args, kwargs)))

    def after(_module: nn.Module, _args: Any, output: Any) -> None:
        if running:
            done = running.pop()
            done.close()
            if output is not None:  # or else the pass has raised
                done.check()
                end(done, output)

    with (
        _uncompiled(),
        stack.register_forward_pre_hook(before, with_kwargs=True),
        stack.register_forward_hook(after, always_call=True),
    ):
        try:
            yield
        finally:  # Ctrl-C skips even the hooks that are always called
            while running:
                running.pop().close()


def _tensors_in(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, (dict, list, tuple)):
        for item in output.values() if isinstance(output, dict) else output:
            yield from _tensors_in(item)


def replay_in_backward(done: Pass, output: Any) -> None:
    """Checkpointing runs the routers again, perhaps long after the block has ended."""
    layers, call, given = done.layers, done.call._replace(cache=None), done.given

    def begin(_gradient: Any) -> None:
        again = Pass(layers, call, given)
        again.is_recomputing = True
        again.enter_context(_uncompiled())
        after_backward(again.close)

    if results := [tensor for tensor in _tensors_in(output) if tensor.grad_fn is not None]:
        torch.autograd.graph.register_multi_grad_hook(results, begin, mode="any")
