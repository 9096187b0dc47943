"""TRL's tools, environments and rollouts, against TRL itself on the same scripted episodes."""

import json
import os
import re
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

import umbel.compat.easydel as ed
from tests.conftest import letter_share
from tests.test_chat import TOOLS, tokenizer_with
from tests.test_distributed import LOCAL, torchrun
from tests.test_gradients import assert_same_gradient
from tests.tiny import EOS, make_completion, make_model
from umbel import InputError
from umbel.compat import trl as compat
from umbel.groups import Group
from umbel.sampling.routing import LocalEngine
from umbel.sampling.turn_by_turn import TurnByTurn

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = [{"prompt": [{"role": "user", "content": f"Row {n}?"}], "goal": n} for n in (1, 2)]
SETTINGS = {
    "max_steps": 1,
    "per_device_train_batch_size": 6,
    "num_generations": 3,
    "max_completion_length": 500,
    "optim": "sgd",
    "learning_rate": 1024.0,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "logging_steps": 1,
    "shuffle_dataset": False,
    "gradient_checkpointing": False,
    "bf16": False,
    "use_cpu": True,
    "report_to": "none",
    "save_strategy": "no",
}
LENGTHS = [f"completions/{kind}_length" for kind in ("mean", "min", "max")]
TOOL_METRICS = ["tools/call_frequency", "tools/failure_frequency"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path, tokenizer = tmp_path_factory.mktemp("agent"), tokenizer_with.__wrapped__("qwen3")
    tokenizer.eos_token = "<|im_end|>"
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048}
    make_model(**sizes, eos_token_id=tokenizer.eos_token_id).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)


def add(n: int) -> int:
    """Add one.

    Args:
        n: A number.
    """
    assert threading.current_thread() is threading.main_thread()
    if n < 0:
        raise ValueError("too small")
    return n + 1


async def echo(n: int) -> str:
    """Say it.

    Args:
        n: A number.
    """
    return f"<{n}>"


class Counter:
    def reset(self, goal, **row):
        self.goal, self.total = goal, 0
        return f" Reach {goal}."

    def add(self, n: int) -> int:
        """Add to the total.

        Args:
            n: A number.
        """
        self.total += n
        return self.total

    def get_reward(self):
        return -abs(self.total - self.goal)


def call(name, n):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': {'n': n}})}\n</tool_call>"


# Each of a group's three episodes, turn by turn.
SCRIPT = [
    ["No need."],
    [f"<think>\nHm.\n</think>\n\n{call('add', 1)}", call("add", -1), "It is 2."],
    [f"Both.\n{call('add', 3)}\n{call('echo', 4)}", call("gone", 0), call("add", 5), "Done"],
]


def scripted(tokenizer, context_ids, index):
    """The next turn of the episode that `context_ids` hold, or the first one of `index`."""
    _, *said = tokenizer.decode(context_ids).split("<|im_start|>assistant\n")
    turns = next((t for t in SCRIPT if said[0].startswith(t[0])), SCRIPT[index % len(SCRIPT)])
    return tokenizer(turns[len(said) - 1] + "<|im_end|>")["input_ids"]


def gradient(folder, trained):
    """From one step of SGD, whose rate is so high that rounding the weights does not show."""
    before = load_file(Path(folder, "model.safetensors"))
    return {name: (before[name] - trained.state_dict()[name]) / 1024 for name in before}


def train(library, folder, monkeypatch, settings=(), rows=ROWS, rewarded=True, **arguments):
    """The gradient, what the reward was given, and the first log."""
    tokenizer, seen = AutoTokenizer.from_pretrained(folder), {}

    def reward(completions, completion_ids, prompts, environments=(), **columns):
        seen.update(completions=completions, ids=completion_ids, prompts=prompts)
        seen.update(totals=[each.total for each in environments], own=columns.get("own"))
        return [len(ids) ** 0.5 for ids in completion_ids]

    class Script:
        def sample(self, requests, _settings):
            def turn(request, index):
                number = request.continuations[index].index
                return make_completion(scripted(tokenizer, request.prompt.ids, number))

            return [Group(r.prompt, tuple(turn(r, n) for n in range(r.count))) for r in requests]

    def turns(self, prompt_ids, *args, **keywords):
        return [scripted(tokenizer, ids, n) for n, ids in enumerate(prompt_ids)], None, None

    monkeypatch.setattr(LocalEngine, "_engine", lambda *_: TurnByTurn(Script()))
    monkeypatch.setattr(trl.GRPOTrainer, "_generate_single_turn", turns)
    trainer = library.GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(folder),
        reward if rewarded else None,
        library.GRPOConfig(library.__name__, **SETTINGS | dict(settings)),
        rows and Dataset.from_list(rows),
        processing_class=tokenizer,
        **arguments,
    )
    trainer.train()
    return gradient(folder, trainer.model), seen, trainer.state.log_history[0]


def assert_as_in_trl(metrics, *args, **keywords):
    found, seen, log = train(compat, *args, **keywords)
    expected, their_seen, their_log = train(trl, *args, **keywords)
    assert seen == their_seen
    names = ["reward", "completions/clipped_ratio", *LENGTHS, *metrics]
    assert [log[name] for name in names] == pytest.approx([their_log[name] for name in names])
    assert_same_gradient(found, expected)
    return seen, log


@pytest.mark.parametrize(
    ("settings", "calls"),
    [
        ({}, 2),
        pytest.param({"max_tool_calling_iterations": 1}, 1, marks=pytest.mark.slow),
        pytest.param({"max_tool_calling_iterations": 0}, 0, marks=pytest.mark.slow),
        pytest.param({"loss_type": "dr_grpo"}, 2, marks=pytest.mark.slow),
    ],
)
def test_tools_give_trls_gradient_messages_and_metrics(folder, monkeypatch, settings, calls):
    _, log = assert_as_in_trl(TOOL_METRICS, folder, monkeypatch, settings, tools=[add, echo])
    assert log["tools/call_frequency"] == calls


def test_an_environment_gives_trls_gradient_and_its_own_reward(folder, monkeypatch):
    metrics = [*TOOL_METRICS, "rewards/Counter/mean"]
    arguments = {"environment_factory": Counter, "tools": [echo]}
    settings = {"max_tool_calling_iterations": 1, "loss_type": "grpo"}
    seen, _ = assert_as_in_trl(metrics, folder, monkeypatch, settings, **arguments)
    assert seen["totals"] == [0, 1, 3] * 2


@pytest.mark.slow
def test_an_environments_reward_is_normalised_like_the_others(folder, monkeypatch):
    given = folder, monkeypatch, {"multi_objective_aggregation": "normalize_then_sum"}
    with pytest.raises(InputError, match="Pass the class itself"):
        train(compat, *given, environment_factory=lambda: Counter())
    found, expected = (
        train(library, *given, environment_factory=partial(Counter))[0] for library in (compat, trl)
    )
    assert_same_gradient(found, expected)


class Goalless(Counter):
    def reset(self, **row):
        return super().reset(7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factory", "rows"),
    [
        (Goalless, None),
        ({"a": Counter, "b": Goalless}, [{"environment": name, "goal": 9} for name in "ab"]),
    ],
)
def test_environments_need_no_prompts_and_no_reward_function(folder, monkeypatch, factory, rows):
    arguments = {"rows": rows, "rewarded": False, "environment_factory": factory, "tools": [echo]}
    assert_as_in_trl([*TOOL_METRICS, "rewards/Goalless/mean"], folder, monkeypatch, **arguments)


def rollout(prompts, trainer):
    """A group's prompts differ, some tokens are an environment's, and one completion is cut."""
    tokenizer = trainer.processing_class
    texts = [f"{prompt[0]['content']}{'!' * (n % 3)}" for n, prompt in enumerate(prompts)]
    ids = [[40 + n] * (3 + n) + [tokenizer.eos_token_id] * (n != 4) for n in range(len(prompts))]
    return {
        "prompt_ids": tokenizer(texts)["input_ids"],
        "completion_ids": ids,
        "logprobs": [[-1.0] * len(each) for each in ids],
        "env_mask": [[int(place != 1) for place in range(len(each))] for each in ids],
        "own": [f"column {n}" for n in range(len(prompts))],
    }


def test_a_rollout_func_gives_trls_gradient_and_its_columns(folder, monkeypatch):
    seen, _ = assert_as_in_trl([], folder, monkeypatch, rollout_func=rollout)
    assert seen["own"] == [f"column {n}" for n in range(6)]


def test_a_reward_may_name_a_column_of_the_rollout_func(model_folder):
    def train(reward, output):
        args = compat.GRPOConfig(output, **SHORT)
        compat.GRPOTrainer(model_folder, reward, args, TEXTS, **returning(own=[2] * 6)).train()

    seen = []
    train(lambda completions, own, **_: seen.append(own) or own, "named")
    assert seen[0] == [2] * 6
    with pytest.raises(InputError, match=r"no column 'owned'.*Did you mean 'own'"):
        train(lambda completions, owned, **_: owned, "misnamed")


TEXTS = Dataset.from_list([{"prompt": f"say {n}"} for n in range(4)])
SHORT = SETTINGS | {"max_completion_length": 4, "learning_rate": 0.1}


def two_turns(prompts, trainer):
    prompt_ids, images, fields = trainer._tokenize_prompts(prompts)
    first, _, _ = trainer._generate_single_turn(prompt_ids, images, fields, 3)
    trainer.vllm_generation.max_completion_length = 6
    contexts = [prompt + ids + [9] for prompt, ids in zip(prompt_ids, first, strict=True)]
    _, second, logprobs, _, _ = trainer.vllm_generation.generate(contexts, None, 1)
    with torch.no_grad():  # they are from the weights that the script sees
        logits = trainer.model(torch.tensor(contexts[:1])).logits[0, -1]
    assert logits.log_softmax(0)[second[0][0]] == pytest.approx(logprobs[0][0][0], abs=1e-4)
    assert max(map(len, second)) == 6
    assert len({tuple(ids) for ids in first}) == len(prompts)
    pairs = list(zip(first, second, strict=True))
    return {
        "prompt_ids": prompt_ids,
        "completion_ids": [[*a, 9, *b] for a, b in pairs],
        "env_mask": [[1] * len(a) + [0] + [1] * len(b) for a, b in pairs],
        "logprobs": None,
    }


def test_a_rollout_func_samples_from_umbels_engine_evaluates_and_resumes(model_folder):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = True

    def make(output, *callbacks):
        args = compat.GRPOConfig(output, **SHORT | {"max_steps": 2, "save_strategy": "steps"})
        return compat.GRPOTrainer(
            model_folder, letter_share, args, TEXTS, callbacks=callbacks, rollout_func=two_turns
        )

    (whole := make("whole")).train()
    make("parts", Stop()).train()
    (resumed := make("parts")).train(resume_from_checkpoint=True)
    found, expected = gradient(model_folder, resumed.model), gradient(model_folder, whole.model)
    assert all(found[name].any() and found[name].equal(expected[name]) for name in expected)
    assert 4 < whole.evaluate(TEXTS)["eval_completions/mean_length"] <= 10


@pytest.mark.slow
def test_on_two_processes_each_rollout_func_sees_the_weights_being_trained(
    model_folder, monkeypatch
):
    monkeypatch.setitem(LOCAL, "PYTHONPATH", os.pathsep.join(sys.path))
    launched = torchrun(2, __file__, model_folder)
    output, _ = launched.communicate()
    assert launched.returncode == 0, output
    assert [Path(f"rank-{n}").read_text() for n in (0, 1)] == ["0 1 2 "] * 2


def returning(**changes):
    def function(prompts, trainer):
        whole = {"prompt_ids": [[5]] * 6, "completion_ids": [[6, EOS]] * 6, "logprobs": None}
        return {key: value for key, value in (whole | changes).items() if value is not ...}

    return {"rollout_func": function}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (returning(logprobs=...), "Return a dict with"),
        (returning(completion_ids=[[6]] * 2), "Give one entry for each prompt"),
        (returning(own=[1]), "own is [1], for 6 prompts"),
        (returning(completion_ids=[[]] * 6), "completion_ids[0] is []. Give a list"),
        (returning(prompt_ids=[[999]] * 6), "each below 259"),
        (returning(prompt_ids=[[5], [6]] * 3), "share not even a first token"),
        (returning(env_mask=[[1]] * 6), "env_mask[0] is [1], for 2 completion_ids"),
        (returning() | {"tools": [add]}, "Call the tools in it, or remove it"),
        ({"rollout_func": "mine"}, "Pass a function"),
    ],
)
def test_a_wrong_rollout_is_refused(model_folder, arguments, message):
    args = compat.GRPOConfig("run", **SHORT)
    with pytest.raises(InputError, match=re.escape(message)):
        compat.GRPOTrainer(model_folder, letter_share, args, TEXTS, **arguments).train()


def test_easydels_tools_are_described_to_the_model(folder):
    seen = []

    def reward(prompts, completions, **_):
        seen.extend(prompts)
        return [0.0] * len(completions)

    sizes = {"total_batch_size": 1, "max_prompt_length": 1500, "max_completion_length": 2}
    arguments = ed.GRPOConfig(tools=TOOLS, max_training_steps=1, use_wandb=False, **sizes)
    model, tokenizer = ed.AutoEasyDeLModelForCausalLM.from_pretrained(folder), None
    sampler = ed.vInference(model=model, processor_class=tokenizer)
    ed.GRPOTrainer(arguments, sampler, model, reward, Dataset.from_list(ROWS)).train()
    assert seen
    assert all("About book." in text for text in seen)


def noting(prompts, trainer):
    with Path(f"rank-{trainer.accelerator.process_index}").open("a") as file:
        file.write(f"{trainer.state.global_step} ")
    return two_turns(prompts, trainer)


if __name__ == "__main__":
    config = compat.GRPOConfig("two", **SHORT | {"max_steps": 3})
    compat.GRPOTrainer(sys.argv[1], letter_share, config, TEXTS, rollout_func=noting).train()
