"""The stages, the most needed first. A benchmark's is named for its trainer, set-up and prompts."""

PROMPT_TOKENS = 200, 2000
TRL_SETUPS = {
    "generate": {},
    "continuous": {"use_transformers_continuous_batching": True},
    "static": {"cache_implementation": "static"},  # which `generate` compiles, on a GPU
}

# Those in one list run at the same time. Whatever is timed runs alone.
SCHEDULE = [
    ["set-up", "tests", "learning"],
    *([f"{name}-{n}"] for n in PROMPT_TOKENS for name in ("umbel-full", "trl-generate")),
    ["profile"],
    *([f"{name}-{n}"] for n in PROMPT_TOKENS for name in ("umbel-lora", "trl-lora")),
    *([f"trl-{name}-{n}"] for name in list(TRL_SETUPS)[1:] for n in PROMPT_TOKENS),
]
STAGES = [name for names in SCHEDULE for name in names]


def is_required(stage: str) -> bool:
    """TRL's other set-ups may fail or find no time. The figures name any that did."""
    return not any(stage.startswith(f"trl-{name}-") for name in list(TRL_SETUPS)[1:])
