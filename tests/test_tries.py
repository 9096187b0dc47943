"""Completions that begin alike are computed once, in the update and in sampling."""

import random
from concurrent.futures import Future
from dataclasses import replace

import pytest

from tests.conftest import PRESETS
from tests.test_activation_reuse import gradient_and_share
from tests.test_episode_engines import (
    DELTA,
    FROM_ZERO,
    assert_same_episodes,
    by_builtin,
    by_reference,
    completions_of,
    model_named,
    plain_gradient,
    policy_of,
    settings_of,
)
from tests.test_gradients import assert_same_gradient, obvious_gradient, samples_of, umbel_gradient
from tests.test_sampling import PROMPTS
from tests.tiny import make_model, make_policy, make_prompt, make_scored_group
from umbel.config.objective import ObjectiveConfig
from umbel.groups import ScoredGroup
from umbel.model.packing import as_trees
from umbel.model.plan import ExecutionPlan
from umbel.model.trie import trie_nodes, trie_tokens
from umbel.sampling.engine import Request, Turn
from umbel.sampling.shapes import DecodeShapes

COLD = {"temperature": 0.25}


def branching(draw, count, longest=14):
    """Each goes on from a part of an earlier one. Some are equal, and some are another's prefix."""
    found = [tuple(draw.choices(range(3, 9), k=longest))]
    while len(found) < count:
        kept = (earlier := draw.choice(found))[: draw.randint(1, 2 * len(earlier))]
        found.append((kept + tuple(draw.choices(range(3, 9), k=draw.choice([0, 1, 6]))))[:longest])
    return draw.sample(found, count)


def prefixes(sequences):
    return {each[:end] for each in sequences for end in range(1, len(each) + 1)}


def random_groups(seed):
    """With a mask that differs among completions, even on the tokens that they share."""
    draw, groups = random.Random(seed), []
    for prompt in PROMPTS[:2]:
        group = make_scored_group(prompt, branching(draw, 3), [draw.random() for _ in range(3)])
        masked = (
            replace(each, trained_mask=(*(draw.random() < 0.8 for _ in each.ids[1:]), True))
            for each in group.completions
        )
        groups.append(replace(group, completions=tuple(masked)))
    return groups


@pytest.mark.parametrize("fewest_saved", [None, 1, 5, 100])
def test_each_sequences_nodes_spell_it_out(fewest_saved):
    for draw in map(random.Random, range(200)):
        sequences = [each[: draw.randint(0, 30)] for each in branching(draw, draw.randint(1, 9))]
        spelled = [()] * len(sequences)
        for members, first, end in trie_nodes(sequences, fewest_saved):
            assert first < end and {len(spelled[each]) for each in members} == {first}
            for each in members:
                spelled[each] += sequences[members[0]][first:end]
        assert spelled == sequences
        most = sum(map(len, sequences if fewest_saved is None else set(sequences)))
        least = most if fewest_saved in (None, 100) else len(prefixes(sequences))
        tokens = trie_tokens(sequences, fewest_saved)
        assert tokens == least if fewest_saved != 5 else least <= tokens <= most


def test_a_micro_batch_holds_each_prefix_once_and_keeps_to_its_budget():
    for draw in map(random.Random, range(50)):
        group = make_scored_group(PROMPTS[0], branching(draw, 8), [0.0] * 8)
        samples, budget = samples_of([group]), draw.randint(25, 60)
        micro_batches = list(as_trees(samples, budget, 1))
        assert sorted(s.index for each in micro_batches for s in each.samples) == list(range(8))
        for each in micro_batches:
            read = prefixes(s.prompt_ids + s.leaf_ids for s in each.samples)
            assert each.computed_tokens == len(read) <= budget
            assert len(each.sources) == len(prefixes(s.completion_ids for s in each.samples))


@pytest.mark.parametrize("name", ["llama", "gemma3-window", DELTA, FROM_ZERO])
@pytest.mark.usefixtures("either_kernels")
def test_the_gradient_on_random_tries_is_the_plain_one_under_every_objective(name, monkeypatch):
    model = model_named(name)
    policy = policy_of(model, episodes=False)[0]
    for seed, algorithm in enumerate(PRESETS):
        monkeypatch.setattr(ExecutionPlan, "fewest_saved_tokens", 1 + seed % 2 * 3)
        keys = {"length_normalize": True} if algorithm == "listwise" else {}
        objective = ObjectiveConfig(algorithm=algorithm, entropy_bonus=seed % 3 / 10, **keys)
        groups = random_groups(seed)
        expected = plain_gradient(model, groups, algorithm, objective.entropy_bonus)
        found = umbel_gradient(policy, groups, objective, pack_tokens=(30, 1000)[seed > 1])
        assert_same_gradient(found, expected)


class Echo:
    """It answers alike to turns that are alike."""

    first_turn = Turn((), 3)

    def __init__(self):
        self._turns = 0

    def reply(self, ids, ending):
        self._turns, future = self._turns + 1, Future()
        future.set_result(Turn(ids[:1] * (ids[-1] % 4), 3) if self._turns < 4 else None)
        return future


def requests_of(episodes, count=6):
    def own():
        return tuple(Echo() for _ in range(count * episodes))

    return [
        Request(make_prompt(ids), count, (0, n), greedy=2, trains=True, episodes=own())
        for n, ids in enumerate(PROMPTS[:2])
    ]


@pytest.mark.parametrize("name", ["llama", "gemma3-window", "gemma4-shared-keys", DELTA])
@pytest.mark.parametrize("episodes", [False, True])
def test_rows_that_are_shared_draw_what_each_would_alone(name, episodes):
    model, counts = model_named(name), []
    expected = by_reference(model, requests_of(episodes), **COLD)
    policy = policy_of(model, off=["speculation"])[0]
    policy.layers[0].register_forward_pre_hook(lambda _, args: counts.append(args[0].shape[:2]))
    for rows in (5, 64):
        counts.clear()
        shapes = DecodeShapes(rows, 1, None, most_page_tokens=2)
        assert_same_episodes(by_builtin(policy, requests_of(episodes), shapes, **COLD), expected)
    computed = sum(a * b for a, b in counts) - (len(PROMPTS[0]) - 1)
    assert computed < 0.85 * sum(len(each.ids) for each in completions_of(expected))
    if not episodes:  # a row for each prompt's last token, and one for each distinct prefix
        assert computed == sum(
            1 + len(prefixes(c.ids[:-1] for c in g.completions)) for g in expected
        )


@pytest.mark.parametrize("episodes", [False, True])
@pytest.mark.parametrize("room", [0.8, 0.3])
def test_activation_reuse_stores_a_shared_token_once(episodes, room):
    model, scores = model_named("llama"), (0.0, 1.0, 0.3, 0.1, 0.8, 0.5)
    expected = by_reference(model, requests_of(episodes), **COLD)
    policy, engine = policy_of(model, reuse_bytes=1)
    every = sum(len(each.ids) for each in completions_of(expected))
    policy.speedups.most_precomputed_tokens = len(PROMPTS[0]) + room * every
    with policy.computing():
        sampled = engine.sample(requests_of(episodes), settings_of(**COLD))
    groups = [ScoredGroup(g.prompt, g.completions, scores, scores, {}) for g in sampled]
    found, share = gradient_and_share(policy, groups)
    assert share == 1 if room == 0.8 else 0 < share < 1
    assert_same_gradient(found, obvious_gradient(model, groups))


def test_switched_off_nothing_is_shared_beyond_the_prompt():
    samples = samples_of([make_scored_group(PROMPTS[1], [(5, 6, 7, 8)] * 3, [0.0] * 3)])
    for off, copies in (((), 1), (["shared_completions"], 3)):
        (micro_batch,) = make_policy(make_model(), off=off)[0].micro_batches(samples, 100)
        assert micro_batch.computed_tokens == len(PROMPTS[1]) + 3 * copies
