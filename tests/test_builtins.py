import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from transformers import AutoModelForSequenceClassification

import umbel
from tests.tiny import CHAT_TEMPLATE, make_model, make_tokenizer
from umbel import InputError, rewards
from umbel.rewards.builtin.yara_syntax import first_rule


def one(reward, completion, prompt="", **columns):
    lists = {name: [value] for name, value in columns.items()}
    (score,) = reward(prompts=[prompt], completions=[completion], **lists)
    return score


@pytest.mark.parametrize(
    ("completion", "gold", "expected"),
    [
        ("It costs $70,000.", "70000", 1),
        ("#### 72, in all", "48 + 24 = 72\n#### 72", 1),
        ("72, in all", 72, 1),
        ("<answer>72 clips in 2 months</answer> Took 5 s.", "72", 1),
        (r"\boxed{48 + 24 = 72}", 72.0, 1),
        (r"so \boxed{\$70{,}000}", "70,000", 1),
        (r"\boxed{\frac{1}{2}}", 0.5, 1),
        ("#### Step 1: add\nIt makes 7.00", "7", 1),
        ("a loss of -$5", "-5", 1),
        ("16-3", "-3", 0),
        ("#### 27", "72", 0),
        ("72 or so. #### ", "72", 0),
        ("<think>72</think>I do not know.", "72", 0),
        ("70 71 72", "72", 0),
        ("#### 72, 73", "72", 0),
        ("<answer>1</answer><answer>72</answer>", "72", 0),
        ("9" * 10**5 + " 1/0", "72", 0),
        ([{"role": "assistant", "content": "72"}], "72", 1),
    ],
    ids=lambda value: str(value)[:30],
)
def test_number_reads_the_final_number(completion, gold, expected):
    assert one(rewards.number(), completion, answer=gold) == expected


@pytest.mark.parametrize(
    ("completion", "gold", "expected"),
    [
        (r"\boxed{[1.5,2.5]}", "[1.5, 2.5]", 1),
        ("[1.5,2.5]", "[1.5, 2.5]", 1),
        ("$70,000", "70000", 1),
        ("72, in all", "72", 1),
        (r"so $\boxed{0.5}$", r"\frac{1}{2}", 1),
        (r"<answer>$1 + x^2 + 2x$</answer>", r"Thus $\boxed{(x+1)^2}$.", 1),
        ("The answer is 6.", 6, 1),
        (r"\boxed{7}", "6", 0),
        (r"\boxed{5, 6, 7}", "6", 0),
        ("4 5 6", "6", 0),
        ("", "6", 0),
    ],
)
def test_math_compares_meanings(completion, gold, expected):
    assert one(rewards.math(), completion, answer=gold) == expected


@pytest.mark.parametrize("name", ["number", "math"])
@pytest.mark.parametrize("gold", ["", r"\frac{", None])
def test_unusable_gold_is_reported_and_never_paid(name, gold):
    logged, warnings = [], []
    scores = getattr(rewards, name)()(
        completions=[gold or "", "6"],
        answer=[gold, "6"],
        log_metric=lambda *pair: logged.append(pair),
        log_warning=warnings.append,
    )
    assert scores == [None, 1]
    assert [value for key, value in logged if key == f"{name}/unusable_gold"] == [1, 0]
    assert "unusable" in warnings[0]


@pytest.mark.parametrize("on_thread", [False, True])
def test_a_math_check_is_killed_at_its_limit_and_the_next_is_scored(on_thread):
    reward, logged = rewards.math(timeout_seconds=1), []
    one(reward, "6", answer="6")
    before = set(psutil.Process().children())

    def call():
        return reward(
            completions=[r"\boxed{9^{9^{9^9}}}", r"\boxed{12/2}"],
            answer=["6", "6"],
            log_metric=lambda *pair: logged.append(pair),
            log_warning=print,
        )

    with ThreadPoolExecutor() as threads:
        assert (threads.submit(call).result() if on_thread else call()) == [0, 1]
    assert [value for key, value in logged if key == "math/timed_out"] == [1, 0]
    after = set(psutil.Process().children())
    assert len(before - after) == len(after - before) == 1


@pytest.mark.parametrize(
    ("name", "module", "command"),
    [("math", "math_verify", "pip install math-verify"), ("yara", "yara_x", "pip install yara-x")],
)
def test_a_missing_extra_names_its_install_command(monkeypatch, name, module, command):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=command):
        getattr(rewards, name)()


@pytest.mark.parametrize(
    ("completion", "gold", "expected"),
    [
        (" Paris\n", "Paris", 1),
        ("<think>Hm.</think><answer>Paris</answer>", ["Lutetia", "Paris"], 1),
        ("[1.5,2.5]", "[1.5, 2.5]", 1),
        ("paris", "Paris", 0),
        ("Paris or Rome", "Paris", 0),
        ("7", "007", 0),
    ],
)
def test_exact(completion, gold, expected):
    assert one(rewards.exact(column="gold"), completion, gold=gold) == expected


def test_regex_can_compare_its_group_with_the_gold():
    reward = rewards.regex(r"A: (\w+)", column="answer", ignore_case=True)
    assert [one(reward, text, answer="Yes") for text in ("so a: YES", "A: no", "yes")] == [1, 0, 0]
    assert one(rewards.regex(r"\d+", fullmatch=True), "12 a") == 0


def test_a_pattern_that_fails_only_for_want_of_dotall_is_flagged():
    with pytest.warns(UserWarning, match="dotall"):
        assert one(rewards.regex("<t>.*</t>"), "<t>a\nb</t>") == 0
    assert one(rewards.regex("<t>.*</t>", dotall=True), "<t>a\nb</t>") == 1


@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        ("", "<think>a\nb\nc</think>\n<answer>4</answer>\n", 1),
        ("", "<reasoning>a</reasoning><answer>4</answer>", 1),
        ("assistant: <think>\n", "a</think>4", 1),
        ("assistant: ", "a</think>4", 0),
        ("Use <answer> tags.", "<think>a</think>4", 0.5),
        ("", "<think>a</think><answer>4", 0.75),
        ("", "<answer>4</answer>", 0.5),
        ("", "<think>a", 0.25),
        ("", "<think></think><answer></answer>", 0.5),
        ("", "<think>a</think><answer>4</answer>" + "x" * 50, 0.9),
        ("", "<think>a</think><answer>4</answer>" * 2, 0),
        ("", "<answer>4</answer><think>a</think>", pytest.approx(0.5 * (1 - 16 * 0.002))),
        ("", "", 0),
    ],
)
def test_format_gives_credit_per_tag(prompt, completion, expected):
    assert one(rewards.format(), completion, prompt) == expected


def test_format_sees_a_tag_that_the_chat_template_opened(settings):
    def closed(completions, prompt_texts):
        return rewards.format()(["a</think>4"] * len(completions), prompt_texts=prompt_texts)

    data = {"chat_template": "{{ messages[0].content }}<think>"}
    assert umbel.train(settings, data=data, rewards=[closed]).metrics[0]["reward"] == 1


@pytest.mark.parametrize(
    ("completion", "sixths"),
    [
        ('{"b": {"c": [true]}, "a": 1}', 6),
        ('```json\n{"a": 1.0, "b": {"c": [true]}}\n```', 6),
        ('{"a": 1, "b": {"c": [1]}}', 4),
        ('{"a": "1", "b": {"c": [true]}}', 3),
        ('{"a": 1, "b": {"c": [true]}, "x": 0, "y": 0}', 4),
        ('{"a": 2, "a": 1}', 0),
        ('{"a": NaN}', 0),
        ('Sure! {"a": 1}', 0),
        ("{}", 0),
        ("[" * 10**5, 0),
    ],
    ids=lambda value: str(value)[:30],
)
def test_json_gives_credit_for_parsing_schema_and_fields(completion, sixths):
    reward = rewards.json(schema={"properties": {"a": {"type": "integer"}}, "required": ["a"]})
    for gold in ({"a": 1, "b": {"c": [True]}}, '{"a": 1, "b": {"c": [true]}}'):
        assert one(reward, completion, answer=gold) == pytest.approx(sixths / 6)


def test_json_without_gold_only_parses_and_refuses_a_bad_schema():
    assert one(rewards.json(column=""), "[1]") == 1
    with pytest.raises(InputError, match="not a JSON Schema"):
        rewards.json(schema={"type": "thing"})


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("He walks to the park, doesn't he?", 1),
        ("He walked to the park , does n't he ?", 1),
        ("He walk to the parks, doesn't he?", 0),
        ("He walks to a park, doesn't he?", 2 / 3),
        ("He walk to the park, doesn't he?", 0),
        ("", 0),
    ],
)
def test_edit_f1_keeps_positions_and_takes_the_nearest_reference(completion, expected):
    source = "He walk to the park , does n't he ?"
    answer = [source.replace("walk", verb) for verb in ("walks", "walked")]
    assert one(rewards.edit_f1(), completion, source=source, answer=answer) == expected


def rule(strings, condition="any of them"):
    return f'rule r : tag {{ meta: a = "}}" strings: {strings} condition: {condition} /* }} */ }}'


BRACES = rule(r'$a = { 4D 5A ?? [2-4] ( 01 | 02 ) } $b = /ab{2,3}\}\/c/ $c = "x\"}" wide')


def test_a_rule_is_extracted_whole_whatever_braces_it_holds():
    assert first_rule(f"A good rule is this:\n```yara\n{BRACES}\n```\nDone }}") == BRACES


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        (rule('$a = "evil" $b = "wicked"'), 1),
        (rule('$a = "evil"'), 0.3 + 0.7 / 2),
        (rule('$a = "evil" $b = "wicked" $c = "file"'), 0.3),
        (rule('$a = "other"'), 0.3),
        (rule('$a = "evil"', "$nothing"), 0.1),
        ("rule r { condition: true }", 0.2 + 0.1 / 3),
        ("no rule here", 0),
    ],
)
def test_yara_pays_for_telling_the_rows_samples_apart(completion, expected):
    samples = {"positives": ["an evil file", "a wicked file"], "negatives": ["a good file"]}
    assert one(rewards.yara(), completion, **samples) == pytest.approx(expected)


def test_without_samples_yara_asks_for_what_the_references_strings_find():
    assert one(rewards.yara(), BRACES, answer=BRACES) == 1
    assert 0.3 < one(rewards.yara(), rule("$z = /ab+}/"), answer=BRACES) < 1


def test_length_is_full_within_bounds_and_falls_outside():
    reward = rewards.length(min=2, max=3, ramp=2, unit="words")
    assert [one(reward, "a " * n) for n in range(7)] == [0, 0.5, 1, 1, 0.5, 0, 0]
    assert one(rewards.length(max=4), "a", completion_ids=[0] * 5) == 0.75


def test_repetition_is_the_share_of_new_runs():
    texts = ["a b c d", "a b a b a", "a", ""]
    assert rewards.repetition(n=2)(texts) == [1, 0.5, 1, 0]


def test_diversity_looks_only_within_the_group():
    scores = rewards.diversity(n=1)(["a b", "a b", "c", "c", ""], prompts=list("xxxyy"))
    assert scores == [0.5, 0.5, 1, 1, 0]


@pytest.fixture
def classifier():
    config = make_model(num_labels=2, id2label={0: "bad", 1: "good"}).config
    config.max_position_embeddings = 64
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained("classifier")
    make_tokenizer().save_pretrained("classifier")
    return model


def test_a_reward_model_scores_as_its_own_forward_pass_does(classifier):
    def logits(text):
        return classifier(**make_tokenizer()(text, return_tensors="pt")).logits[0].detach()

    texts = ["yes", "a longer answer"]
    reward = rewards.reward_model("classifier", label="good", dtype="float32")
    expected = [logits(f"Q: {text}")[1].item() for text in texts]
    assert reward(texts, prompts=["Q: "] * 2) == pytest.approx(expected, abs=1e-5)
    assert reward(["<think>no</think>yes"], prompts=["Q: "]) == pytest.approx(
        expected[:1], abs=1e-5
    )
    chatty = rewards.reward_model(classifier, make_tokenizer(CHAT_TEMPLATE), 0, probability=True)
    expected = torch.softmax(logits("user: Q</s>assistant: yes</s>"), 0)[0].item()
    assert one(chatty, "yes", "Q") == pytest.approx(expected, abs=1e-5)
    with pytest.warns(UserWarning, match="over its 64 tokens"):
        one(reward, "x" * 100)


def test_a_reward_model_is_refused_if_its_head_would_be_random(model_folder, classifier):
    with pytest.raises(InputError, match="would be random"):
        rewards.reward_model(model_folder)
    with pytest.raises(InputError, match="Did you mean 'good'"):
        rewards.reward_model("classifier", label="Good")


def test_a_run_trains_against_a_reward_model(settings, classifier):
    entry = {"use": "reward_model", "options": {"model": "classifier", "label": 1}}
    assert umbel.train(settings, rewards=[entry]).metrics[0]["grad_norm"] > 0
