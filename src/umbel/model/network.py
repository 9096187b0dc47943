"""The model that is trained, with its adapter if it has one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from umbel.model.forwards import evaluating
from umbel.model.quantizing import exact_quantized_layers
from umbel.model.rescaling import no_rescaling
from umbel.model.towers import tower_parameters


class Network:
    def __init__(self, loaded: Any) -> None:
        """`loaded` is a transformers model, or a `PeftModel` around one."""
        self.adapted: Any = loaded if hasattr(loaded, "get_base_model") else None
        self.model = loaded.get_base_model() if self.adapted else loaded
        self._trained_before: list[Tensor] | None = None
        self.left_out = ""  # the targets that got no adapter, and why
        self.frozen: dict[str, Tensor] = {}  # the parameters that `text_only` holds still

    @property
    def attached(self) -> bool:
        """Whether the adapter is one that `attach` put on."""
        return self._trained_before is not None

    def attach(
        self,
        settings: Any,
        start_from: str | None = None,
        seed: int = 0,
        for_vllm: bool = False,
        train_vision: bool = False,
    ) -> None:
        """A new adapter goes on those of its targets at which it works."""
        from umbel.model.lora import fitted  # PEFT takes a second to import
        from umbel.model.lora_targets import described

        if not start_from:
            settings, left_out = fitted(self.model, settings, for_vllm, train_vision)
            self.left_out = described(left_out)
        self.attach_exactly(settings, start_from, seed)

    def attach_exactly(self, settings: Any, start_from: str | None = None, seed: int = 0) -> None:
        from umbel.model.lora import attach

        self._trained_before = [p for p in self.model.parameters() if p.requires_grad]
        self.adapted = attach(self.model, settings, start_from, seed)

    def detach(self) -> None:
        """Take off the adapter that `attach` put on, and leave the model as it was."""
        if self._trained_before is not None:
            if self.adapted:
                self.adapted.unload()
            vars(self.model).pop("peft_config", None)
            for parameter in self._trained_before:
                parameter.requires_grad_(True)
            self.adapted = self._trained_before = None

    @contextmanager
    def text_only(self, train_vision: bool = False) -> Iterator[None]:
        """Within this a multimodal model's towers are frozen, unless they are to train. An
        adapter chooses for itself."""
        named = {} if self.adapted or train_vision else tower_parameters(self.model)
        self.frozen = {name: each for name, each in named.items() if each.requires_grad}
        for parameter in self.frozen.values():
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in self.frozen.values():
                parameter.requires_grad_(True)
            self.frozen = {}

    def trained(self) -> dict[str, Tensor]:
        """The parameters that train, by the names that checkpoints use."""
        adapter = self.adapted.active_adapter if self.adapted else "default"
        return {
            name.replace(f".{adapter}.", ".default."): parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad
        }

    def trained_beside_the_adapter(self) -> list[str]:
        """The names, in the `PeftModel`, of the base's parameters that the user has unfrozen."""
        return [
            name
            for name, each in (self.adapted.named_parameters() if self.adapted else ())
            if each.requires_grad and not self.adapted.peft_config.keys() & name.split(".")
        ]

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Within this the model has no dropout, and its quantized layers keep their gradient."""
        with evaluating(self.model), exact_quantized_layers(self.model), no_rescaling(self.model):
            yield
