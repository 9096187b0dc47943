"""What the model reads: the user's words whole, and no gold answer unannounced."""

import json
import re
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

import datasets
import pytest
from PIL import Image

import umbel
from tests.tiny import make_model, make_tokenizer
from umbel import InputError
from umbel.config import load_config
from umbel.data.encoding import Encoder
from umbel.data.formatting import PromptFormatter
from umbel.runtime.inputs import TrainingInputs

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
ASKED, GOLD = "What is 3 + 4?", "seventeen"
USER, REPLY = {"role": "user", "content": ASKED}, {"role": "assistant", "content": GOLD}
SHAREGPT = [{"from": "human", "value": ASKED}, {"from": "gpt", "value": GOLD}]
TOOL = {"type": "function", "function": {"name": "add_up", "parameters": {}}}


def typed(*texts):
    return [{"type": "text", "text": text, "image": None} for text in texts]


SHAPES = [
    {"prompt": [USER]},
    {"prompt": [USER | {"content": typed(ASKED)}]},
    {"prompt": [USER | {"content": typed(ASKED)[0]}]},
    {"prompt": [USER | {"tool_calls": None, "name": None}]},
    {"prompt": [{"role": "Human", "content": ASKED}]},
    {"prompt": typed(ASKED)},
    {"prompt": json.dumps([USER])},
    {"prompt": repr([USER])},
    {"prompt": SHAREGPT},
    {"messages": [USER, REPLY]},
    {"messages": [USER | {"content": typed(ASKED)}, REPLY | {"content": typed(GOLD)}]},
    {
        "messages": [
            {"role": "user", "parts": [{"text": ASKED}]},
            {"role": "model", "parts": [GOLD]},
        ]
    },
    {"messages": [{"type": "human", "content": ASKED}, {"type": "ai", "content": GOLD}]},
    {"messages": [{"Role": "User", "Content": ASKED}, {"Role": "Assistant", "Content": GOLD}]},
    {"conversations": SHAREGPT},
    {"conversations": json.dumps(SHAREGPT)},
    {"conversations": {"from": ["human", "gpt"], "value": [ASKED, GOLD]}},
]


def reader(path):
    tokenizer = make_tokenizer(path.read_text("utf-8"))
    encoder = Encoder(tokenizer, "auto", {}, datetime(2001, 2, 3))
    return lambda row: (
        encoder.encode(*PromptFormatter(None, None, row).format(row, "row"), row, "row").text
    )


def check_template(path):
    read = reader(path)
    plain = read({"prompt": ASKED})
    assert plain.count(ASKED) == 1
    assert [row for row in SHAPES if read(row) != plain] == []
    assert re.search("One[^{}]*Two", read({"prompt": [USER | {"content": typed("One", "Two")}]}))
    assert GOLD in read({"prompt": [USER, REPLY, USER]})
    for prefill in ("<think>", "<think>\nFirst", "<think>Hm.</think>It is", "It is"):
        turn = read({"prompt": [USER, REPLY | {"content": prefill}]}).partition(ASKED)[2]
        assert turn.endswith(prefill)
        if prefill.startswith("<"):
            assert re.findall("</?think>", turn) == re.findall("</?think>", prefill)


@pytest.mark.parametrize("family", sorted({path.name[:4] for path in TEMPLATES.glob("*.jinja")}))
def test_every_shape_of_row_reads_the_same_under_every_template_that_trl_bundles(family):
    for path in sorted(TEMPLATES.glob(f"{family}*.jinja")):
        try:
            check_template(path)
        except (AssertionError, InputError) as error:
            error.add_note(path.name)
            raise


def opened(settings, rows, rewards=None, **data):
    """The first prompt, and the warnings."""
    keys = {"data": {"train": rows, "shuffle": False} | data, "rewards": rewards or ["exact"]}
    warnings = []
    inputs = TrainingInputs(load_config(settings, keys=keys), datetime.now(), warnings.append)
    return inputs.first_prompt, "\n".join(warnings)


@pytest.mark.parametrize("prompt", [None, "{conversations}"])
def test_a_conversations_answer_goes_to_the_rewards_and_not_to_the_model(settings, prompt, capsys):
    seen = []

    def reward(prompts, completions, answer):
        seen.append((prompts[0], answer[0]))
        return [0.0] * len(completions)

    data = {"train": [{"conversations": SHAREGPT}] * 2, "prompt": prompt}
    umbel.train(settings, steps=1, data=data, rewards=[reward])
    assert seen == [([USER], GOLD)]
    shown = capsys.readouterr().out
    assert shown.count(f"tokens)\n<s>user: {ASKED}</s>assistant: \n") == 1
    assert "taken as the answer" in shown


@pytest.mark.parametrize(
    ("row", "prompt", "warned"),
    [
        ({"prompt": [USER, REPLY]}, None, "ends with an assistant turn"),
        ({"chat": SHAREGPT}, "Solve: {chat}", "ends with an assistant turn"),
        ({"chat": SHAREGPT}, [USER | {"role": "system"}, USER | {"content": "{chat}"}], "taken as"),
        ({"chat": [USER, REPLY]}, "{chat}", "taken as the answer"),
    ],
)
def test_last_turn_settles_what_a_last_assistant_turn_is(long_settings, row, prompt, warned):
    def first(**keys):
        return opened(long_settings, [row], [lambda completion: 0], prompt=prompt, **keys)

    assert warned in first()[1]
    found, warnings = first(last_turn="answer")
    assert (ASKED in found.text, GOLD in found.text, "{" in found.text) == (True, False, False)
    assert (found.row["answer"], warnings) == (GOLD, "")
    found, warnings = first(last_turn="prompt")
    assert (GOLD in found.text, warnings) == (True, "")


@pytest.fixture
def long_settings(settings, long_model_folder):
    return settings | {"model": long_model_folder}


def test_json_that_is_no_conversation_stays_the_text_that_it_is(settings):
    for records in ([{"name": "Ann", "role": "user"}], [{"from": "Ann", "text": "Hi"}]):
        text = json.dumps(records)
        prompt, warnings = opened(settings, [{"prompt": text, "answer": 7}])
        assert (prompt.given, warnings) == (text, "")


def test_an_open_last_turn_is_continued_in_any_column(settings):
    row = {"messages": [USER, REPLY | {"content": "Let me see.\n<think>"}], "answer": "7"}
    prompt, warnings = opened(settings, [row])
    assert (prompt.text.endswith("<think>"), warnings) == (True, "")


SUMS = [(a, b, a + b) for a, b in [(7, 0), (3, 4), (0, 5), (9, 4), (1, 1), (2, 6)]]


@pytest.mark.parametrize(
    ("question", "template", "leaks"),
    [
        ("{a} + {b}?", r"{question} Put it in \boxed{answer}", True),
        ("{a} + {b}? {c}", "{question}", True),
        ("{a} + {b}? (hint: {c}) Think.", "{question}", True),
        ("{a} + {b}?", r"{question} Put it in \boxed{{answer}}", False),
        ("{a} + {b}?", "1 + 6? Answer: 7\n{question}", False),
        ("{a} + {b}? Choose from 2, 5, 7, 8, 13.", "{question}", False),
        ("Say {c}", "{question}", False),
    ],
)
def test_a_gold_answer_in_the_prompt_is_announced_but_not_one_there_by_chance(
    settings, question, template, leaks
):
    rows = [{"question": question.format(a=a, b=b, c=c), "answer": c} for a, b, c in SUMS]
    assert ("gold answer" in opened(settings, rows, prompt=template)[1]) == leaks


def test_a_choice_between_numbers_is_no_leak_but_one_row_that_says_its_answer_is(settings):
    rows = [{"prompt": f"Larger: {a} or {b}?", "answer": max(a, b)} for a, b, _ in SUMS]
    assert opened(settings, rows)[1] == ""
    rows.append({"prompt": "1 + 1?\nAnswer: 2", "answer": 2})
    assert "data.train[6]: the prompt holds its gold answer" in opened(settings, rows)[1]


def test_a_template_that_drops_a_message_is_refused_and_one_that_cuts_it_is_announced(settings):
    rows, last_only = [{"prompt": ASKED, "answer": 7}], "{{ messages[-1].content }}"
    with pytest.raises(InputError, match="leaves out the system message 'Be brief'"):
        opened(settings, rows, chat_template=last_only, system="Be brief")
    assert opened(settings, rows, chat_template=last_only, prompt="Be brief {prompt}")[1] == ""
    example = [USER, REPLY | {"content": "<think>Pondering</think>7"}, USER]
    qwen = str(TEMPLATES / "qwen3.jinja")
    assert "such as 'think'" in opened(settings, rows, chat_template=qwen, prompt=example)[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the prompt is empty"),
        (None, "has no content"),
        ([{"type": "image"}, *typed(ASKED)], "only text"),
    ],
)
def test_a_message_with_nothing_to_read_is_refused(settings, content, message):
    with pytest.raises(InputError, match=message):
        opened(settings, [{"prompt": [USER | {"content": content}], "answer": 7}])


def test_a_blank_question_and_a_row_marked_as_held_out_are_announced(settings):
    rows = [{"question": " ", "answer": 7}, {"question": "q", "answer": 7, "split": "test"}]
    warnings = opened(settings, rows, prompt="Solve: {question}")[1]
    assert re.search(r"(?s)\[0\]: the question is blank.*\[1\]: its column 'split'", warnings)


@pytest.mark.parametrize(
    ("row", "keys", "warned", "fix"),
    [
        ({"prompt": "<s>user: q</s>assistant: "}, {}, "gets it again", {"chat": "messages"}),
        ({"prompt": [USER], "system": "Be brief"}, {}, "'system'", {"system": "{system}"}),
        ({"prompt": [USER], "system": "x86"}, {}, "'system'", {"ignore_columns": "system"}),
        (
            {"pair": {"in": "q", "out": "a"}},
            {"prompt": "{pair}"},
            "as JSON",
            {"transform": lambda row: {"pair": row["pair"]["in"]}},
        ),
        ({"topic": "q"}, {"prompt": "Write"}, "names no column", {"prompt": "Write {topic}"}),
    ],
)
def test_a_doubtful_prompt_is_announced_until_the_advice_is_followed(
    settings, row, keys, warned, fix
):
    rows = [row | {"answer": 7}] * 2
    assert warned in opened(settings, rows, **keys)[1]
    assert opened(settings, rows, **keys | fix)[1] == ""


@pytest.mark.parametrize(
    ("value", "template", "warned"),
    [
        ({"problem": ASKED, "answer": GOLD}, "Solve {q}", True),
        ([{"input": ASKED, "output": GOLD}], "Solve {q}", True),
        ([ASKED, GOLD], "{q}", True),
        ({"apples": 3, "pears": 4}, "Add up {q}", False),
        (["3", "4"], "Add up {q}", False),
    ],
)
def test_a_record_that_may_hold_its_answer_is_announced(settings, value, template, warned):
    rows = [{"q": value, "answer": 7}]
    assert ("reads all of it as JSON" in opened(settings, rows, prompt=template)[1]) == warned


def test_the_advice_to_ignore_a_second_column_keeps_the_first(settings):
    rows = [{"prompt": ASKED, "answer": 7, "image": b"x", "tools": [TOOL]}]
    with pytest.raises(InputError, match=re.escape('ignore_columns = ["image", "tools"]')):
        opened(settings, rows, ignore_columns=["image"])
    assert opened(settings, rows, ignore_columns=["image", "tools"])[1] == ""


def test_a_columns_bare_name_is_no_template(settings):
    with pytest.raises(InputError, match=r'Write "\{question\}"'):
        opened(settings, [{"question": "q", "answer": 7}], prompt="question")


def test_a_variable_that_the_template_lacks_gives_a_notice(settings):
    keys = {"chat_template_args": {"enable_thinking": False}}
    for chat in ("auto", False):
        warnings = opened(settings, [{"prompt": "q", "answer": 1}], chat=chat, **keys)[1]
        assert re.search("enable_thinking: .* no effect", warnings)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("image", Image.new("RGB", (2, 2))),
        ("figures", [Image.new("RGB", (2, 2))]),
        ("images", [{"bytes": b"\x89PNG", "path": None}]),
        ("tools", [TOOL]),
        ("tools", json.dumps([TOOL])),
    ],
)
def test_images_and_tools_are_refused_unless_they_are_ignored_knowingly(settings, column, value):
    rows = [{"prompt": "q", "answer": 1, column: each} for each in (None, None, None, value)]
    with pytest.raises(InputError, match=rf'train\[3\].*ignore_columns = \["{column}"\]'):
        opened(settings, rows)
    assert opened(settings, rows, ignore_columns=[column])[1] == ""


def test_an_images_path_is_refused_only_for_a_model_that_sees(settings):
    rows = datasets.Dataset.from_list([{"prompt": "q", "answer": 1, "image": "cat.png"}] * 3)
    assert opened(settings, rows)[1].count("ignore_columns") == 1
    model = {"path": make_model(vision_config={"hidden_size": 4}), "tokenizer": settings["model"]}
    with pytest.raises(InputError, match="ignore_columns"):
        opened(settings | {"model": model}, rows)


def test_harmless_columns_of_those_names_pass_and_so_do_tools_that_the_prompt_holds(settings):
    row = {"prompt": "q", "answer": 1, "image": "python:3.11", "images": [], "tools": ["hammer"]}
    assert opened(settings, [row])[1] == ""
    assert "add_up" in opened(settings, [row | {"tools": [TOOL]}], system="Use {tools}")[0].text


SOURCES = """
[[data.train]]
path = "math.jsonl"
name = "math"
prompt = "Solve {question}"
system = "Be exact."

[[data.train]]
path = "words.csv"
name = "words"
prompt = "Spell {word}"
transform = "shape.py:upper"
"""


def write_sources(settings, text):
    Path("math.jsonl").write_text('{"question": "1+1"}\n{"question": "2+2"}\n')
    Path("words.csv").write_text("word\ncat\ndog\n")
    Path("shape.py").write_text("def upper(row):\n    return {'word': row['word'].upper()}\n")
    Path("run.toml").write_text(text)
    return {key: value for key, value in settings.items() if key != "data"}


def test_each_source_has_its_own_prompt_system_transform_and_metric(settings):
    seen = set()

    def is_math(completion, prompt_text):
        seen.add(prompt_text)
        return float("Solve" in prompt_text)

    keys = write_sources(settings, SOURCES + SOURCES.replace("data.train", "data.eval"))
    keys |= {"rewards": [is_math], "steps": 1, "sampling": keys["sampling"] | {"prompts": 4}}
    run = umbel.train("run.toml", **keys)
    assert seen == {
        *(f"<s>system: Be exact.</s>user: Solve {q}</s>assistant: " for q in ("1+1", "2+2")),
        *(f"<s>user: Spell {word}</s>assistant: " for word in ("CAT", "DOG")),
    }
    lines = map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines())
    logged = {
        k: v
        for line in lines
        for k, v in line.items()
        if re.fullmatch(r"(eval/)?sources/\w+/reward", k)
    }
    expected = {"sources/math/reward": 1, "sources/words/reward": 0}
    assert logged == expected | {f"eval/{key}": value for key, value in expected.items()}
    stored = load_config(run.path / "config.toml", keys={"rewards": ["exact"]})
    assert [source.prompt for source in stored.data.train] == ["Solve {question}", "Spell {word}"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("weight = 0", "data.train.0.weight"),
        ('sytem = "Hi"', "data.train.0.sytem: unknown key. Did you mean 'system'"),
    ],
)
def test_a_key_that_a_source_cannot_have_is_refused(settings, line, message):
    for text in (SOURCES, SOURCES.replace('prompt = "Solve {question}"', "")):
        keys = write_sources(settings, text.replace('name = "math"', line))
        with pytest.raises(InputError, match=message):
            load_config("run.toml", keys=keys)
