"""Several vLLM servers share a step's groups, and one that dies loses no step."""

from contextlib import ExitStack

import pytest

import umbel
from tests.fake_vllm import FakeVllm
from tests.ranks import Game
from tests.test_resume import assert_same_run
from tests.test_vllm import served
from umbel import InputError
from umbel.errors import TrainingError

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def servers(settings):
    with ExitStack() as stack:
        yield [stack.enter_context(FakeVllm(settings["model"])) for _ in range(2)]


@pytest.fixture
def keys(settings, servers):
    return served(settings, servers[0], url=[each.url for each in servers], wait_seconds=1)


def sampled_by(server):
    return [body for route, body in server.calls if route == "/v1/completions" and "stop" in body]


def test_all_turns_of_a_group_go_to_one_server_and_the_run_is_that_of_one(keys, servers):
    keys |= {"environment": {"use": Game, "max_turns": 2, "max_turn_tokens": 2}, "steps": 1}
    keys["sampling"]["max_tokens"] = 40
    run = umbel.train(keys)
    prompts = [{tuple(body["prompt"][:14]) for body in sampled_by(each)} for each in servers]
    assert [*map(len, prompts)] == [1, 1] and prompts[0] != prompts[1]
    assert min(len(sampled_by(each)) for each in servers) > 4
    assert_same_run(run, umbel.train(keys, vllm={"url": servers[0].url}, output="one"))


@pytest.mark.parametrize(("lora", "lag"), [(False, 0), (True, 1)])
def test_a_server_that_dies_changes_nothing_and_is_taken_back(keys, servers, lora, lag, capsys):
    class Outage(umbel.Listener):
        def on_record(self, record):
            servers[1].restart()
            servers[1].faults = {"down"} if record.step == 1 else set()
            servers[1].calls.clear() if record.step == 2 else None

    keys |= {"steps": 4, "lora": lora}
    keys["sampling"]["lag"] = lag
    unbroken = umbel.train(keys, output="unbroken")
    assert_same_run(umbel.train(keys, listeners=[Outage()]), unbroken)
    printed = capsys.readouterr().out
    assert f"{servers[1].url} went away" in printed and f"{servers[1].url} is back" in printed
    assert sampled_by(servers[1])


def test_one_that_dies_in_the_middle_of_a_step_leaves_its_groups_to_the_other(keys, servers):
    def dying(route, body):
        servers[1].faults |= {"down"} if "stop" in (body or ()) else set()
        return (500, {}) if servers[1].faults else answer(route, body)

    unbroken, answer = umbel.train(keys, output="unbroken"), servers[1].answer
    servers[1].answer = dying
    assert_same_run(umbel.train(keys), unbroken)
    assert servers[1].faults


def test_when_all_are_lost_the_run_stops_with_its_last_step_saved(keys, servers):
    class Outage(umbel.Listener):
        def on_record(self, record):
            for each in servers:
                each.faults = {"down"}

    with pytest.raises(TrainingError, match="All the vLLM servers"):
        umbel.train(keys, listeners=[Outage()])
    assert (umbel.Run("run").path / "checkpoints" / "step-1").exists()


def test_each_servers_weights_are_checked_and_each_is_named_once(keys, servers):
    servers[1].faults = {"stale"}
    with pytest.raises(TrainingError, match=f"{servers[1].url} does not sample|from old ones"):
        umbel.train(keys, steps=4)
    with pytest.raises(InputError, match="Name each server once"):
        umbel.train(keys, vllm={"url": [servers[0].url, f"{servers[0].url}/v1"]})
