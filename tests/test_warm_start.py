"""A supervised warm start has plain cross-entropy's gradient, and leads on to GRPO."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import umbel
from tests.conftest import letter_share
from tests.test_chat import QUICK, tokenizer_with
from tests.test_resume import assert_same_run, final, interrupted
from tests.tiny import make_model
from umbel import InputError

ROWS = [{"prompt": f"say {n}", "answer": "ab" * (1 + n % 3)} for n in range(8)]
PLAIN_STEP = {"name": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
CALL = {"type": "function", "function": {"name": "boss", "arguments": {"name": "Ada"}}}
TOOL = {
    "type": "function",
    "function": {
        "name": "boss",
        "description": "Who is it?",
        "parameters": {"type": "object", "properties": {"name": {"type": "string"}}},
    },
}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.fixture
def keys(settings):
    return settings | {
        "objective": {"algorithm": "sft"},
        "data": {"train": ROWS, "target": "{answer}", "shuffle": False},
        "rewards": [],
        "sampling": {"prompts": 4},
    }


def trained_groups(keys, **more):
    groups = []

    class Keep(umbel.Listener):
        def on_record(self, record):
            groups.extend(record.groups if record.split == "train" else ())

    return umbel.train(keys, listeners=[Keep()], **more), groups


def cross_entropy(model, groups):
    """As transformers computes it, a row at a time, with the mean over all trained tokens."""
    total = sum(sum(group.completions[0].trained_mask) for group in groups)
    loss = 0
    for group in groups:
        (target,) = group.completions
        ids = torch.tensor([[*group.prompt.ids, *target.ids]])
        trained = torch.tensor([[False] * len(group.prompt.ids) + [*target.trained_mask]])
        labels = ids.masked_fill(~trained, -100)
        loss += model(ids, labels=labels).loss * trained.sum() / total
    return loss


def pieces(tokenizer, group, trained):
    (target,) = group.completions
    pairs = zip(target.ids, target.trained_mask, strict=True)
    return tokenizer.decode([token for token, on in pairs if on == trained])


def chat(n):
    turns = ["user", "assistant"] * (1 + n % 2)
    return {"messages": [turn(role, f"{role[0]}{n}{i}" * 2) for i, role in enumerate(turns)]}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"memory": {"pack_tokens": 30, "gradient_checkpointing": True}},
        {"data": {"train": [*map(chat, range(4))]}},
        {"data": {"train": ROWS, "target": "{answer}", "chat": False}},
        {
            "data": {"train": ROWS[:4], "eval": ROWS[4:], "target": "{answer}"},
            "rewards": [letter_share],
            "sampling": {"prompts": 4, "temperature": 0.5, "max_tokens": 4},
        },
    ],
    ids=["target", "cut", "conversations", "plain text", "sampled at another temperature"],
)
def test_the_gradient_is_plain_cross_entropys(keys, changes):
    run, groups = trained_groups(keys | changes, steps=1, optimizer=PLAIN_STEP)
    model = AutoModelForCausalLM.from_pretrained(keys["model"])
    loss = cross_entropy(model, groups)
    loss.backward()
    (line,) = (line for line in run.metrics if "loss" in line)
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
    found = final(run)
    for name, start in model.named_parameters():
        torch.testing.assert_close(start - found[name], start.grad, rtol=1e-4, atol=1e-6)


def test_an_adapters_gradient_is_too(keys):
    first = umbel.train(keys, lora={"rank": 2}, output="first")
    run, groups = trained_groups(keys, model=first, steps=1, optimizer=PLAIN_STEP)
    base = AutoModelForCausalLM.from_pretrained(keys["model"])
    model = PeftModel.from_pretrained(base, first.path / "final", is_trainable=True)
    cross_entropy(model, groups).backward()
    trained = {n.replace(".default", ""): p for n, p in model.named_parameters() if p.requires_grad}
    expected = {name: (each - each.grad).detach() for name, each in trained.items()}
    torch.testing.assert_close(final(run), expected, rtol=1e-4, atol=1e-6)


def test_the_target_and_its_end_token_are_trained_and_nothing_else(keys):
    tokenizer = AutoTokenizer.from_pretrained(keys["model"])
    _, groups = trained_groups(keys, steps=1)
    for row, group in zip(ROWS, groups, strict=False):
        turns = [turn("user", row["prompt"]), turn("assistant", row["answer"])]
        whole = tokenizer.apply_chat_template(turns, tokenize=False)
        assert whole.startswith(group.prompt.text + row["answer"])
        assert tokenizer.decode(group.completions[0].ids[:-1]) == row["answer"]
        assert group.completions[0].ids[-1] in tokenizer.added_tokens_decoder
        assert all(group.completions[0].trained_mask)


@pytest.mark.parametrize("name", QUICK)
def test_a_conversations_assistant_turns_and_calls_are_trained_in_any_template(keys, name):
    tokenizer = tokenizer_with(name)
    as_text = CALL | {"function": {"name": "boss", "arguments": json.dumps({"name": "Ada"})}}
    messages = [
        turn("user", "QUESTION"),
        turn("assistant", "", tool_calls=[as_text]),
        turn("tool", "RESULT", name="boss"),
        turn("assistant", "MISTAKE", weight=0),
        turn("user", "AGAIN"),
        turn("assistant", "ANSWER"),
    ]
    model = make_model(vocab_size=len(tokenizer), max_position_embeddings=4096)
    changes = {
        "model": {"path": model, "tokenizer": tokenizer},
        "data": {"train": [{"messages": messages, "tools": [TOOL]}]},
        "sampling": {"prompts": 1},
    }
    _, (group,) = trained_groups(keys | changes, steps=1, checkpoint={"keep": 0})
    trained, read = pieces(tokenizer, group, True), pieces(tokenizer, group, False)
    assert "QUESTION" in group.prompt.text and "Who is it?" in group.prompt.text
    assert all(word in trained and word not in read for word in ("Ada", "ANSWER"))
    assert all(word in read and word not in trained for word in ("RESULT", "MISTAKE", "AGAIN"))
    assert '\\"' not in trained


def test_it_learns_and_says_so_by_the_held_out_loss(keys, capsys):
    run = umbel.train(keys, data={"eval_share": 3}, steps=12)
    before, after = (line["eval/loss"] for line in run.metrics if "eval/loss" in line)
    assert after < before / 2
    assert "Held-out loss fell" in capsys.readouterr().out
    assert not run.findings


def test_it_resumes_exactly(keys):
    keys |= {"steps": 5, "data": keys["data"] | {"shuffle": True, "eval_share": 2}, "lora": {}}
    whole = umbel.train(keys, output="whole")
    interrupted(keys, 2, "updating")
    assert_same_run(umbel.train(keys, resume=True), whole)


@pytest.mark.parametrize("lora", [False, {"rank": 2}])
def test_grpo_starts_where_the_warm_start_ended(keys, settings, lora):
    held_out = {"eval": [{"prompt": f"and {n}"} for n in range(4)]}
    sampled = {"rewards": [letter_share], "sampling": {"prompts": 4, "max_tokens": 8}}
    warm = umbel.train(keys | sampled, data=held_out, steps=6, lora=lora, output="warm")
    first, last = (line["eval/reward"] for line in warm.metrics if "eval/reward" in line)
    run = umbel.train(settings, model="warm", data=held_out)
    assert run.metrics[0]["eval/reward"] == pytest.approx(last) != pytest.approx(first)
    assert (run.path / "final" / "adapter_config.json").exists() == bool(lora)


def test_a_run_that_cannot_stand_for_a_model_says_why(keys, settings):
    umbel.train(keys, lora={"rank": 2}, output="warm")
    with pytest.raises(InputError, match=r"holds an adapter.*umbel export warm FOLDER --merge"):
        umbel.train(settings, model="warm", lora=False)
    shutil.rmtree("warm/final")
    with pytest.raises(InputError, match="has not ended"):
        umbel.train(settings, model="warm")


def test_check_suggests_it_where_nothing_passes_and_the_rows_hold_answers(keys, settings):
    def advice(**changes):
        found = umbel.check(settings | {"rewards": ["exact"], "data": {"train": ROWS}} | changes)
        return " ".join(problem.fix for problem in found.problems)

    assert "objective.algorithm=sft 'data.target={answer}'" in advice()
    assert "sft" not in advice(rewards=[lambda completion: 0], data={"train": ["a", "b"]})
    assert umbel.check(keys).verdict == "Ready to train."


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"train": ["a", "b"]}}, "data.target"),
        ({"data": {"train": ROWS, "target": "{anser}"}}, "Did you mean 'answer'"),
        ({"data": {"train": [{"prompt": "a", "answer": ""}], "target": "{answer}"}}, "empty"),
        ({"objective": {"algorithm": "sft", "beta": 0.1}}, "beta"),
        ({"data": {"train": ROWS, "target": "{answer}", "curriculum": True}}, "curriculum"),
        ({"objective": {}, "rewards": [letter_share]}, "data.target"),
    ],
)
def test_what_cannot_be_a_warm_start_is_refused(keys, changes, message):
    with pytest.raises(InputError, match=message):
        umbel.train(keys | changes)
