"""Run a sequence classifier over completions."""

from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from umbel.config.schema import ModelConfig
from umbel.errors import InputError, suggestion
from umbel.model.forwards import evaluating
from umbel.model.hardware import choose_device, choose_dtype
from umbel.model.loading import context_tokens, load_model, load_tokenizer
from umbel.rewards.builtin.base import Case, prefill_of, text_of


class Classifier:
    def __init__(
        self,
        source: ModelConfig,
        device: str,
        dtype: str,
        label: int | str | None,
        probability: bool,
        with_prompt: bool,
        batch_size: int,
    ) -> None:
        self._tokenizer = load_tokenizer(source)
        by_name = isinstance(source.path, str) and dtype == "auto"
        if by_name and choose_dtype(dtype, choose_device(device)) == torch.float16:
            dtype = "float32"  # nothing would catch an overflow in it
        self._model = load_model(source, device, dtype, AutoModelForSequenceClassification)
        self._label = _label_index(self._model.config, label)
        self._warning = None
        if label is None and self._model.config.num_labels > 1:
            names = list(self._model.config.id2label.values())
            self._warning = f"it rewards {names[0]!r}, the first of {names}. Set options.label"
        self._probability, self._with_prompt = probability, with_prompt
        self._pad_id = self._model.config.get_text_config().pad_token_id
        self._batch_size = 1 if self._pad_id is None else batch_size
        limits = context_tokens(self._model.config), self._tokenizer.model_max_length
        self._limit = min(filter(None, limits))

    @torch.no_grad()
    def score(self, cases: list[Case], with_reasoning: bool) -> list[float]:
        if self._warning and cases:
            cases[0].log_warning(self._warning)
        rows, scores = [self._ids(case, with_reasoning) for case in cases], []
        with evaluating(self._model):
            for start in range(0, len(rows), self._batch_size):
                scores += self._scores(rows[start : start + self._batch_size])
        return scores

    def _scores(self, rows: list[list[int]]) -> list[float]:
        width = max(map(len, rows))
        ids = [row + [self._pad_id] * (width - len(row)) for row in rows]
        mask = [[1] * len(row) + [0] * (width - len(row)) for row in rows]
        inputs = torch.tensor([ids, mask], device=self._model.device)
        logits = self._model(input_ids=inputs[0], attention_mask=inputs[1]).logits.float()
        if self._probability:
            logits = logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(-1)
        return logits[:, self._label].tolist()

    def _ids(self, case: Case, with_reasoning: bool) -> list[int]:
        tokenizer, prompt = self._tokenizer, case.prompt if self._with_prompt else ""
        written = case.text if with_reasoning else case.final
        if case.opening and not with_reasoning and prefill_of(prompt):
            prompt = prompt[:-1]  # it is the start of the reasoning
        chat = bool(tokenizer.chat_template and prompt)
        if chat:
            asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            begun = text_of(asked) if asked[-1]["role"] == "assistant" else None
            answer = {"role": "assistant", "content": (begun or "") + written}
            turns = [*(asked if begun is None else asked[:-1]), answer]
            text = tokenizer.apply_chat_template(turns, tokenize=False)
        elif isinstance(prompt, str):
            text = prompt + written
        else:
            text = "\n".join([*(text_of([message]) for message in prompt), written])
        ids = tokenizer(text, add_special_tokens=not chat, verbose=False)["input_ids"]
        case.log_metric("reward_model/shortened", float(len(ids) > self._limit))
        if len(ids) > self._limit:
            case.log_warning(
                f"texts over its {self._limit} tokens lose their start, "
                "and are counted in logged/reward_model/shortened"
            )
            ids = ids[:1] + ids[1 - self._limit :]  # the first may be the classifier's own token
        return ids or [tokenizer.eos_token_id or 0]


def _label_index(architecture: Any, label: int | str | None) -> int:
    names = {name: int(index) for index, name in architecture.id2label.items()}
    if label is None or label in names.values():
        return int(label or 0)
    if label in names:
        return names[label]
    raise InputError(
        f"reward_model, option label: the model has no label {label!r}. "
        f"Choose from {list(names)}.{suggestion(str(label), names)}"
    )
