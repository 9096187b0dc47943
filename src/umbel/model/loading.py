"""Load a model and its tokenizer, and say what to do when that fails."""

import copy
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoProcessor,
    AutoTokenizer,
    ProcessorMixin,
)
from transformers.utils import logging as transformers_logging

from umbel.config.schema import ModelConfig
from umbel.errors import InputError, first_line
from umbel.model.classes import are_of_text_class, auto_class, has_text_class
from umbel.model.hardware import choose_device, choose_dtype, dtype_name
from umbel.model.lazy_loading import files_left_unread, read_all_but_matrices
from umbel.model.memory import is_out_of_memory
from umbel.model.originals import processor_template, source_folder
from umbel.model.quantizing import quantization_options
from umbel.store.folder import ADAPTER_CONFIG


def load_architecture(config: ModelConfig) -> Any:
    """The model's transformers config, which is known before any weights are read."""
    if not isinstance(config.path, str):
        return config.path.config
    with explained_loading("model", config.path):
        return AutoConfig.from_pretrained(_expanded(config.path), **_hub_options(config))


def load_tokenizer(config: ModelConfig) -> Any:
    source, key, options = config.tokenizer, "model.tokenizer", _hub_options(config)
    if source is None:
        source, key = getattr(config.path, "name_or_path", config.path), "model"
        if not source:
            raise InputError(
                "model.tokenizer: the model object was not loaded from anywhere, so its tokenizer "
                'is unknown. Pass model={"path": model, "tokenizer": tokenizer}.'
            )
    elif not isinstance(source, str):
        return _of_processor(source) if isinstance(source, ProcessorMixin) else source
    else:
        del options["revision"]  # it names a commit of the model's repository
    return load_named_tokenizer(source, key, **options)


def load_processor(config: ModelConfig) -> Any:
    """The one that was given as the tokenizer, or else the model's."""
    if isinstance(config.tokenizer, ProcessorMixin):
        return config.tokenizer
    if not (source := getattr(config.path, "name_or_path", config.path)):
        raise InputError(
            "model.tokenizer: the model object was not loaded from anywhere, so its processor is "
            'unknown. Pass model={"path": model, "tokenizer": processor}.'
        )
    try:
        with explained_loading("model", source):
            return AutoProcessor.from_pretrained(_expanded(source), **_hub_options(config))
    except ImportError as error:
        raise InputError(
            f"model: its processor needs a package that is missing, most often torchvision: "
            f"{first_line(error)}"
        ) from None


def load_named_tokenizer(source: str, key: str, **options: Any) -> Any:
    options = {"trust_remote_code": False} | options  # left out, transformers would ask
    lacking = InputError(f"{key}: {source} holds no tokenizer. Name one with model.tokenizer.")
    try:
        with explained_loading(key, source):
            tokenizer = AutoTokenizer.from_pretrained(_expanded(source), **options)
    except InputError:
        names = " ".join(file.name for file in Path(source).expanduser().glob("*"))
        if "config.json" in names.split() and not re.search("token|vocab|piece|tekken", names):
            raise lacking from None
        raise
    if _ordinary_tokens(tokenizer) <= 0:
        raise lacking
    if not tokenizer.chat_template and getattr(tokenizer, "init_kwargs", {}).get("processor_class"):
        tokenizer.chat_template = processor_template(_expanded(source), options.get("revision"))
    return tokenizer


def load_policy_model(
    config: ModelConfig,
    device_name: str,
    dtype: str,
    stored_names: Callable[[], Collection[str]],
    warn: Callable[[str], None],
    lazily: bool = False,
) -> Any:
    """`stored_names` gives those of the weights that will be laid over it. If they were trained on
    a multimodal checkpoint's text class, that class is loaded."""
    if isinstance(config.path, str) and has_text_class(architecture := load_architecture(config)):
        is_whole = auto_class(architecture, config.trust_remote_code) is not AutoModelForCausalLM
        if is_whole and (names := stored_names()) and are_of_text_class(architecture, names):
            model = load_model(config, device_name, dtype, AutoModelForCausalLM, lazily)
            warn(
                f"These weights were trained on the text part of {config.path}, so it is loaded as "
                f"a {type(model).__name__}. What is saved is for that class, which reads no images."
            )
            return model
    return load_model(config, device_name, dtype, lazily=lazily)


def load_model(
    config: ModelConfig, device_name: str, dtype: str, kind: Any = None, lazily: bool = False
) -> Any:
    """The model on its device. It is loaded in the compute dtype and never cast afterwards.
    `lazily`, which is for the CPU, leaves its matrices in their files unless they are quantized."""
    if not isinstance(config.path, str):
        return _adopt(config.path, device_name, dtype)
    device = choose_device(device_name)
    options = _hub_options(config) | {"dtype": choose_dtype(dtype, device)}
    # Left out, transformers would fetch kernels from the Hub for a GPU, and choose them for
    # inference: some have no backward pass.
    options["use_kernels"] = False
    if device.type != "cpu" or config.quantize:  # each tensor goes straight there
        options["device_map"] = {"": device}
    if config.quantize:
        options |= quantization_options(config.quantize, options["dtype"])
    architecture = load_architecture(config)
    chosen = kind or auto_class(architecture, config.trust_remote_code)
    lazily = lazily and not (config.quantize or getattr(architecture, "quantization_config", None))
    with explained_loading("model", config.path), files_left_unread() if lazily else nullcontext():
        model, report = chosen.from_pretrained(
            _expanded(config.path), output_loading_info=True, **options
        )
    if missing := sorted(report["missing_keys"]):
        if not kind and has_text_class(architecture):  # a checkpoint whose towers were taken out
            del model
            return load_model(config, device_name, dtype, AutoModelForCausalLM, lazily)
        raise InputError(
            f"model: {config.path} lacks {len(missing)} weights of a {type(model).__name__}, "
            f"such as {missing[0]}, and they would be random. Name a model trained as one."
        )
    if lazily:
        read_all_but_matrices(model)
    source_folder(model, config.revision)  # now, so that saving needs no network
    return model


def context_tokens(architecture: Any) -> int | None:
    """How many tokens the model takes, if it says."""
    text = architecture.get_text_config()
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    rope = getattr(text, "rope_parameters", None) or {}
    if limit and rope.get("rope_type") == "yarn":  # users add it without raising the limit
        original = rope.get("original_max_position_embeddings") or limit
        return max(limit, int(original * (rope.get("factor") or 1)))
    return limit if limit and limit > 0 else None


def require_same_vocabulary(architecture: Any, tokenizer: Any) -> None:
    size = getattr(architecture.get_text_config(), "vocab_size", None)
    if size and _ordinary_tokens(tokenizer) > size:  # added ones may go unused
        raise InputError(
            f"model.tokenizer: it has {len(tokenizer):,} tokens, but the model knows {size:,}. "
            "Name the tokenizer that the model was trained with."
        )


def end_token_ids(model: Any, tokenizer: Any, end_of_turn: bool = False) -> frozenset[int]:
    """Every token that the tokenizer, the model or its generation config declares as an end."""
    ids = end_of_turn_ids(tokenizer) if end_of_turn else set()
    for holder in (tokenizer, model.config.get_text_config(), model.generation_config):
        declared = getattr(holder, "eos_token_id", None)
        ids.update([declared] if isinstance(declared, int) else declared or [])
    return frozenset(ids)


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """transformers' bars would tear the display and fill a log file."""
    was_enabled = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            transformers_logging.enable_progress_bar()


@contextmanager
def explained_loading(key: str, name: str) -> Iterator[None]:
    try:
        with no_progress_bars():
            yield
    except Exception as error:  # the Hub, tokenizers and safetensors each have their own classes
        if is_out_of_memory(error):
            raise
        raise InputError(f"{key}: {_why_not(name, error)}") from error


def end_of_turn_ids(tokenizer: Any) -> set[int]:
    if not tokenizer.chat_template:
        return set()
    answer = "An answer."

    def rendered(content: Callable[[str], Any]) -> str:
        texts = {"user": "A question.", "assistant": answer}
        turns = [{"role": role, "content": content(text)} for role, text in texts.items()]
        return tokenizer.apply_chat_template(turns, tokenize=False)

    if answer not in (text := rendered(str)):  # a multimodal template may read only typed parts
        text = rendered(lambda words: [{"type": "text", "text": words}])
    closing = text.rpartition(answer)[2].strip()
    first = tokenizer(closing, add_special_tokens=False)["input_ids"][:1]
    return {token for token in first if token in tokenizer.added_tokens_decoder}


def _why_not(name: str, error: BaseException) -> str:
    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    path = Path(name).expanduser()
    detail = first_line(error)
    if any(isinstance(cause, GatedRepoError) for cause in causes):
        return (
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN."
        )
    if any(isinstance(cause, RevisionNotFoundError) for cause in causes):
        return f"{name} has no such revision. Correct model.revision."
    if "trust_remote_code" in str(error):
        return f"{name} runs code of its own. If you trust it, set model.trust_remote_code = true."
    if (path / "final").is_dir() and not (path / "config.json").exists():
        return f"{name} is a run folder. Its model is in {path / 'final'}."
    if (path / ADAPTER_CONFIG).exists() and not (path / "config.json").exists():
        return f"{name} is an adapter. Set model to its base, and lora.start_from to {name}."
    if path.exists():
        return f"cannot load {name}: {detail} Name a folder that `save_pretrained` wrote."
    if any(isinstance(cause, RepositoryNotFoundError) for cause in causes):
        return (
            f"there is no folder {name}, and no such model on the Hub. "
            "Check the spelling; for a private model, run `hf auth login`."
        )
    return (
        f"there is no folder {name}, and it did not load from the Hub: {detail} "
        "Check the spelling, the connection and your login (`hf auth login`)."
    )


def _adopt(model: Any, device_name: str, dtype: str) -> Any:
    if dtype not in ("auto", dtype_name(model.dtype)):
        raise InputError(
            f"dtype: it is {dtype}, but the model object holds {dtype_name(model.dtype)}, and a "
            f'cast would round its position frequencies. Load it with dtype="{dtype}".'
        )
    model = model if device_name == "auto" else model.to(choose_device(device_name))
    if model.device.type != "cpu" and hasattr(model, "reset_kernels"):  # as in `load_model`
        model.reset_kernels()
    return model


def _of_processor(processor: Any) -> Any:
    tokenizer = processor.tokenizer
    if processor.chat_template and processor.chat_template != tokenizer.chat_template:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.chat_template = processor.chat_template
    return tokenizer


def _ordinary_tokens(tokenizer: Any) -> int:
    return len(tokenizer) - len(tokenizer.added_tokens_decoder)


def _hub_options(config: ModelConfig) -> dict[str, Any]:
    return {"revision": config.revision, "trust_remote_code": config.trust_remote_code}


def _expanded(name: str) -> str:
    return str(Path(name).expanduser()) if name.startswith("~") else name
