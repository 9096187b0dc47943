"""The advice that other trainers' configs and scripts get is followed, and then they work."""

# ruff: noqa: F811

import re
import runpy
import shlex
import shutil
import sys
from dataclasses import make_dataclass
from pathlib import Path

import peft
import pytest
import yaml
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TrainingArguments

import umbel as library
import umbel.compat.easydel as ed
from tests.conftest import letter_share
from tests.schooled import quick
from tests.test_cli import umbel  # noqa: F401
from tests.test_compat_files import AXOLOTL, SOURCE, SPECS, TRL, WIZARD, write_rows
from tests.test_compat_scripts import ROWS, SMALL
from tests.test_compat_trainer import lora, on
from tests.test_distributed import torchrun
from tests.test_offline import scored_rows
from tests.test_reward_messages import case, follow, of
from umbel import InputError
from umbel.compat import trl
from umbel.compat.axolotl import data as axolotl
from umbel.compat.formats import open_config
from umbel.compat.trl.rewards import get_repetition_penalty_reward
from umbel.compat.wizard import sources
from umbel.compat.wizard.rewards import Reward

pytestmark = pytest.mark.filterwarnings("ignore")
ACCUMULATE = "gradient_accumulation_steps"
STABLE = "lr_scheduler_type=warmup_stable_decay lr_scheduler_kwargs.num_decay_steps=2"

# The file, the overrides that are refused, words of the advice, and each way to follow it. A way
# that starts with + adds to what was refused, and any other takes its place.
OF_KEYS = [
    (TRL, "generation_kwargs=3", "expected keys", ["generation_kwargs.top_k=3"]),
    (TRL, "num_iterations=0", "Write a whole number from 1", ["num_iterations=1"]),
    (TRL, "beta=high", "Write a number", ["beta=0.1"]),
    (TRL, "fp16=maybe", "Write true or false", ["fp16=true", "fp16=false"]),
    (TRL, "dataset_name=null", "dataset_name: this key is required", ["dataset_name=some/rows"]),
    (TRL, "lerning_rate=1", "Did you mean 'learning_rate'", ["learning_rate=1"]),
    (TRL, "top_entropy_quantile=0.2", "Remove it", [""]),
    (TRL, "generation_kwargs.do_sample=false", "Remove it", ["generation_kwargs={}"]),
    (TRL, "reward_weights=[1]", "Give each one", ["reward_weights=[1,2]"]),
    (TRL, "reward_funcs=mine", "Write module.function", ["reward_funcs=my.mine"]),
    (TRL, "reward_funcs=accuracy", "mean 'accuracy_reward'", ["reward_funcs=accuracy_reward"]),
    (TRL, "loss_type=cispo", "epsilon_high: with cispo", ["+epsilon_high=5"]),
    (
        TRL,
        f"steps_per_generation=3 {ACCUMULATE}=2",
        f"Make it a multiple of {ACCUMULATE}",
        ["+steps_per_generation=4"],
    ),
    (
        TRL,
        f"generation_batch_size=24 {ACCUMULATE}=2",
        "Make it a multiple of 16",
        ["+generation_batch_size=32"],
    ),
    (TRL, "steps_per_generation=2 num_generations=16", f"Raise {ACCUMULATE}", [f"+{ACCUMULATE}=2"]),
    (
        TRL,
        "steps_per_generation=2 generation_batch_size=16",
        "Keep one",
        ["steps_per_generation=2", "generation_batch_size=16"],
    ),
    (TRL, "lr_scheduler_kwargs.num_cycles=3", "Remove it", ["lr_scheduler_kwargs={}"]),
    (
        TRL,
        STABLE,
        "set this with warmup_steps, or max_steps without it",
        ["+lr_scheduler_kwargs.num_stable_steps=3 warmup_steps=1", "+max_steps=9"],
    ),
    (
        TRL | {"datasets": [{"path": "a/b"}, {"path": "c/d"}]},
        "datasets.0.fraction=1",
        "Give all one, or none",
        ["+datasets.1.fraction=1", ""],
    ),
    (AXOLOTL, "plugins=['a.Spectrum']", "a.Spectrum. Remove it", ["plugins=[]"]),
    (AXOLOTL, "plugins=a.Spectrum", "a.Spectrum. Remove it", ["plugins=a.LigerPlugin"]),
    (TRL, "dataset_mixture.seed=1", "as TRL's datasets", ["datasets=[{path='a/b'}]"]),
    (AXOLOTL, "default_system_message=Hi", "see data.system", ["data.system=Hi"]),
    (AXOLOTL, "special_tokens.eos_token=x", "see sampling.stop", ["sampling.stop=x"]),
    (AXOLOTL, "trl.reroll_start_fraction=0.5", "replace_flat", ["sampling.replace_flat=true"]),
    (AXOLOTL, "datasets.0.type=alpaca", "module.function", ["datasets.0.type=my.rows"]),
    (AXOLOTL, "trl.loss_type=cispo", " trl.epsilon_high: with cispo", ["+trl.epsilon_high=5"]),
    (
        AXOLOTL,
        "chat_template=jamba",
        "Write tokenizer_default, or give the template as chat_template_jinja",
        ["chat_template=tokenizer_default", "+chat_template_jinja='{{messages}}'"],
    ),
    (
        WIZARD,
        "recipe_class=a.B",
        f"runs only {WIZARD['recipe_class']}",
        [f"+spec_class={WIZARD['recipe_class']}"],
    ),
    (WIZARD, "reward_specs=[a.B]", "Write [[reward_specs]]", ["reward_specs=[{spec_class='a.B'}]"]),
]


@pytest.mark.parametrize(("file", "wrong", "advice", "ways"), OF_KEYS, ids=[c[1] for c in OF_KEYS])
def test_a_refused_key(file, wrong, advice, ways):
    with pytest.raises(InputError, match=re.escape(advice)):
        open_config(file, wrong.split())
    for way in ways:
        open_config(file, (f"{wrong} {way[1:]}" if way.startswith("+") else way).split())


@pytest.mark.parametrize(
    ("file", "key", "beside"),
    [
        (TRL, "loss_type", "epsilon_high=5"),
        (TRL, "vllm_mode", "use_vllm=true"),
        (TRL, "vllm_importance_sampling_mode", "use_vllm=true vllm_mode=server"),
        (TRL, "lr_scheduler_type", "max_steps=9 lr_scheduler_kwargs.num_decay_steps=2"),
        (TRL, "lr_scheduler_kwargs.decay_type", f"{STABLE} max_steps=9"),
        *((TRL, key, "") for key in ("optim", "scale_rewards", "importance_sampling_level")),
        *((TRL, f"{what}_strategy", "") for what in ("save", "eval", "logging")),
        *((TRL, key, "") for key in ("torch_dtype", "model_init_kwargs.dtype")),
        (TRL, "multi_objective_aggregation", ""),
        (AXOLOTL, "rl", ""),
        (AXOLOTL, "trl.model_init_kwargs.dtype", ""),
        (AXOLOTL, "adapter", "lora_r=2 lora_alpha=2"),
        (WIZARD, "transformer_spec.from_pretrained_kwargs.torch_dtype", ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_key_that_is_named_takes_every_choice_that_is_offered(file, key, beside):
    wrong = [*beside.split(), f"{key}=other"]
    with pytest.raises(InputError, match="Choose from") as refusal:
        open_config(file, wrong)
    named, choices = re.search(r": ([\w.]+): .*Choose from (.*?)\.", str(refusal.value)).groups()
    assert named == key
    for choice in choices.split(", "):
        assert choice
        open_config(file, [*wrong, f"{key}={choice}"])


class Script:
    """What scripts do, with a tiny model."""

    def __init__(self, folder):
        self.folder = folder

    def make(self, fields=None, kind=trl.GRPOTrainer, **given):
        args = trl.GRPOConfig("run", **SMALL | {"max_steps": 1} | (fields or {}))
        usual = {"model": self.folder, "reward_funcs": letter_share, "train_dataset": ROWS}
        return kind(**usual | {"args": args} | given)

    def train(self, fields=None, **given):
        (trainer := self.make({"overwrite_output_dir": True} | (fields or {}), **given)).train()
        return trainer

    def model(self):
        return AutoModelForCausalLM.from_pretrained(self.folder)

    def meddle(self, name, value):
        trainer = self.make({"max_steps": 2})
        trainer.add_callback(on("on_step_end", lambda **_: setattr(trainer, name, value)))
        trainer.train()

    def in_stages(self):
        trainer = self.train()
        trainer.temperature = 0.5
        trainer.train()

    def easydel(self, rows=ROWS, reward=lambda text: len(text), train=False, **sampling):
        model = ed.AutoEasyDeLModelForCausalLM.from_pretrained(self.folder)
        sampler = ed.vInference(model, max_tokens=2, num_return_sequences=2, **sampling)
        arguments = ed.GRPOConfig(total_batch_size=1, max_training_steps=1, use_wandb=False)
        trainer = ed.GRPOTrainer(arguments, sampler, model, reward, rows)
        if train:
            trainer.train(overwrite=True)
        return model


def overriding(name):
    return type("Own", (trl.GRPOTrainer,), {name: lambda self, *_: None})


def parse(flags, *more):
    Path("c.yaml").write_text("note: x")
    return trl.TrlParser([trl.ScriptArguments, *more]).parse_args_and_config(flags.split())


def mixture(streaming, test_split_size=None, **keys):
    entry = {"path": "json", "data_files": "a.jsonl"} | keys
    config = trl.DatasetMixtureConfig([entry], streaming, test_split_size)
    return next(iter(trl.get_dataset(config)["train"]))


def typed(function):
    return axolotl.load("a.jsonl", {"path": "a.jsonl", "type": f"mine.py:{function}"}, 0, {}, None)


def templated(content):
    spec = {"spec_class": "training_wizard.specs.dataset.TemplateInstructDatasourceSpec"}
    template = [{"role": "user", "content": content}]
    return sources.load("dataset_spec", spec | {"parent": SOURCE, "messages_template": template})


MINE = """
def nothing(cfg): return None
def alone(cfg): return lambda row: row
def with_keywords(cfg): return lambda row: row, {"desc": "rows"}
"""
FIXED = {"spec_class": "specs.py:Fixed", "scores": [1]}
IA3 = {"target_modules": ["v_proj"], "feedforward_modules": [], "task_type": "CAUSAL_LM"}
EVALUATES, HELD = {"eval_strategy": "epoch"}, ROWS.select([0])
TWO = [letter_share, letter_share]

# What a script does wrong, words of the advice, and each way to follow it.
BEFORE_TRAINING = {
    "field": (
        lambda s: trl.GRPOConfig(num_generation=4),
        "Did you mean 'num_generations'",
        [lambda s: s.make({"num_generations": 4})],
    ),
    "JSON": (
        lambda s: s.make({"generation_kwargs": "{top_k: 3}"}),
        "Correct it",
        [lambda s: s.make({"generation_kwargs": '{"top_k": 3}'})],
    ),
    "another config": (
        lambda s: s.make(args=TrainingArguments("run", use_cpu=True)),
        "import GRPOConfig from umbel.compat.trl",
        [lambda s: s.make(args=trl.GRPOConfig("run"))],
    ),
    "argument": (
        lambda s: s.make(eval_datset=HELD),
        "Did you mean 'eval_dataset'",
        [lambda s: s.make(eval_dataset=HELD)],
    ),
    "optimizers": (lambda s: s.make(optimizers=(print, None)), "Remove it", [Script.make]),
    "no rewards": (lambda s: s.make(reward_funcs=None), "Pass a function", [Script.make]),
    "weights": (
        lambda s: s.make({"reward_weights": "1, 2"}, reward_funcs=TWO),
        "Write a list of numbers",
        [lambda s: s.make({"reward_weights": [1, 2]}, reward_funcs=TWO)],
    ),
    "tokenizers": (
        lambda s: s.make(reward_funcs=TWO, reward_processing_classes=[None]),
        "Give each one, or None",
        [
            lambda s: s.make(reward_funcs=TWO, reward_processing_classes=[None, None]),
            lambda s: s.make(reward_funcs=TWO, reward_processing_classes=None),
        ],
    ),
    "nothing held out": (
        lambda s: s.make(EVALUATES),
        "no eval_dataset. Pass one",
        [lambda s: s.make(EVALUATES, eval_dataset=HELD)],
    ),
    "no rows to load": (
        lambda s: s.make(train_dataset=None).get_train_dataloader(),
        "Pass one",
        [lambda s: s.make().get_train_dataloader()],
    ),
    "no held-out rows to load": (
        lambda s: s.make().get_eval_dataloader(),
        "Pass one",
        [
            lambda s: s.make().get_eval_dataloader(HELD),
            lambda s: s.make(eval_dataset=HELD).get_eval_dataloader(),
        ],
    ),
    "fp4": (
        lambda s: s.make(peft_config=lora(), quantization_config={"load_in_4bit": True}),
        'Set bnb_4bit_quant_type="nf4"',
        [
            lambda s: s.make(
                peft_config=lora(),
                quantization_config=BitsAndBytesConfig(
                    load_in_4bit=True, bnb_4bit_quant_type="nf4"
                ),
            )
        ],
    ),
    "both sizes": (
        lambda s: trl.ModelConfig(load_in_4bit=True, load_in_8bit=True),
        "Keep one",
        [
            lambda s: trl.ModelConfig(load_in_4bit=True),
            lambda s: trl.ModelConfig(load_in_8bit=True),
        ],
    ),
    "a file's key": (
        lambda s: parse("--config c.yaml"),
        "Remove it, or add it to one of the script's dataclasses",
        [
            lambda s: parse("--config c.yaml", make_dataclass("Mine", [("note", str, "")])),
            lambda s: parse("--config empty.yaml"),
        ],
    ),
    "flag": (
        lambda s: parse("--datset_name a"),
        "Remove it. Did you mean 'dataset_name'",
        [lambda s: parse(""), lambda s: parse("--dataset_name a")],
    ),
    "a stream's fraction": (
        lambda s: mixture(True, fraction=1),
        "Remove one",
        [lambda s: mixture(True), lambda s: mixture(False, fraction=1)],
    ),
    "a stream's split": (lambda s: mixture(True, 0.5), "Remove it", [lambda s: mixture(True)]),
    "penalty": (
        lambda s: get_repetition_penalty_reward(3, 1),
        "Make it negative",
        [lambda s: get_repetition_penalty_reward(3, -1)],
    ),
    "Axolotl's type": (
        lambda s: typed("nothing"),
        "Return a row function, or one and the keywords",
        [lambda s: typed("alone"), lambda s: typed("with_keywords")],
    ),
    "Axolotl's file": (
        lambda s: axolotl.load("b.jsonl", {}, 0, {}, None),
        "Correct it",
        [lambda s: axolotl.load("a.jsonl", {}, 0, {}, None)],
    ),
    "wizard's braces": (
        lambda s: templated("{prompt} in {braces}"),
        "The columns are ['prompt']; write other braces doubled",
        [lambda s: templated("{prompt} in {{braces}}")],
    ),
    "wizard's class": (lambda s: Reward({}), "Name a subclass", [lambda s: Reward(FIXED)]),
    "wizard's key": (
        lambda s: Reward(FIXED | {"nme": "a"}),
        "Did you mean 'name'",
        [lambda s: Reward(FIXED | {"name": "a"})],
    ),
    "EasyDeL's rows": (lambda s: s.easydel(None), "Pass one", [Script.easydel]),
    "EasyDeL's greedy": (lambda s: s.easydel(do_sample=False), "Remove it", [Script.easydel]),
}


def instead(name, advice, **fields):
    return (
        lambda s: s.make(kind=overriding(name)),
        f"Remove it and {advice}",
        [lambda s: s.train(fields)],
    )


def in_a_callback(event, script):
    heard = []
    callback = on(event, lambda **_: heard.append(event))
    script.train(EVALUATES, eval_dataset=HELD, callbacks=[callback])
    assert heard


def set_rate(optimizer, **_):
    optimizer.param_groups[0]["lr"] = 1


def save_what_was_removed(script):
    model = script.easydel(train=True)
    shutil.rmtree(model.run / "final")
    model.save_pretrained("saved")


WITH_TRAINING = {
    "no rows": (lambda s: s.train(train_dataset=None), "Pass one", [Script.train]),
    "trial": (lambda s: s.make().train(trial=1), "Remove it", [Script.train]),
    "a step": (lambda s: s.make().training_step(), "Remove it", [Script.train]),
    "optimizer": instead("create_optimizer", "set optim", optim="sgd", weight_decay=0.1),
    "scheduler": instead(
        "create_scheduler",
        "set lr_scheduler_type",
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr_rate": 0.1},
        warmup_steps=1,
        max_steps=2,
    ),
    "loss": instead("compute_loss", "set loss_type", loss_type="dr_grpo"),
    "sampler": instead("_get_train_sampler", "order the rows", shuffle_dataset=False),
    "generation": (
        lambda s: s.make(kind=type("Own", (trl.GRPOTrainer,), {"generation_config": {"top_k": 3}})),
        "set generation_kwargs",
        [lambda s: s.train({"generation_kwargs": {"top_k": 3}})],
    ),
    "own evaluate": (
        lambda s: s.train(EVALUATES, kind=overriding("evaluate"), eval_dataset=HELD),
        "a callback's on_evaluate",
        [lambda s: in_a_callback("on_evaluate", s)],
    ),
    "own saving": (
        lambda s: s.make(kind=overriding("_save_checkpoint")),
        "a callback's on_save",
        [lambda s: in_a_callback("on_save", s)],
    ),
    "rate": (
        lambda s: s.train(callbacks=[on("on_step_end", set_rate)]),
        "set learning_rate and lr_scheduler_type",
        [lambda s: s.train({"learning_rate": 1, "lr_scheduler_type": "constant"})],
    ),
    "changed": (lambda s: s.meddle("temperature", 0.5), "called again", [Script.in_stages]),
    "replaced": (lambda s: s.meddle("model", s.model()), "Remove that", [Script.train]),
    "nothing to evaluate": (
        lambda s: s.make().evaluate(),
        "Pass one",
        [lambda s: s.make().evaluate(HELD), lambda s: s.make(eval_dataset=HELD).evaluate()],
    ),
    "another adapter": (
        lambda s: s.make(peft_config=peft.IA3Config(**IA3)),
        "Pass a LoraConfig; or apply it with get_peft_model",
        [
            lambda s: s.train(peft_config=lora()),
            lambda s: s.train(model=peft.get_peft_model(s.model(), peft.IA3Config(**IA3))),
        ],
    ),
    "another checkpoint": (
        lambda s: s.train() and s.make().train(s.folder),
        "Write true; or name another trainer's weights as the model",
        [
            lambda s: s.make({"max_steps": 2}).train(True),
            lambda s: s.train(model="run/checkpoint-2", umbel={"output": "b"}),
        ],
    ),
    "EasyDeL's saving": (
        lambda s: s.easydel().save_pretrained("saved"),
        "Call train() first",
        [lambda s: s.easydel(train=True).save_pretrained("saved")],
    ),
    "EasyDeL's saving of what was removed": (
        save_what_was_removed,
        "Call train() first",
        [lambda s: s.easydel(train=True).save_pretrained("saved")],
    ),
}
OF_SCRIPTS = BEFORE_TRAINING | WITH_TRAINING


@pytest.mark.parametrize("name", quick(OF_SCRIPTS, *BEFORE_TRAINING))
def test_a_scripts_advice(model_folder, name):
    write_rows("a.jsonl", [{"prompt": "a"}] * 2)
    Path("mine.py").write_text(MINE)
    Path("specs.py").write_text(SPECS)
    Path("empty.yaml").write_text("{}")
    wrong, advice, ways = OF_SCRIPTS[name]
    with pytest.raises(InputError, match=re.escape(advice)):
        wrong(Script(model_folder))
    for way in ways:
        way(Script(model_folder))


@pytest.mark.slow
def test_trls_reasoning_accuracy_takes_another_column():
    use, texts = "umbel.compat.trl.rewards.ReasoningAccuracy", [r"<think>a</think>\boxed{1}"]
    ways = [case(use, row={"solution": "1"}), case(of(use, column="answer"), texts=texts)]
    follow(use, "Add it, or name yours in the reward's options", ways)


def test_trls_own_names_are_there_once_it_is_installed(monkeypatch):
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "trl", None)
        with pytest.raises(ImportError, match="pip install trl"):
            _ = trl.SFTConfig
    assert trl.SFTConfig.__module__.startswith("trl.")


@pytest.mark.slow
def test_a_push_works_after_training_and_a_run_without_one(model_folder, monkeypatch):
    def refuse(*_, **__):
        raise OSError("401 Unauthorized")

    pushed, script = [], Script(model_folder)
    monkeypatch.setattr("huggingface_hub.HfApi.create_repo", refuse)
    monkeypatch.setattr(
        "umbel.commands.exporting.export.push", lambda *given: pushed.append(given[1])
    )
    with pytest.raises(InputError, match="or turn the push off"):
        script.train({"push_to_hub": True})
    trainer = script.make({"push_to_hub": False})
    with pytest.raises(InputError, match=r"Call train\(\) first"):
        trainer.push_to_hub()
    trainer.train()
    trainer.push_to_hub()
    assert pushed == ["run"]


@pytest.mark.slow
def test_easydels_script_trains_once_it_names_a_model(long_model_folder, monkeypatch, capsys):
    def run(flags):
        monkeypatch.setattr(sys, "argv", ["script", *flags.split()])
        runpy.run_module("umbel.compat.easydel.gsm8k_grpo", run_name="__main__")

    write_rows("rows.jsonl", [{"question": "q", "answer": "#### 1"}])
    flags = "--total_batch_size 1 --max_completion_length 2 --no_use_wandb data.train=rows.jsonl"
    with pytest.raises(SystemExit):
        run(flags)
    assert "--repo_id MODEL" in "".join(capsys.readouterr())
    run(f"{flags} steps=1 --repo_id {long_model_folder}")
    assert len(library.Run("EasyDeL-Checkpoints").metrics) == 1


@pytest.mark.slow
def test_the_commands_in_a_converted_config_work(umbel, model_folder):
    write_rows("a.jsonl", [{"prompt": "a b", "source": "a b", "target": "a c"}])
    keys = WIZARD | {"callbacks_spec": {"merge_lora": True}}
    keys["transformer_spec"] = {"pretrained_name": model_folder, "lora_spec": {}}
    keys["training_args_spec"] = {"output_dir": "run", "resume_from_checkpoint": True}
    Path("c.yaml").write_text(yaml.safe_dump(keys))
    converted = umbel("convert", "c.yaml", "steps=1", "sampling.max_tokens=2")[1]
    Path("c.toml").write_text(converted)
    assert "Train it with --resume" in converted
    assert umbel("train", "c.toml", "--resume")[0] == 0
    command = re.search(r"Afterwards: umbel (.*)", converted)[1].replace("RUN", "run")
    assert umbel(*shlex.split(command))[0] == 0
    assert Path("run/final_checkpoint/model.safetensors").exists()


@pytest.mark.slow
def test_a_converted_config_trains_with_the_variable_that_it_names(
    umbel, model_folder, monkeypatch
):
    write_rows("a.jsonl", [{"prompt": "a"}])
    Path("r.py").write_text("import os\ndef f(completion): return float(os.environ['MY_SCORE'])")
    keys = {"model_name_or_path": model_folder, "dataset_name": "a.jsonl", "env": {"MY_SCORE": 3}}
    keys |= {"reward_funcs": ["r.f"], "output_dir": "run", "max_steps": 1, "bf16": False}
    Path("c.yaml").write_text(yaml.safe_dump(keys | {"max_completion_length": 2}))
    converted = umbel("convert", "c.yaml")[1]
    assert "Set the environment variable MY_SCORE yourself" in converted
    Path("c.toml").write_text(converted)
    assert "KeyError: 'MY_SCORE'" in umbel("train", "c.toml")[1]
    monkeypatch.setenv("MY_SCORE", "3")
    assert umbel("train", "c.toml", "--overwrite")[0] == 0
    assert library.Run("run").metrics[0]["reward"] == 3


SHARDED = """
import sys
from umbel.compat.trl import GRPOConfig, GRPOTrainer
args = GRPOConfig("run", max_steps=2, save_steps=1, fsdp="full_shard", use_cpu=True, bf16=False)
keys = {"rewards": [], "data": {"train": "a.jsonl"}, "sampling": {"prompts": 2}}
GRPOTrainer(sys.argv[1], lambda completion: 0, args, [], umbel=keys).train()
"""


@pytest.mark.slow
def test_export_has_the_weights_that_a_sharded_checkpoint_lacks(umbel, model_folder):
    write_rows("a.jsonl", scored_rows(4))  # nothing is sampled, so no process holds them whole
    Path("script.py").write_text(SHARDED)
    printed = torchrun(2, "script.py", model_folder).communicate()[0]
    assert "umbel export has them" in " ".join(printed.split()), printed
    assert umbel("export", "run", "--checkpoint", "1", "-o", "out")[0] == 0
    assert AutoModelForCausalLM.from_pretrained("out").num_parameters()
