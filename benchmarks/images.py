"""A step of SmolVLM against TRL's. Both train all weights, the vision tower's too."""

import argparse
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.__main__ import HEADINGS, ROW, compare, show
from benchmarks.measure import measure
from benchmarks.processes import in_fresh_process
from benchmarks.workloads import Workload
from umbel.recipes.pictures import make_rows

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
WORKLOAD = Workload(prompts=2, examples=0, max_tokens=32, images=True)


def save_model(folder: Path) -> None:
    """With unsplit images, and an end token that it cannot write."""
    processor = AutoProcessor.from_pretrained(MODEL, do_image_splitting=False)
    network = AutoModelForImageTextToText.from_pretrained(MODEL)
    processor.tokenizer.add_special_tokens({"eos_token": "<never>"})
    network.config.eos_token_id = network.config.text_config.eos_token_id = None
    network.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    processor.save_pretrained(folder)
    network.save_pretrained(folder)


def save_rows(folder: Path, count: int) -> list[dict[str, Any]]:
    rows = []
    for number, row in enumerate(make_rows(count, held_out=False)):
        row["image"].convert("RGB").save(path := folder / f"{number}.png")
        prompt = [{"role": "user", "content": "Describe this picture."}]
        rows.append({"prompt": prompt, "image": str(path), "flat": False})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2, help="the first is not timed")
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "bfloat16"])
    parser.add_argument("--micro-batch", type=int, default=8, help="TRL's")
    parser.add_argument("--without-trl", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_model(model := Path(folder, "model"))
        rows, results = save_rows(Path(folder), WORKLOAD.prompts * options.steps), []
        print(ROW.format("", *HEADINGS), flush=True)
        for trainer in ("umbel",) if options.without_trl else ("umbel", "trl"):
            settings = {"micro_batch": options.micro_batch} if trainer == "trl" else {}
            arguments = trainer, str(model), rows, asdict(WORKLOAD), options.dtype, settings
            results.append(in_fresh_process(measure, *arguments, peer=trainer))
            show(trainer, results[-1], WORKLOAD)
    if not options.without_trl:
        compare(*results, WORKLOAD)


if __name__ == "__main__":
    main()
