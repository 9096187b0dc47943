"""The advice of a reward's error or warning is followed, and then it scores without a word."""

# ruff: noqa: F811

import re
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.schooled import quick
from tests.test_builtins import classifier  # noqa: F401
from tests.test_judge import KEY, Handler, server  # noqa: F401
from tests.test_scoring import CHATS, fixed, score
from tests.tiny import make_group
from umbel import InputError, rewards
from umbel.config.schema import RewardConfig, ScoringConfig
from umbel.rewards.scoring import Scorer

MINE = """
import threading
LIMIT = 3
def mine(completion, factor=1): return factor
class Uncallable: pass
class Scaled:
    def __init__(self, factor): self.factor, self.lock = 1 / factor, threading.Lock()
    def __call__(self, completion): return self.factor
"""


class Locked:
    def __init__(self):
        self.lock = threading.Lock()

    def __call__(self, completion):
        return 1


def of(use, **options):
    return {"use": use, "options": options}


def case(*entries, texts=("1", "2"), row=None, **keys):
    groups = [make_group(list(texts), row={"answer": 1} if row is None else row)]
    return entries, {"groups": groups} | keys


def heard(given):
    """All that is said, and whether anything was scored. `given` is a case or a single reward."""
    entries, keys = given if isinstance(given, tuple) else case(given)
    said = []
    try:
        (group,) = score(*entries, warn=said.append, **keys).groups
    except InputError as error:
        return "\n".join([*said, str(error)]), False
    return "\n".join(said), any(each is not None for each in group.scores)


def follow(wrong, advice, ways):
    assert advice in heard(wrong)[0]
    for way in ways:
        assert heard(way) == ("", True)


def for_strings(completions: list[str]):
    return ["1" in each for each in completions]


def for_messages(completions: list[str]):
    return ["1" in each[0]["content"] for each in completions]


def verls(solution_str, ground_truth):
    return solution_str == ground_truth


def nothing(completions):
    return [0] * len(completions)


# What is wrong, words of the advice, and each way to follow it.
OF_REWARDS = {
    "no signature": (max, "Wrap it", [lambda completion_ids: [max(i) for i in completion_ids]]),
    "no completion": (lambda text: 0, "Name one `completion`", [lambda completion: 0, nothing]),
    "no options": (of(Locked, factor=1), "It takes none, so remove it", [Locked]),
    "singular": (
        lambda completions, prompt: [0, 0],
        "Rename it to prompts",
        [lambda completions, prompts: [0, 0]],
    ),
    "singular row": (
        lambda completions, row: [0, 0],
        "Rename it to rows",
        [lambda completions, rows: [0, 0]],
    ),
    "an argument's column": (
        lambda completion, gold: gold,
        "Add it, or rename the function's argument",
        [case(lambda completion, gold: gold, row={"gold": 1}), lambda completion, answer: answer],
    ),
    "a built-in's column": (
        case("number", row={"gold": 1}),
        "Add it, or name yours in the reward's options",
        ["number", case(of("number", column="gold"), row={"gold": 1})],
    ),
    "verl's column": (case(verls, row={"a": 1}), "Add it.", [case(verls, row={"ground_truth": 1})]),
    "a table as gold": (
        case("number", row={"answer": {"value": 1}}),
        "after a dot. Did you mean 'answer.value'",
        [case(of("number", column="answer.value"), row={"answer": {"value": 1}})],
    ),
    "a reserved column": (
        case(lambda completion, completion_ids: 0, row={"completion_ids": 1}),
        "from the argument `row`",
        [case(lambda completion, row: row["completion_ids"], row={"completion_ids": 1})],
    ),
    "messages": (
        case(for_strings, groups=CHATS),
        'Read completion[0]["content"], or set rewards.0.completions = "text"',
        [
            case(for_messages, groups=CHATS),
            case({"use": for_strings, "completions": "text"}, groups=CHATS),
        ],
    ),
    "no list": (
        lambda completions: 1,
        "Return a list with a score for each, or name the argument `completion`",
        [fixed(1, 1), lambda completion: 1],
    ),
    "too few": (fixed(1), "with None for any", [fixed(1, 1), fixed(1, None)]),
    "no number": (fixed(1, "a"), "finite number, or None", [fixed(1, 2), fixed(1, None)]),
    "no score": (fixed(1, {"a": 1}), "under the key 'score'", [fixed(1, {"score": 1})]),
    "no built-in": ("mine", "Write file.py:mine", ["mine.py:mine", "exact"]),
    "misspelt": ("numbr", "Did you mean 'number'", ["number"]),
    "no function": (
        "mine.py:LIMIT",
        "Name a function or a class",
        ["mine.py:mine", of("mine.py:Scaled", factor=1)],
    ),
    "no call": ("mine.py:Uncallable", "no __call__ method. Add one", [Locked]),
    "not made": (
        of("mine.py:Scaled", factor=0),
        "Fix the error below, or its options",
        [of("mine.py:Scaled", factor=1)],
    ),
    "unknown option": (of("exact", colum="answer"), "'column'", [of("exact", column="answer")]),
    "required option": ("regex", "required. Set it", [of("regex", pattern="1")]),
    "option's type": (of("length", max="long"), "Correct it", [of("length", max=9)]),
    "not sendable": (
        {"use": Locked(), "workers": 1},
        "Name it as file.py:name",
        [of("mine.py:Scaled", factor=1) | {"workers": 1}],
    ),
    "name taken": (
        case(fixed(1, 1, name="a"), fixed(1, 1, name="a")),
        "Choose another",
        [case(fixed(1, 1, name="a"), fixed(1, 1, name="b"))],
    ),
    "negative": (
        case(fixed(-1, 1), combine="product"),
        'Shift it, or use "sum"',
        [case(fixed(0, 2), combine="product"), case(fixed(-1, 1), combine="sum")],
    ),
    "length": (of("length", min=300), "Raise max", [of("length", min=300, max=300)]),
    "pattern": (of("regex", pattern="(1"), "Correct '(1'", [of("regex", pattern="(1)")]),
    "line break": (
        case(of("regex", pattern="a.b"), texts=["a\nb"]),
        "set options.dotall = true",
        [case(of("regex", pattern="a.b", dotall=True), texts=["a\nb"])],
    ),
    "json's column": (
        case("json", row={"gold": "[1]"}),
        'options.column, or set that to ""',
        [case(of("json", column=name), row={"gold": "[1]"}) for name in ("gold", "")],
    ),
    "schema": (
        of("json", column="", schema={"type": "table"}),
        "Correct it",
        [of("json", column="", schema={"type": "object"})],
    ),
}


@pytest.mark.parametrize("name", quick(OF_REWARDS, *OF_REWARDS.keys() - {"not sendable"}))
def test_a_rewards_advice(name):
    Path("mine.py").write_text(MINE)
    follow(*OF_REWARDS[name])


def test_every_option_that_is_offered_for_a_function_can_be_set():
    Path("mine.py").write_text(MINE)
    offered = re.search(r"Use one of: (.*?)\.", heard(of("mine.py:mine", scale=2))[0])[1]
    for option in offered.split(", "):
        assert heard(of("mine.py:mine", **{option: 2})) == ("", True)


def test_a_failure_is_counted_once_on_error_is_set():
    advice = 'Fix that, or set rewards.0.on_error to "skip" or to a score'
    follow(lambda completion: 1 / (int(completion) - 1), advice, [lambda completion: 1])
    for way in ("skip", 0):
        said, has_scores = heard(
            {"use": lambda completion: 1 / (int(completion) - 1), "on_error": way}
        )
        assert (advice in said, has_scores) == (False, True)


def test_the_main_reward_is_one_of_those_offered():
    configs = [RewardConfig(use="number"), RewardConfig(use="exact")]
    with pytest.raises(InputError, match=r"Choose from \['number', 'exact'\]"):
        Scorer(configs, ScoringConfig(main="right"), print)
    for name in ("number", "exact"):
        assert Scorer(configs, ScoringConfig(main=name), print).main == name


OF_CALLS = {
    "column": (
        lambda: rewards.exact()(["a"], gold=["a"]),
        "Pass it, or name another in the options",
        [
            lambda: rewards.exact()(["a"], answer=["a"]),
            lambda: rewards.exact(column="gold")(["a"], gold=["a"]),
        ],
    ),
    "tokens": (
        lambda: rewards.length()(["a"]),
        'Pass unit="words"',
        [lambda: rewards.length(unit="words")(["a"])],
    ),
    "misspelt": (
        lambda: rewards.length(unt="words"),
        "Did you mean 'unit'",
        [lambda: rewards.length(unit="words")(["a"])],
    ),
}


@pytest.mark.parametrize("name", OF_CALLS)
def test_advice_on_a_built_in_that_is_called_directly(name):
    wrong, advice, ways = OF_CALLS[name]
    with pytest.raises(InputError, match=advice):
        wrong()
    assert [way() for way in ways] == [[1]] * len(ways)


LABELLED = [of("reward_model", model="./classifier", label=name) for name in ("bad", "good")]
OF_MODELS = {
    "as a function": ("./classifier", 'and options.model = "./classifier"', LABELLED[:1]),
    "no name": (of("reward_model", model=3), "a Hub id or a folder. Name one", LABELLED[:1]),
    "no label": (of("reward_model", model="./classifier"), "Set options.label", LABELLED),
    "another label": (
        of("reward_model", model="./classifier", label="fine"),
        "Choose from ['bad', 'good']",
        LABELLED,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OF_MODELS)
def test_advice_on_a_reward_model(classifier, name):
    follow(*OF_MODELS[name])


# The judge's options that are refused, words of the advice, and those that follow it.
OF_JUDGES = {
    "scale": ({"scale": [5, 1]}, "Write [lowest, highest]", {"scale": [1, 5]}),
    "extra_body": ({"extra_body": {"stream": True}}, "Remove it", {"extra_body": {}}),
    "no scheme": ({"url": "{host}"}, "write it as in http://", {"url": "http://{host}/v1"}),
    "credential": ({"url": "http://me:key@{host}/v1"}, "Put the key in OPENAI_API_KEY", {}),
    "credential, and a variable": (
        {"url": "http://me:key@{host}/v1", "api_key_env": "MY_KEY"},
        "the variable that api_key_env names",
        {"api_key_env": "MY_KEY"},
    ),
    "key as a name": ({"api_key_env": KEY}, "name of the variable", {"api_key_env": "MY_KEY"}),
}


@pytest.mark.parametrize("name", OF_JUDGES)
def test_advice_on_a_judges_options(server, monkeypatch, name):
    def judge(options):
        url = options.get("url", "http://{host}/v1").format(host=f"127.0.0.1:{server.server_port}")
        return of("judge", **server.options | options | {"url": url})

    monkeypatch.setenv("MY_KEY", KEY)
    wrong, advice, right = OF_JUDGES[name]
    follow(judge(wrong), advice, [judge(right)])
    assert {authorization for _, authorization, _ in server.seen} == {f"Bearer {KEY}"}


class Strict(Handler):
    """It has one model, one key and some credit, and writes at most 600 tokens."""

    def send_response(self, code):
        path, key, request = self.server.seen[-1]
        is_unknown = path != "/v1/chat/completions" or request["model"] != "m" or "odd" in request
        faults = [
            (key != f"Bearer {KEY}", 401, "wrong key"),
            (not self.server.credit, 429, "insufficient_quota"),
            (is_unknown, 404, "unknown"),
            (request["max_tokens"] > 600, 400, "max_tokens is too large"),
        ]
        code, self.refusal = next((each[1:] for each in faults if each[0]), (code, ""))
        super().send_response(code)

    def end_headers(self):
        super().end_headers()
        self.wfile.write(self.refusal.encode())


@pytest.mark.parametrize(
    ("wrong", "advice"),
    [
        ({"model": "other"}, "Check its url, model and options.extra_body"),
        ({"extra_body": {"odd": 1}}, "Check its url, model and options.extra_body"),
        ({"max_tokens": 601}, "Change the reward's options.max_tokens"),
    ],
)
def test_advice_on_a_request_that_the_server_refuses(server, wrong, advice):
    server.RequestHandlerClass, server.credit = Strict, 1
    right = of("judge", **server.options, max_tokens=600, concurrency=1)
    follow(of("judge", **right["options"] | wrong), advice, [right])


def test_a_judge_grades_once_it_has_the_key_and_credit(server, monkeypatch):
    server.RequestHandlerClass, server.credit = Strict, 0
    judge = of("judge", **server.options, api_key_env="MY_KEY")
    monkeypatch.setenv("MY_KEY", "another")
    assert "Check the key in MY_KEY" in heard(judge)[0]
    monkeypatch.setenv("MY_KEY", KEY)
    assert "Add credit" in heard(judge)[0]
    server.credit = 1
    assert heard(judge) == ("", True)


def test_a_judge_grades_once_its_server_runs(server):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as late:
        late.server_bind()  # the port is this test's, and nothing listens on it yet
        vars(late).update(seen=[], faults=[], always=server.always, reasons=False, headers={})
        url = f"http://127.0.0.1:{late.server_port}/v1"
        judge = of("judge", **server.options | {"url": url, "retries": 0, "timeout_seconds": 5})
        assert "Is the server running?" in heard(judge)[0]
        late.server_activate()
        threading.Thread(target=late.serve_forever, args=[0.01], daemon=True).start()
        outcome = heard(judge)
        late.shutdown()
    assert outcome == ("", True)
