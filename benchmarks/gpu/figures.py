"""The ratios, from whichever stages have finished."""

from typing import Any

from benchmarks.gpu.schedule import PROMPT_TOKENS, TRL_SETUPS


def figures(stages: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    done = {name: stage for name, stage in stages.items() if stage["status"] == "ok"}
    return {f"prompts of {tokens}": _figures(done, tokens) for tokens in PROMPT_TOKENS}


def _figures(done: dict[str, dict[str, Any]], tokens: int) -> dict[str, Any]:
    found: dict[str, Any] = {}
    ours = done.get(f"umbel-full-{tokens}")
    theirs = {name: done[key] for name in TRL_SETUPS if (key := f"trl-{name}-{tokens}") in done}
    if ours and theirs:
        fastest = min(theirs, key=lambda name: theirs[name]["seconds"])
        found["trl_time_over_umbels"] = theirs[fastest]["seconds"] / ours["seconds"]
        found["trl_fastest_setup"] = fastest
        found["trl_setups_not_timed"] = [name for name in TRL_SETUPS if name not in theirs]
    if ours:
        reading = ours["decoded_bytes"] / 1e9 / ours["copy_gigabytes_a_second"]
        multiplying = ours["update_flops"] / 1e9 / max(ours["gflops"])
        found["decoding_share_of_bandwidth"] = reading / ours["sampling_seconds"]
        found["update_share_of_products"] = multiplying / ours["update_seconds"]
    lora = [done.get(f"{trainer}-lora-{tokens}") for trainer in ("umbel", "trl")]
    if all(lora):
        found["lora_memory_over_trls"] = lora[0]["peak_gigabytes"] / lora[1]["peak_gigabytes"]
    return {k: float(f"{v:.3g}") if isinstance(v, float) else v for k, v in found.items()}
