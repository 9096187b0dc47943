"""The package is layers, and imports run one way: lazy and type-only ones too."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import umbel
from umbel.system.importing import import_object

ROOT = Path(umbel.__file__).parent
# A part imports only from the lines above its own.
LAYERS = """
_version errors groups images
system native recipes
config sentences sandbox
store data objective
model
rewards distributed
sampling training monitoring environments
rollouts
evaluation
runtime
commands
run
trainer
compat
__init__
cli
__main__
"""
LEVELS = {part: n for n, line in enumerate(LAYERS.split("\n")) for part in line.split()}


def imports_in(root):
    """For each file, the files of the package that it imports."""

    def file_of(module):
        base = root.parent.joinpath(*module.split("."))
        found = [each for each in (base.with_suffix(".py"), base / "__init__.py") if each.is_file()]
        return found[0].relative_to(root) if found and module.split(".")[0] == root.name else None

    def imported(node, path):
        if isinstance(node, ast.Import):
            return [file_of(each.name) for each in node.names]
        if not isinstance(node, ast.ImportFrom):
            return []
        assert not node.level, f"{path} has a relative import"
        return [
            file_of(f"{node.module}.{each.name}") or file_of(node.module) for each in node.names
        ]

    return {
        path.relative_to(root): {
            file
            for node in ast.walk(ast.parse(path.read_bytes()))
            for file in imported(node, path)
            if file
        }
        for path in root.rglob("*.py")
    }


IMPORTS = imports_in(ROOT)


def part_of(file):
    return file.parts[0].removesuffix(".py")


def upward(imports):
    return [
        f"{file} imports {other}"
        for file, others in imports.items()
        for other in others
        if part_of(other) != part_of(file) and LEVELS[part_of(other)] >= LEVELS[part_of(file)]
    ]


def test_the_top_of_the_package_is_the_layers_and_nothing_else():
    assert {part_of(file) for file in IMPORTS} == LEVELS.keys()


def test_a_part_imports_only_from_lower_layers():
    assert upward(IMPORTS) == []


def test_no_file_imports_one_that_imports_it():
    TopologicalSorter(IMPORTS).prepare()  # it raises on a cycle, and names it


def test_only_the_policy_and_the_plan_know_of_the_speed_ups_for_a_cpu():
    cpu = Path("model/cpu")
    found = {
        (file.as_posix(), other.name)
        for file, others in IMPORTS.items()
        for other in others
        if other.parent == cpu != file.parent
    }
    users = "model/policy.py", "runtime/fast_path/candidates.py"
    assert found == {(user, "speedups.py") for user in users}


@pytest.mark.parametrize(
    "line",
    [
        "def f():\n    from umbel.trainer import Trainer",
        "if TYPE_CHECKING:\n    import umbel.trainer",
        "from umbel import trainer",
    ],
)
def test_a_lazy_or_type_only_import_counts(tmp_path, line):
    root = tmp_path / "umbel"
    root.mkdir()
    (root / "errors.py").write_text(line)
    (root / "trainer.py").write_text("from umbel.errors import InputError")
    assert upward(imports_in(root)) == ["errors.py imports trainer.py"]
    with pytest.raises(ValueError, match="cycle"):
        TopologicalSorter(imports_in(root)).prepare()


@pytest.mark.parametrize(
    "name",
    [
        "umbel.sentences.exact_match",
        "umbel.sentences.fields_right",
        "umbel.compat.wizard.sources.load",
        "umbel.compat.wizard.rewards.Reward",
        "umbel.compat.wizard.rewards.GECExampleRewardSpec",
        "umbel.compat.easydel.gsm8k_grpo.correctness",
        "umbel.compat.easydel.gsm8k_grpo.whole_number",
        "umbel.compat.easydel.gsm8k_grpo.xml_count",
        "umbel.compat.easydel.gsm8k_grpo.xml_format",
        "umbel.compat.easydel.numinamath_grpo.think_then_answer",
        "umbel.compat.axolotl.data.load",
        "umbel.compat.trl.data.load_mixture",
        "umbel.compat.trl.open_r1_rewards.CosineInCharacters",
        "umbel.compat.trl.open_r1_rewards.RepetitionOfWords",
        "umbel.compat.trl.open_r1_rewards.reasoning_steps",
        "umbel.compat.trl.open_r1_rewards.relative_length",
        "umbel.compat.trl.open_r1_rewards.tag_count",
        "umbel.compat.trl.open_r1_rewards.think_then_answer",
        "umbel.compat.trl.rewards.ReasoningAccuracy",
        "umbel.compat.trl.rewards.SoftOverlongPunishment",
        "umbel.compat.trl.rewards.think_format_reward",
    ],
)
def test_each_import_path_that_stored_configs_name_still_leads_to_a_function(name):
    assert callable(import_object(name, "use"))
