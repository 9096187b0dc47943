"""Run the vision tower once for each distinct image in a step, and once backward if it trains."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from umbel.data.image_processor import ImageProcessor
from umbel.errors import InputError
from umbel.images import Image
from umbel.model.forwards import forwards_replaced
from umbel.model.towers import tower_layers, tower_parameters
from umbel.model.vision.features import EMBEDDINGS, Features, Layout, features_of

GRAPHS_GIVEN_UP = "From now on the vision tower runs again in the update."


@dataclass
class _Held:
    leaves: Features  # what the language model reads, and its gradient gathers on
    graph: Features | None  # the same with the tower's graph, if that was kept
    graph_bytes: float


class Tower:
    def __init__(self, model: Any, processor: ImageProcessor, graph_bytes: int = 0) -> None:
        """A trained tower keeps up to `graph_bytes` of activations from its forward passes. For
        the images beyond that it runs forward again in the update."""
        self._model, self.processor, self._graph_bytes = model, processor, graph_bytes
        parameters = tower_parameters(model).values()
        self.trains = any(each.requires_grad for each in parameters)
        self._weights = {each.untyped_storage().data_ptr() for each in parameters}
        self._held: dict[Image, _Held] = {}
        self._layouts = WeakKeyDictionary[Image, Layout]()
        self._kept_bytes = 0
        # Says why images cannot take the fast path, if so. It runs when the first one is met.
        self.trial: Callable[[], str | None] = lambda: None
        self._verdict: tuple[str | None] | None = None

    @property
    def is_shared(self) -> bool:
        """Whether features may be put into trees. If not, the model's own forward pass reads each
        sequence with its images."""
        return self.why_not_shared() is None

    def why_not_shared(self) -> str | None:
        if self._verdict is None:
            self._verdict = (None,)  # for the trial itself
            with self.apart(always=True):
                self._verdict = (self.trial(),)
        return self._verdict[0]

    def prepare(self, images: Iterable[Image], for_update: bool) -> None:
        for image in images:
            if image not in self._held:
                self._held[image] = self._hold(image, for_update)

    def features(self, image: Image) -> Features:
        self.prepare([image], torch.is_grad_enabled())
        return self._held[image].leaves

    def layout(self, image: Image) -> Layout:
        if image not in self._layouts:
            self.features(image)
        return self._layouts[image]

    def clear_gradients(self) -> None:
        for held in self._held.values():
            for leaf in held.leaves.values():
                leaf.grad = None

    def backward(self) -> None:
        """Pass what has gathered on the features through the tower."""
        for image, held in self._held.items() if self.trains else ():
            if names := [name for name, leaf in held.leaves.items() if leaf.grad is not None]:
                graph, held.graph = held.graph, None
                graph = graph or self._forward_again(image, held)
                if names := [name for name in names if graph[name].requires_grad]:
                    gradients = [held.leaves[name].grad for name in names]
                    torch.autograd.backward([graph[name] for name in names], gradients)

    def give_up_graphs(self) -> bool:
        """When memory runs out. Returns whether there were any."""
        had_any, self._graph_bytes = any(held.graph for held in self._held.values()), 0
        for held in self._held.values():
            held.graph = None
        return had_any

    def after_update(self) -> None:
        if self.trains:
            self.release()

    def release(self) -> None:
        self._held, self._kept_bytes = {}, 0

    @contextmanager
    def apart(self, always: bool = False) -> Iterator[None]:
        """Around a use of other weights, such as the reference's."""
        if not self.trains and not always:
            yield
            return
        before = self._held, self._kept_bytes
        self.release()
        try:
            yield
        finally:
            self._held, self._kept_bytes = before

    def _hold(self, image: Image, for_update: bool) -> _Held:
        """Whether the graph is kept changes no rounding: it is built either way."""
        has_graph, room = self.trains and for_update, self._graph_bytes - self._kept_bytes
        size, counted = 0, set[int]()

        def saved(tensor: Tensor) -> Tensor | None:
            nonlocal size
            address = (storage := tensor.untyped_storage()).data_ptr()
            if address not in self._weights and (address not in counted or size > room):
                size += storage.nbytes()
                counted.add(address)
            return tensor.detach() if size <= room else None

        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(has_graph),
            saved_tensors_hooks(saved, lambda tensor: tensor),
        ):
            found = self._forward(image)
            leaves = {name: v.detach().requires_grad_(self.trains) for name, v in found.items()}
        is_kept = has_graph and size <= room
        self._kept_bytes += size * is_kept
        return _Held(leaves, found if is_kept else None, size if has_graph else math.inf)

    def _forward_again(self, image: Image, held: _Held) -> Features:
        """With gradient checkpointing, if even this one graph is over the budget."""

        def checkpointed(forward: Callable[..., Any]) -> Callable[..., Any]:
            return partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=False)

        layers = tower_layers(self._model) if held.graph_bytes > self._graph_bytes else []
        with torch.enable_grad(), forwards_replaced({m: checkpointed(m.forward) for m in layers}):
            return self._forward(image)

    def _forward(self, image: Image) -> Features:
        processor = self.processor
        found, self._layouts[image] = features_of(
            self._model, processor.alone(image), processor.token_id
        )
        if len(found[EMBEDDINGS]) != processor.expansion(image.size).features:
            raise InputError(
                "model: its processor gives images of one size different numbers of tokens, which "
                "umbel cannot foresee. Choose another model."
            )
        return found
