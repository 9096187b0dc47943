"""The benchmark gives both trainers the same work, also with no Hub to get a model from."""

from pathlib import Path

import pytest

from benchmarks import run_trl, run_umbel, workloads


@pytest.mark.filterwarnings("ignore")
def test_a_random_model_gives_both_trainers_the_same_tokens(monkeypatch):
    monkeypatch.setitem(workloads.RANDOM_MODELS, "tiny", ("llama", 300, 32, 48, 2, 4, 2))
    workloads.save_model("tiny", Path("model"))
    workload = workloads.Workload(2, examples=1, group_size=2, max_tokens=3, lora_rank=2, beta=0.1)
    gsm8k = [{"question": f"What is {n} + 12?", "answer": "It is 3."} for n in range(3)]
    rows = workloads.prompt_rows(workload, gsm8k, steps=1)
    (ours,) = run_umbel.run("model", rows, workload, "ours", "float32")
    (theirs,) = run_trl.run("model", rows, workload, "theirs", "float32", micro_batch=2)
    for key in ("prompt_tokens", "completion_tokens", "flat_groups"):
        assert ours[key] == theirs[key]
    assert ours["completion_tokens"] == 2 * 2 * 3
