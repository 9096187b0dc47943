"""What scripts do with TRL's trainer before, during and after `train()`."""

import json
import logging
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import stdev
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
import trl
from accelerate.logging import get_logger
from huggingface_hub import HfApi, ModelCard
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, HfArgumentParser, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

import umbel
from tests.conftest import letter_share
from tests.test_compat_scripts import ROWS, SMALL
from tests.test_resume import final
from umbel import InputError
from umbel.compat import trl as ours
from umbel.compat.trl import GRPOConfig, GRPOTrainer, ModelConfig, ScriptArguments, TrlParser

pytestmark = pytest.mark.filterwarnings("ignore")


def lora(**more):
    return peft.LoraConfig(r=2, target_modules=["v_proj"], task_type="CAUSAL_LM", **more)


@pytest.fixture
def make(model_folder):
    def make(kind=GRPOTrainer, output="run", model=model_folder, given=None, **fields):
        args = GRPOConfig(output, **SMALL | {"max_steps": 2, "logging_steps": 1} | fields)
        return kind(model, letter_share, args, ROWS, **given or {})

    return make


def on(event, action):
    return type("Mine", (TrainerCallback,), {event: lambda self, *_, **given: action(**given)})


def test_every_method_of_trls_trainer_is_either_ours_or_refused_before_the_model_loads():
    names = [
        name
        for name in dir(trl.GRPOTrainer)
        if callable(getattr(trl.GRPOTrainer, name)) and not name.startswith("__")
    ]
    accepted = set()
    for name in names:
        kind = type("Own", (GRPOTrainer,), {name: lambda self: None, "my_helper": print})
        with pytest.raises(InputError) as raised:
            kind("no/such-model", letter_share, args="not a config")
        if f"Own.{name}: umbel never calls it" not in str(raised.value):
            accepted.add(name)
    assert {"create_scheduler", "_get_train_sampler", "get_train_dataloader"}.isdisjoint(accepted)
    assert {name for name in accepted if not hasattr(GRPOTrainer, name)} == {
        "predict",
        "_send_telemetry",
    }


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("lr_scheduler", object(), "set lr_scheduler_type"),
        ("optimizer", object(), "set optim"),
        ("_compute_loss", print, "set loss_type"),
        ("_get_train_sampler", print, "shuffle_dataset=False"),
        ("evaluate", print, "on_evaluate"),
    ],
)
def test_what_is_put_on_a_trainer_object_is_refused_too(make, name, value, advice):
    trainer = make(given={"eval_dataset": ROWS}, eval_strategy="epoch")
    setattr(trainer, name, value)
    with pytest.raises(InputError, match=f"GRPOTrainer.{name}: .*{advice}"):
        trainer.train()
    assert not Path("run").exists()


def test_calling_a_step_that_umbel_lacks_says_so(make):
    trainer = make()
    assert not hasattr(trainer, "create_optimizer")
    with pytest.raises(InputError, match="create_optimizer: umbel's trainer has no such step"):
        trainer.create_optimizer()


def test_overrides_of_log_and_save_model_are_called_where_trl_calls_them(make):
    saved = []

    class Own(GRPOTrainer):
        def log(self, logs, start_time=None):
            self._metrics["train"]["mine"] += [1, 2]
            super().log(logs | {"twice": 2 * logs["reward"]}, start_time)

        def save_model(self, output_dir=None, _internal_call=False):
            saved.append((Path(output_dir).name, _internal_call))

    (trainer := make(Own, save_steps=1)).train()
    history = trainer.state.log_history
    assert [(each["mine"], each["twice"] / 2) for each in history] == [
        (1.5, line["reward"]) for line in umbel.Run("run").metrics
    ]
    assert saved == [("checkpoint-1", True), ("checkpoint-2", True)]


def test_attributes_count_until_the_run_starts_and_a_later_change_stops_it(make):
    def length(completions, **_):
        return list(map(len, completions))

    trainer = make()
    trainer.beta, trainer.reward_weights = 0.5, torch.tensor([1.0, 3.0])
    trainer.reward_funcs.append(length)
    trainer.add_callback(on("on_step_end", lambda **_: setattr(trainer, "beta", 0.1)))
    with pytest.raises(InputError, match=r"trainer\.beta has changed during the run"):
        trainer.train()
    (line,) = umbel.Run("run").metrics
    assert "kl" in line
    assert line["reward"] == pytest.approx(
        line["rewards/letter_share"] + 3 * line["rewards/length"]
    )


def test_a_second_train_goes_on_from_the_first_ones_weights_and_keeps_its_run(make):
    (trainer := make()).train()
    first = final(umbel.Run("run"))
    trainer.temperature, trainer.args.learning_rate = 0.5, 0
    trainer.train()
    torch.testing.assert_close(final(umbel.Run("run/round-2")), first)
    assert len(umbel.Run("run").metrics) == 2
    assert "temperature = 0.5" in Path("run/round-2/config.toml").read_text()


def test_a_callback_reads_the_rate_and_cannot_set_it(make):
    rates = []

    def meddle(optimizer, lr_scheduler, **_):
        rates.append((optimizer.param_groups[0]["lr"], *lr_scheduler.get_last_lr()))
        optimizer.param_groups[0]["lr"] = 1

    with pytest.raises(InputError, match="sets the optimizer's lr"):
        make(given={"callbacks": [on("on_step_end", meddle)]}).train()
    assert rates == [(1e-2, 1e-2)]


def killed_at(step):

    class Killed(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == step:
                raise KeyboardInterrupt

    return {"callbacks": [Killed]}


@pytest.mark.parametrize(
    "left",
    [
        "everything",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("umbel's checkpoints", "no checkpoint")
        ),
    ],
)
def test_a_requeued_job_resumes_from_get_last_checkpoint(make, left):
    fields = {"max_steps": 3, "save_steps": 1, "save_total_limit": 1}
    with pytest.raises(KeyboardInterrupt):
        make(given=killed_at(2), **fields).train()
    assert get_last_checkpoint("run") == str(Path("run/checkpoint-2"))
    lost = {
        "umbel's checkpoints": ["checkpoint-2"],
        "no checkpoint": ["checkpoint-2", "checkpoints", "final"],
    }
    for name in lost.get(left, []):
        Path("run", name).rename(name)
    begun = []
    trainer = make(
        given={"callbacks": [on("on_step_begin", lambda **_: begun.append(1))]}, **fields
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint("run"))
    assert len(begun) == (3 if left == "no checkpoint" else 1)
    assert [each.name for each in Path("run").glob("checkpoint-*")] == ["checkpoint-3"]
    make(output="whole", **fields).train()
    torch.testing.assert_close(final(umbel.Run("run")), final(umbel.Run("whole")), rtol=0, atol=0)
    loaded = AutoModelForCausalLM.from_pretrained("run/checkpoint-3")
    torch.testing.assert_close(loaded.state_dict(), trainer.model.state_dict())


def test_a_checkpoint_named_in_the_arguments_does_not_trouble_the_script_afterwards(make):
    make(max_steps=1).train()
    trainer = make(resume_from_checkpoint="run/checkpoint-1", save_total_limit=1)
    assert trainer.train(trainer.args.resume_from_checkpoint).global_step == 2
    name = "model.norm.weight"
    assert torch.equal(trainer.model.state_dict()[name], final(umbel.Run("run"))[name])


@pytest.mark.slow
def test_evaluate_in_a_callback_sees_the_weights_of_that_step_and_disturbs_nothing(make):
    seen, given = [], {"eval_dataset": ROWS.select([0]), "peft_config": lora()}
    trainer = make(given=given)
    trainer.add_callback(on("on_step_end", lambda **_: seen.append(trainer.evaluate())))
    trainer.train()
    assert seen[0]["eval_entropy"] != seen[1]["eval_entropy"]
    assert seen[1]["eval_entropy"] == pytest.approx(trainer.evaluate()["eval_entropy"])
    make(output="alone", given=given).train()
    torch.testing.assert_close(final(umbel.Run("run")), final(umbel.Run("alone")), rtol=0, atol=0)


def test_a_stream_trains_and_has_a_dataloader(make):
    trainer = make(max_steps=1)
    trainer.train_dataset = ROWS.to_iterable_dataset()
    assert next(iter(trainer.get_train_dataloader())) == [ROWS[0]] * 4 + [ROWS[1]] * 4
    assert trainer.train().global_step == 1


def test_checkpoint_folders_of_others_are_neither_resumed_nor_removed(make):
    Path("run/checkpoint-9").mkdir(parents=True)
    Path("run/checkpoint-9/training_args.bin").touch()
    make().train()
    with pytest.raises(InputError, match="checkpoint-9 is not umbel's newest"):
        make().train(get_last_checkpoint("run"))
    make(max_steps=1, overwrite_output_dir=True).train()
    assert sorted(each.name[-1] for each in Path("run").glob("checkpoint-*")) == ["1", "9"]


def test_after_an_interrupt_the_model_is_the_trained_one(make):
    with pytest.raises(KeyboardInterrupt):
        (trainer := make(given=killed_at(1))).train()
    name = "model.norm.weight"
    assert torch.equal(trainer.model.state_dict()[name], final(umbel.Run("run"))[name])


def test_what_scripts_do_after_training_works(make):
    given = {"eval_dataset": ROWS.select([0, 1]), "peft_config": lora()}
    trainer = make(given=given, eval_strategy="steps", eval_steps=1, save_steps=1)
    metrics = trainer.train().metrics
    assert metrics["train_steps_per_second"] == pytest.approx(2 / metrics["train_runtime"])
    trainer.save_metrics("train", metrics)
    first, last = trainer.state.log_history[1], trainer.state.log_history[-1]
    assert last["train_loss"] == metrics["train_loss"]
    scores = [
        each["rewards"]["letter_share"]
        for group in umbel.Run("run").completions
        if (group["step"], group["split"]) == (1, "train")
        for each in group["completions"]
    ]
    assert first["rewards/letter_share/std"] == pytest.approx(stdev(scores))
    assert first["completions/max_length"] == 4
    trainer.save_metrics("test", evaluated := trainer.evaluate(metric_key_prefix="test"))
    assert math.isnan(evaluated["test_loss"])
    assert json.loads(Path("run/all_results.json").read_text()).keys() > {"test_reward", "epoch"}
    trainer.save_state()
    state = transformers.TrainerState.load_from_json("run/trainer_state.json")
    peft.AutoPeftModelForCausalLM.from_pretrained(state.best_model_checkpoint)
    get_logger(__name__).info("accelerate's loggers raise if it has no state")
    trainer.args.distributed_state.wait_for_everyone()
    trainer.create_model_card(dataset_name="some/rows", tags="mine")
    card = ModelCard.load("run/README.md")
    assert (card.data.tags[-1], card.data.datasets) == ("mine", ["some/rows"])
    assert "letter_share" in card.text
    trainer.model = trainer.accelerator.unwrap_model(trainer.model).merge_and_unload()
    trainer.save_model("merged")
    assert not any("lora" in name for name in load_file("merged/model.safetensors"))
    del trainer.model
    trainer.end()


def test_save_model_writes_the_model_as_it_is_at_that_moment(make, model_folder):
    trainer = make(max_steps=1, save_strategy="no")
    trainer.add_callback(on("on_step_begin", lambda **_: trainer.save_model("before")))
    trainer.train()
    trainer.model.generation_config.eos_token_id = 7
    trainer.processing_class.chat_template = "changed"
    trainer.save_model("after")
    trainer._save_checkpoint(trainer.model, trial=None)
    assert Path("run/checkpoint-1/model.safetensors").exists()
    torch.testing.assert_close(
        load_file("before/model.safetensors"), load_file(f"{model_folder}/model.safetensors")
    )
    make(model=AutoModelForCausalLM.from_pretrained(model_folder)).save_model("untrained")
    torch.testing.assert_close(
        load_file("untrained/model.safetensors"), load_file("before/model.safetensors")
    )
    assert transformers.GenerationConfig.from_pretrained("after").eos_token_id == 7
    assert Path("after/chat_template.jinja").read_text() == "changed"


def test_a_push_that_cannot_succeed_is_refused_before_training(make, monkeypatch):
    pushed = []

    def create_repo(self, name, **_):
        if self.token != "secret":
            raise OSError("401 Unauthorized")
        return SimpleNamespace(repo_id=name)

    def upload_folder(self, repo_id, folder_path, commit_message, **_):
        tags = ModelCard.load(Path(folder_path, "README.md")).data.tags
        pushed.append(
            (repo_id, commit_message, tags[-1], Path(folder_path, "config.json").exists())
        )

    monkeypatch.setattr(HfApi, "create_repo", create_repo)
    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    fields = {"push_to_hub": True, "hub_model_id": "me/model", "max_steps": 1}
    with pytest.raises(InputError, match="me/model could not be pushed to at the end: 401"):
        make(**fields).train()
    assert not Path("run").exists()
    (trainer := make(hub_token="secret", **fields)).train()
    trainer.push_to_hub("Done", tags=["mine"])
    assert pushed == [
        ("me/model", "umbel export", "grpo", True),
        ("me/model", "Done", "mine", True),
    ]
    assert "secret" not in trainer.args.to_json_string() + Path("run/config.toml").read_text()


@pytest.mark.parametrize(
    "fields",
    [{}, {"gradient_accumulation_steps": 2}, {"steps_per_generation": 2, "num_iterations": 3}],
)
def test_the_train_dataloader_has_trls_batches(make, model_folder, fields):
    fields = fields | {"shuffle_dataset": False, "use_cpu": True}
    theirs = trl.GRPOTrainer(
        model_folder, letter_share, trl.GRPOConfig("o", **SMALL | fields), ROWS
    )
    loader, expected = make(**fields).get_train_dataloader(), theirs.get_train_dataloader()
    assert (len(loader), list(loader)) == (len(expected), list(expected))


@pytest.mark.parametrize("how", ["peft_config", "peft_config and an object", "a PeftModel"])
def test_lora_dropout_gets_one_notice(make, model_folder, how, capsys):
    model, given = model_folder, {"peft_config": lora(lora_dropout=0.05)}
    if how != "peft_config":
        model = AutoModelForCausalLM.from_pretrained(model_folder)
    if how == "a PeftModel":
        model = peft.get_peft_model(model, given.pop("peft_config"))
    trainer = make(model=model, given=given, max_steps=1)
    assert trainer.get_num_trainable_parameters() == 2 * 2 * (32 + 16)
    trainer.train()
    assert capsys.readouterr().out.count("dropout of 0.05 has no effect") == 1


FLAGS = (
    "--reward_weights 1 2 --gradient_checkpointing --seed 7 --bf16 false --do_eval --epsilon_high "
    '0.3 --save_total_limit 2 --no_log_on_each_node --report_to none --lr_scheduler_kwargs {"a":1} '
    "--warmup_steps 0.1 --log_level info --gradient_accumulation_steps 2 --use_cpu"
)


def test_flags_and_the_arguments_properties_are_trls():
    (mine,), (theirs,) = (
        HfArgumentParser(kind).parse_args_into_dataclasses(FLAGS.split())
        for kind in (GRPOConfig, trl.GRPOConfig)
    )
    names = [word[2:].removeprefix("no_") for word in FLAGS.split() if word.startswith("--")]
    names += "output_dir device n_gpu world_size process_index should_log should_save".split()  # noqa: SIM905
    for name in (*names, "generation_batch_size", "steps_per_generation", "eval_batch_size"):
        assert getattr(mine, name) == getattr(theirs, name), name
    assert type(mine.seed) is int
    assert (mine.get_process_log_level(), mine.get_warmup_steps(25)) == (logging.INFO, 3)
    assert replace(mine, gradient_accumulation_steps=3).generation_batch_size == 24
    with mine.main_process_first(desc="map"):
        assert mine.distributed_state.is_main_process


def test_every_switch_of_trls_is_a_switch_with_its_default():
    for name, field in trl.GRPOConfig.__dataclass_fields__.items():
        if type(field.default) is bool:
            assert getattr(GRPOConfig(), name) is field.default, name


def test_trlparser_reads_a_file_under_flags(monkeypatch):
    @dataclass
    class Mine(ScriptArguments):
        max_prompt_length: int = 5  # which TRL has dropped, and umbel has not

    @dataclass
    class Config(GRPOConfig):
        note: str = ""

        def __post_init__(self):
            super().__post_init__()

    monkeypatch.setenv("MINE", "")
    Path("c.yaml").write_text(
        "learning_rate: 1e-5\nseed: 1\nsave_strategy: no\nuse_peft: yes\nlora_target_modules: "
        "all-linear\ntorch_dtype: bfloat16\ntrust_remote_code: true\nenv: {MINE: 3}\nnote: x\n"
    )
    parser = TrlParser((Config, Mine, ModelConfig))
    flags = ["--config", "c.yaml", "--seed", "2", "--max_prompt_length", "9"]
    args, mine, model = parser.parse_args_and_config(flags)
    assert (args.learning_rate, args.seed, args.save_strategy, args.note) == (1e-5, 2, "no", "x")
    assert (mine.max_prompt_length, args.max_prompt_length, os.environ["MINE"]) == (9, None, "3")
    assert (model.dtype, model.trust_remote_code, args.trust_remote_code) == (
        "bfloat16",
        True,
        True,
    )
    theirs = trl.ModelConfig(use_peft=True, lora_target_modules="all-linear")
    assert ours.get_peft_config(model) == trl.get_peft_config(theirs)
    Path("c.yaml").write_text("lerning_rate: 1")
    with pytest.raises(InputError, match=r"c\.yaml: lerning_rate: unknown key.*'learning_rate'"):
        parser.parse_args_and_config(flags)
    assert parser.parse_args_and_config(flags[:2], True)[-1] == ["--lerning_rate", "1"]


def test_the_names_beside_the_trainer_are_as_trls():
    for name in ("ModelConfig", "ScriptArguments"):
        assert vars(getattr(ours, name)()).items() >= vars(getattr(trl, name)()).items()
    for bits in ({}, {"load_in_4bit": True}, {"load_in_8bit": True}):
        made = (each.get_quantization_config(each.ModelConfig(**bits)) for each in (ours, trl))
        assert len({str(each and each.to_dict()) for each in made}) == 1
    ROWS.to_json("rows.jsonl")
    mixture = ours.DatasetMixtureConfig([{"path": "json", "data_files": "rows.jsonl"}], False, 0.25)
    assert ours.get_dataset(mixture).num_rows == {"train": 6, "test": 2}
    assert ours.SFTConfig is trl.SFTConfig
