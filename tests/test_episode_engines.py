"""Episodes in the engines and in the update, against the plain computation on whole sequences."""

import random
import statistics
import threading
from concurrent.futures import Future
from dataclasses import replace
from functools import cache

import pytest
import torch

from tests.conftest import PRESETS
from tests.pretend import pretending
from tests.test_activation_reuse import gradient_and_share
from tests.test_decoder import FILTERS, SMALL
from tests.test_gradients import assert_same_gradient, obvious_gradient, umbel_gradient
from tests.test_hybrid import DELTA, FROM_ZERO, STATE_SPACE, hybrid
from tests.test_sampling import LONG_ROOTED, PROMPTS, ids_of
from tests.tiny import make_model, make_policy, make_prompt, make_tokenizer
from umbel.config.objective import ObjectiveConfig
from umbel.config.schema import SamplingConfig
from umbel.groups import ScoredGroup
from umbel.model.attention import tree
from umbel.model.comparison import own_logprobs
from umbel.model.packing import Sample
from umbel.model.plan import ExecutionPlan
from umbel.sampling import builtin, observations, scheduler
from umbel.sampling.builtin import BuiltinEngine
from umbel.sampling.decoder import Decoder
from umbel.sampling.engine import Request, Turn
from umbel.sampling.episodes import ScriptedEpisode
from umbel.sampling.plain import PlainEngine
from umbel.sampling.shapes import DecodeShapes
from umbel.sampling.turn_by_turn import TurnByTurn

MAX_TOKENS, ENDS = 30, range(100, 140)
ON_A_CPU = DecodeShapes(4, 1, None, most_page_tokens=4)
SOME = [PROMPTS[0], PROMPTS[1], PROMPTS[3]]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class Game:
    """What it answers depends on all that the model has written. An observation may be empty."""

    def __init__(self, seed, delay_seconds=lambda: 0):
        self._seed, self._delay_seconds = seed, delay_seconds
        self.replies, self.first_turn = [], self._turn(random.Random(seed), [0, 0, 1, 4])
        self.turns = [self.first_turn]

    def reply(self, ids, ending):
        self.replies.append(ids)
        draw, future = random.Random(repr((self._seed, self.replies))), Future()
        turn = self._turn(draw, [0, 1, 2, 5, 9])
        used = sum(map(len, self.replies)) + sum(len(t.observation_ids) for t in self.turns[1:])
        if draw.random() < 0.15 or used + len(turn.observation_ids) + turn.max_tokens > MAX_TOKENS:
            turn = None
        self.turns += [turn] if turn else []
        if seconds := self._delay_seconds():
            threading.Timer(seconds, future.set_result, [turn]).start()
        else:
            future.set_result(turn)
        return future

    def _turn(self, draw, lengths):
        return Turn(tuple(draw.choices(range(3, 259), k=draw.choice(lengths))), draw.randint(1, 6))


def requests_for(prompts=SOME, count=3, trains=False, **keys):
    games = [tuple(Game(10 * n + i, **keys) for i in range(count)) for n in range(len(prompts))]
    return [
        Request(make_prompt(ids), count, (0, n), greedy=1, trains=trains, episodes=games[n])
        for n, ids in enumerate(prompts)
    ]


def settings_of(**keys):
    return SamplingConfig(**{"max_tokens": MAX_TOKENS} | keys)


def model_named(name):
    model = hybrid(name) if name in (DELTA, STATE_SPACE, FROM_ZERO) else make_model(name)
    model.generation_config.eos_token_id = list(ENDS)
    return model


def policy_of(model, **options):
    policy, path = make_policy(model, **{"episodes": True, "warn": pytest.fail} | options)
    assert not [each for each in policy.plan.omissions if each.kind == "failed"], path.summary
    return policy, path.engine


def by_reference(model, requests, **keys):
    plan = ExecutionPlan(pads_prompts=model.config.model_type != "llama4_text")
    plain = PlainEngine(model, make_tokenizer(), {1, *ENDS}, 64, plan)
    return TurnByTurn(plain).sample(requests, settings_of(**keys))


def by_builtin(policy, requests, shapes=ON_A_CPU, ends=(1, *ENDS), **keys):
    assert policy.plan.episode_cache
    with policy.computing():
        engine = BuiltinEngine(policy, make_tokenizer(), ends, shapes)
        return engine.sample(requests, settings_of(**keys))


@cache
def expected_of(name, rooted=False):
    return by_reference(model_named(name), requests_for(LONG_ROOTED if rooted else SOME))


def completions_of(groups):
    return [each for group in groups for each in group.completions]


def assert_same_episodes(found, expected):
    assert ids_of(found) == ids_of(expected)
    for ours, theirs in zip(completions_of(found), completions_of(expected), strict=True):
        assert (ours.trained_mask, ours.ending) == (theirs.trained_mask, theirs.ending)
        assert ours.sampler_logprobs == pytest.approx(theirs.sampler_logprobs, abs=1e-4)
        assert ours.entropy == pytest.approx(theirs.entropy, abs=1e-4)


def assert_logprobs_are_the_models_own(model, groups, tolerance=1e-4):
    for group in groups:
        for each in group.completions:
            own = own_logprobs(model, [Sample(0, 0, group.prompt.ids, each.ids)], 1.0)
            expected = (own * torch.tensor(each.trained_mask)).tolist()
            assert each.sampler_logprobs == pytest.approx(expected, abs=tolerance)


def assert_each_turn_was_answered_once(requests, groups):
    games = [game for request in requests for game in request.episodes]
    assert max(len(game.turns) for game in games) > 3
    for game, completion in zip(games, completions_of(groups), strict=True):
        pairs = list(zip((turn.observation_ids for turn in game.turns), game.replies, strict=True))
        assert completion.ids == tuple(i for read, written in pairs for i in read + written)
        mask = [m for read, written in pairs for m in [False] * len(read) + [True] * len(written)]
        assert completion.trained_mask == tuple(mask)


def test_the_reference_joins_turns_and_observations_with_the_models_own_logprobs():
    model, requests = model_named("llama"), requests_for()
    groups = by_reference(model, requests)
    assert_each_turn_was_answered_once(requests, groups)
    assert_logprobs_are_the_models_own(model, groups)


@pytest.mark.parametrize("fast", [False, True])
def test_the_nth_sampled_token_takes_the_nth_random_number_and_single_turns_may_join(fast):
    model = make_model()
    model.generation_config.eos_token_id = model.config.eos_token_id = None
    whole = Request(make_prompt(), 2, (3,))
    cut = replace(whole, episodes=tuple(ScriptedEpisode([Turn((), 2)] * 3) for _ in range(2)))
    found = ids_of(policy_of(model, fast=fast)[1].sample([cut, whole], settings_of(max_tokens=6)))
    assert found[0] == found[1]
    assert [len(ids) for ids in set(found[0])] == [6, 6]


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "llama4-chunks",
        DELTA,
        *map(slow, ["gpt2", "gemma2", "gemma4-shared-keys", "gpt-oss-sinks"]),
    ],
)
@pytest.mark.usefixtures("either_kernels")
def test_kept_episodes_equal_the_reference(name):
    found = by_builtin(policy_of(model_named(name))[0], requests_for())
    assert_same_episodes(found, expected_of(name))


@pytest.mark.parametrize(
    "name", ["phi3-longrope", *map(slow, ["mamba", "lfm2-hybrid", STATE_SPACE]), FROM_ZERO]
)
def test_so_do_those_that_cross_a_rope_threshold_or_have_other_recurrences(name):
    policy, engine = policy_of(model_named(name), rows=4)
    assert policy.plan.episode_cache == policy.plan.prefills_a_root
    assert_same_episodes(engine.sample(requests_for(), settings_of()), expected_of(name))


@pytest.mark.parametrize("name", [slow("llama"), "gemma3-window"])
@pytest.mark.usefixtures("either_kernels")
def test_no_size_of_page_pass_or_batch_changes_an_episode(name, monkeypatch):
    policy = policy_of(model_named(name))[0]
    for seed in range(4):
        draw, rooted = random.Random(seed), bool(seed % 2)
        sizes = [draw.choice(each) for each in ([1, 3, 64], [1, 2, 7], [None, 4], [1, 4, 256])]
        monkeypatch.setattr(builtin, "_PREFILL_TOKENS", draw.choice([3, 12, 4096]))
        monkeypatch.setattr(scheduler, "_PATIENCE_STEPS", draw.choice([0, 2]))
        requests = requests_for(LONG_ROOTED if rooted else SOME)
        found = by_builtin(policy, requests, DecodeShapes(*sizes))
        assert_same_episodes(found, expected_of(name, rooted))


def test_filters_see_the_observations_and_a_stop_string_only_its_own_turn():
    model, keys = model_named("llama"), FILTERS | {"stop": list("abcdefghij")}
    found = by_builtin(policy_of(model)[0], requests_for(), **keys)
    assert_same_episodes(found, by_reference(model, requests_for(), **keys))
    read = tuple(make_tokenizer()("a", add_special_tokens=False)["input_ids"])
    request = Request(make_prompt(), 1, (0,), episodes=(ScriptedEpisode([Turn(read, 3)]),))
    (group,) = by_builtin(policy_of(model)[0], [request], ends=(), stop=["a"])
    assert len(group.completions[0].ids) == 4


@pytest.mark.parametrize(
    ("kind", "name"), [slow("cuda", "gemma3-window"), slow("mps", "gemma3-window"), ("cuda", DELTA)]
)
def test_a_pretend_gpu_writes_the_references_episodes(kind, name, monkeypatch):
    monkeypatch.setattr(tree, "_TILE_TOKENS", 16)
    model, expected = model_named(name), expected_of(name)
    with pretending(kind) as gpu:
        policy = policy_of(model.to(kind))[0]
        gpu.replays = 0
        found = by_builtin(policy, requests_for(), SMALL)
        assert bool(gpu.replays) == (kind == "cuda")
    assert_same_episodes(found, expected)


def test_the_flash_kernels_read_an_episodes_past():
    model, exact = (make_model("gemma3-window", dtype) for dtype in (torch.float16, torch.float32))
    exact.load_state_dict(model.state_dict())
    with pretending("cuda", (9, 0)):
        policy = policy_of(model.cuda())[0]
        assert policy.plan.flash_decoding and policy.plan.cuda_graphs
        found = by_builtin(policy, requests_for(LONG_ROOTED, count=2), SMALL)
    assert_logprobs_are_the_models_own(exact, found, 0.05)


@pytest.mark.parametrize(("name", "rows"), [("llama", 1), ("gemma3-window", 4), (DELTA, 64)])
def test_no_token_is_computed_twice(name, rows):
    model, counts = model_named(name), []
    policy, engine = policy_of(model, rows=rows, off=["shared_rows"])
    policy.layers[0].register_forward_pre_hook(lambda _, args: counts.append(args[0].shape[:2]))
    groups = engine.sample(requests_for(), settings_of())
    root = len(PROMPTS[1]) - 1
    prompts = root + sum(len(ids) - 1 - root for ids in SOME)
    # An episode reads its prompt's last token, and not its own last one.
    assert sum(a * b for a, b in counts) == prompts + sum(
        len(c.ids) for c in completions_of(groups)
    )


def test_observations_are_prefilled_together():
    policy, passes = policy_of(make_model(), off=["shared_rows"])[0], []
    episodes = tuple(ScriptedEpisode([Turn((), 2), Turn((7,) * 5, 1)]) for _ in range(4))
    policy.layers[0].register_forward_pre_hook(lambda _, args: passes.append(args[0].shape[:2]))
    by_builtin(policy, [Request(make_prompt(), 4, (0,), episodes=episodes)], ends=())
    assert passes == [(1, 2), (4, 1), (4, 1), (1, 20), (4, 1)]


def test_others_decode_while_a_tool_runs():
    """The first episode's tool answers only once the second has written ten tokens more."""
    late, answered = ScriptedEpisode([Turn((), 1), Turn((7,), 1)]), []
    quick, future = ScriptedEpisode([Turn((), 11)]), Future()
    reply, quick_reply = late.reply, quick.reply
    late.reply = lambda *turn: reply(*turn) if future.done() else future
    quick.reply = lambda *turn: future.set_result(reply(*turn).result()) or quick_reply(*turn)
    future.result = lambda: answered.append(future.done()) or Future.result(future, timeout=0)
    request = Request(make_prompt(), 2, (0,), episodes=(late, quick))
    (group,) = by_builtin(policy_of(make_model())[0], [request], ends=())
    assert ([len(each.ids) for each in group.completions], answered) == ([3, 11], [True])


def test_how_long_tools_take_changes_no_bit(monkeypatch):
    monkeypatch.setattr(scheduler, "_PATIENCE_STEPS", 1)
    policy, draw = policy_of(model_named("llama"))[0], random.Random(0)
    delayed = requests_for(delay_seconds=lambda: draw.choice([0, 0.005, 0.03]))
    assert by_builtin(policy, delayed) == by_builtin(policy, requests_for())


@pytest.mark.parametrize("name", ["gemma3-window", DELTA])
def test_running_out_of_memory_repeats_no_call_and_changes_no_episode(name, monkeypatch):
    decode, calls, warnings = Decoder.decode, [], []
    engine, requests = policy_of(model_named(name), warn=warnings.append)[1], requests_for()

    def failing(*args):
        calls.append(1)
        if len(calls) in (8, 16):
            raise MemoryError
        return decode(*args)

    monkeypatch.setattr(Decoder, "decode", failing)
    groups = engine.sample(requests, settings_of())
    assert len(warnings) == 2
    assert_each_turn_was_answered_once(requests, groups)
    assert_same_episodes(groups, expected_of(name))


def test_episodes_that_end_at_the_models_last_position_do_not_pass_it():
    model = make_model("gpt2", n_positions=16)
    scripts = [Turn((), 1), Turn((7,) * 10, 2)], [Turn((), 1), Turn((7,), 11)]
    request = Request(make_prompt(), 2, (0,), episodes=tuple(map(ScriptedEpisode, scripts)))
    plain = PlainEngine(model, make_tokenizer(), (), 64, ExecutionPlan())
    groups = TurnByTurn(plain).sample([request], settings_of(max_tokens=13))
    assert [len(each.ids) for each in groups[0].completions] == [13, 13]
    assert_logprobs_are_the_models_own(model, groups)


def test_a_fault_in_reading_observations_is_met_at_start_up(monkeypatch):
    monkeypatch.setattr(observations._ObservationAttention, "_past_spans", lambda *_: ())
    monkeypatch.setattr(observations._ObservationAttention, "_reading", lambda *_: None)
    _, path = make_policy(model_named("llama"), episodes=True)
    assert "without episode_cache, as sampling differs" in path.summary
    assert_same_episodes(path.engine.sample(requests_for(), settings_of()), expected_of("llama"))


def scored(groups):
    scores = 0.0, 1.0, 0.3
    return [ScoredGroup(group.prompt, group.completions, scores, scores, {}) for group in groups]


@pytest.mark.parametrize(
    ("name", "tokens"), [("llama", 1e6), ("llama", 90), ("gemma3-window", 1e6), (DELTA, 1e6)]
)
def test_the_update_reuses_an_episodes_forward_pass(name, tokens):
    model = model_named(name)
    policy, engine = policy_of(model, rows=4, reuse_bytes=1)
    policy.speedups.most_precomputed_tokens = tokens
    groups = scored(engine.sample(requests_for(trains=True), settings_of()))
    found, share = gradient_and_share(policy, groups)
    assert share == 1 if tokens > 1000 else 0 < share < 1
    assert_same_gradient(found, obvious_gradient(model, groups))


def plain_gradient(model, groups, algorithm, bonus):
    """Each preset's loss at a ratio of 1, from its paper, on each episode's sampled tokens."""
    model.zero_grad()
    episodes = completions_of(groups)
    tokens, loss = sum(sum(each.trained_mask) for each in episodes), 0
    for group in groups:
        rows, scores = [], torch.tensor(group.scores)
        for each in group.completions:
            ids = torch.tensor(group.prompt.ids + each.ids)
            every = model(ids[None]).logits[0, len(group.prompt.ids) - 1 : -1].log_softmax(-1)
            mask = torch.tensor(each.trained_mask)
            rows.append(every.gather(1, ids[-len(each.ids) :, None])[mask, 0])
            loss += bonus * (every.exp() * every)[mask].sum() / tokens
        if algorithm == "listwise":
            policy = torch.stack([row.mean() for row in rows]).log_softmax(0)
            loss += (policy.exp() * (policy - scores.log_softmax(0))).sum() / len(groups)
            continue
        scale = {"dr_grpo": 1, "rloo": 2 / 3}.get(algorithm, statistics.stdev(group.scores) + 1e-4)
        for row, advantage in zip(rows, (scores - scores.mean()) / scale, strict=True):
            each = {"dr_grpo": 12, "rloo": 1}.get(algorithm, len(row))
            divisor = tokens if algorithm in ("dapo", "cispo") else each * len(episodes)
            loss -= advantage * row.sum() / divisor
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(
    ("name", "fast", "algorithms"),
    [
        ("llama", True, PRESETS),
        ("llama", False, ["grpo"]),
        ("bloom-alibi", True, ["dapo"]),
        ("gemma3-window", True, PRESETS),
        (DELTA, True, PRESETS),
    ],
)
def test_the_gradient_is_the_plain_one_on_the_sampled_tokens(name, fast, algorithms):
    model, groups = model_named(name), scored(expected_of(name)[:2])
    policy = make_policy(model, fast=fast)[0]
    for number, algorithm in enumerate(algorithms):
        keys = {"length_normalize": True} if algorithm == "listwise" else {}
        objective = ObjectiveConfig(algorithm=algorithm, entropy_bonus=number % 2 / 10, **keys)
        expected = plain_gradient(model, groups, algorithm, objective.entropy_bonus)
        found = umbel_gradient(policy, groups, objective, pack_tokens=60)
        assert_same_gradient(found, expected)


def test_the_head_makes_no_logits_for_observations(monkeypatch):
    policy, groups, rows = make_policy(make_model())[0], scored(expected_of("llama")), []
    logprobs = policy.head.logprobs
    monkeypatch.setattr(policy.head, "logprobs", lambda *a: rows.append(len(a[0])) or logprobs(*a))
    umbel_gradient(policy, groups)
    assert sum(rows) == sum(sum(each.trained_mask) for each in completions_of(groups))
