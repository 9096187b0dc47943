"""Write the trained model so that stock transformers loads it."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import GenerationConfig

from umbel.model.loading import no_progress_bars


def save_model(model: Any, tokenizer: Any, masters: Mapping[Tensor, Tensor], folder: Path) -> None:
    """`folder` appears whole or not at all. It gets the fp32 masters: bf16 would lose updates."""
    state = {
        name: masters.get(tensor, tensor).detach()
        for name, tensor in model.state_dict(keep_vars=True).items()
    }
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    # Many published generation configs fail the check that saving makes; it must not cost the run.
    generation_config, model.generation_config = model.generation_config, GenerationConfig()
    try:
        with no_progress_bars():
            model.save_pretrained(partial, state_dict=state)
    finally:
        model.generation_config = generation_config
    generation_config.to_json_file(partial / "generation_config.json")
    tokenizer.save_pretrained(partial)
    partial.rename(folder)
