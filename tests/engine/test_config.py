import subprocess
import sys

import pytest

from forktune.engine import InputError, load_config, run
from forktune.engine.config import dump_config, recipes, yaml_text
from forktune.engine.config.method_specs import METHODS
from tests.support import write_text

BASE = "model:\n  name: m\ndata:\n  train: a.jsonl\n"
REWARD = "\nrewards: [{type: length}]"


@pytest.mark.parametrize("text", ["{}", "\ufeff{}", "---\n# notes\n\n{}\n\n"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_yaml_as_people_save_it(text, newline):
    config = load_config(
        write_text("a b.yaml", text.format(BASE + "train:\n  learning_rate: 1e-5\nloss:\n").replace("\n", newline))
    )
    assert (config.train.learning_rate, config.model.name, config.output_dir) == (1e-5, "m", "runs/a b")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  batchsize: 2", "a.yaml, line 6: train.batchsize: there is no such key. Did you mean batch_size?"),
        ("learning_rate: 1e-5", "Did you mean train.learning_rate?"),
        ("loss: {beta: 0}", "loss.beta: expected a number greater than 0"),
        ("loss: {name: simpo, reference_free: true}", "the loss simpo has no such keyword"),
        ("loss: {beta: high}", "loss.beta: expected a number greater than 0, but found 'high'"),
        ("loss: {name: mdpo}", "the loss mdpo goes with method mdpo, not dpo"),
        ("loss: {name: hing}", "Did you mean hinge?"),
        ("train: {optimizer: sgd, adam_betas: [0.9, 0.98]}", "the optimizer sgd would ignore this"),
        ("method: mdpo\ncorruption: {crop_range: [0.5, 0.2]}", "the smaller fraction first"),
        ("kl: {coef: 0.1}", "method dpo would ignore this"),
        ("method: sft\nloss: {beta: 0.1}", "method sft would ignore this"),
        ("method: grpo\nppo: {lam: 0.9}", "method grpo would ignore this"),
        ("method: ppo\nppo: {advantage: centered}", "method ppo would ignore this"),
        ("method: dapo\nloss: {sft_weight: 1}", "method dapo would ignore this"),
        ("method: dapo\nloss: {name: dpo}" + REWARD, "the loss dpo goes with method dpo, not dapo"),
        ("method: dapo\nloss: {name: gpso}" + REWARD, "Did you mean gspo?"),
        ("method: dapo\nloss: {clip: 0.1}" + REWARD, "Set ppo.clip"),
        ("method: dapo\nkl: {target: 6}", "no KL term unless you set kl.coef"),
        ("method: cispo\nppo: {clip: 0.1}" + REWARD, "ppo.clip: the loss cispo would ignore this"),
        (
            "method: grpo\nkl: {coef: 0.1, target: 6, horizon: 12}" + REWARD,
            "64 responses could take the KL coefficient to 0",
        ),
        ("method: rloo\nrewards: [{type: overlong, tokens: 600}]", "more than rollout.max_new_tokens, 512"),
        ("method: rloo\nrewards: [{type: judge, url: 'localhost:1', name: a, prompt: b}]", "starts with http"),
        ("method: rloo\nrewards: [{type: judge, url: 'http://me:pw@localhost', name: a, prompt: b}]", "be saved"),
        ("loss: {name: gspo}", "goes with an online method"),
        ("method: ppo", "needs at least one"),
        ("method: ppo\nrollout: {temperature: 0}", "rollout.temperature: expected greater than 0"),
        ("method: ppo\nrewards: [{type: match, colum: a}]", "Did you mean column?"),
        ("method: modpo\nloss: {weights: [0, 1]}\nrewards: [{type: length}]", r"weights\[0\] greater than 0"),
        ("method: modpo\nloss: {weights: [1, 1, 1]}\nrewards: [{type: length}]", r"has 3 value\(s\).*needs 2"),
        ("train: {steps: yes}", "train.steps: expected a valid integer"),
        ("model: {name: n}", "line 5: model is set twice"),
        ("train:\n\tsteps: 1", "line 6: not valid YAML.*not tabs"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("a: &a [*a]", "nested more than"),
        (
            "a0: &a0 [0]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)),
            "once aliases are expanded",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_are_named_before_any_model_is_looked_for(text, message):
    with pytest.raises(InputError, match=message):
        run(load_config(write_text("a.yaml", BASE + text)))


def test_overrides_reach_into_sections_and_lists():
    config = load_config("modpo", ["rewards.0.scale=2", "model.lora.r=4", "data.eval=null", "loss.weights=[1, 2e-1]"])
    assert (config.rewards[0].scale, config.model.lora.r, config.data.eval) == (2, 4, None)
    assert config.loss.keywords == {"beta": 0.5, "weights": [1, 0.2]}


@pytest.mark.parametrize("name", recipes())
def test_a_resolved_config_reads_back_as_itself(name):
    resolved = dump_config(load_config(name))
    assert dump_config(load_config(write_text("config.yaml", yaml_text.dump(resolved)))) == resolved


def test_a_method_reads_the_loss_section_just_when_it_has_a_default_loss():
    assert [name for name, spec in METHODS.items() if ("loss" in spec.reads) != (spec.loss is not None)] == []


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["engine.train", "quickstart", "train.step=1"], 2),
        (["engine.check", "nothing.yaml"], 2),
        (["engine.sweep", "--help"], 0),
        (["engine.export", "a", "b"], 2),
    ],
)
def test_mistakes_and_help_come_before_torch_loads(arguments, status):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", *arguments], capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported and not imported & {"torch", "transformers", "datasets"}


def test_a_methods_name_may_be_in_capitals():
    assert load_config({"method": "mDPO", "model": {"name": "m"}}).method == "mdpo"


@pytest.mark.parametrize(("overrides", "weight"), [([], 1), (["loss.sft_weight=0"], 0), (["loss.name=simpo"], 0)])
def test_orpo_has_its_likelihood_term_by_default(overrides, weight):
    assert load_config({"model": {"name": "any"}, "loss": {"name": "orpo"}}, overrides).loss.sft_weight == weight
