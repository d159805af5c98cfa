"""The reference is the step-0 model, and its work is done once."""

from pathlib import Path

import pytest
import transformers
from transformers.models.qwen2_audio.modeling_qwen2_audio import Qwen2AudioEncoder

from forktune import InputError, RunFailure
from forktune.engine.distributed.run_models import FrozenModel
from forktune.models.loaded_model import LoadedModel
from forktune.models.scoring.scorer import ScoringModel
from tests.support import LORA, PPO, close, counted, forks_of, pairs, summed_logprobs

PROJECTOR = (LORA, "model.train_projector=true")


@pytest.mark.parametrize("second", [(LORA,), PROJECTOR, ("model.lora=null",)], ids=str)
@pytest.mark.parametrize("first", [(LORA,), PROJECTOR], ids=str)
def test_starting_from_an_adapter_keeps_it_in_the_reference_and_in_final(train, first, second):
    rows, start = pairs("llava"), train("llava", "method=sft", *first).final
    run = train("llava", f"model.name={start}", *second, "data.shuffle=false", "train.schedule=constant")
    after_one_step = train("llava", f"model.name={start}", *second, "data.shuffle=false", "train.steps=1").final
    forks = forks_of(start, rows[4:])
    gains = summed_logprobs(after_one_step, forks) - summed_logprobs(start, forks)
    close([run.metrics[1][f"rewards/{name}"] for name in ("chosen", "rejected")], (0.1 * gains.mean(0)).tolist())


def test_another_reference_can_be_named(train, tiny):
    other, rows = train("llama").final, pairs(count=4)
    forks = forks_of(other, rows)
    gains = summed_logprobs(tiny("llama"), forks) - summed_logprobs(other, forks)
    close(
        train("llama", f"model.reference={other}", rows=rows).metrics[0]["rewards/chosen"],
        0.1 * gains[:, 0].mean().item(),
    )


def test_lora_loads_the_weights_once_even_with_implicit_rewards(train):
    reward = f"rewards=[{{type: implicit, name: {train('llama', LORA).final}}}]"
    with counted(ScoringModel, "__init__") as loads:
        train("llama", LORA, "method=modpo", reward, "loss.weights=[0.5, 0.5]")
    assert loads.call_count == 1


def test_later_epochs_and_runs_skip_the_reference_pass(train):
    with counted(LoadedModel, "as_frozen") as passes:
        first = train("llava", LORA, "train.epochs=3")
        assert passes.call_count == 2
        close(train("llava", LORA, "train.epochs=3").weights, first.weights, 0)
        assert passes.call_count == 2


def test_cached_scores_are_not_reused_after_answers_are_cut_shorter(train):
    rows = [pairs("llava", 1)[0] | {"chosen": "a long answer " * 3}]
    earlier = train("llava", rows=rows).metrics[0]
    later = train("llava", "data.max_length=40", rows=rows).metrics[0]
    assert later["logps/chosen"] != earlier["logps/chosen"] and later["rewards/chosen"] == 0


def test_a_loss_without_a_reference_makes_no_reference_pass(train):
    with counted(FrozenModel, "sequence_logprobs") as passes:
        train("llama", "loss.name=simpo")
    assert not passes.called


def own_loss(value):
    result = f"losses.PreferenceLoss({value}, policy_chosen.detach(), policy_chosen.detach())"
    return f"from forktune import losses\ndef mine(policy_chosen): return {result}"


def test_a_reference_that_the_users_loss_would_not_read_is_refused(train, tiny):
    Path("mine.py").write_text(own_loss("-policy_chosen"))
    with pytest.raises(InputError, match="takes no reference"):
        train("llama", "loss.name=mine.py:mine", f"model.reference={tiny('llama')}")


def test_a_loss_that_gives_no_gradient_stops_the_run_at_its_tenth_step(train):
    Path("mine.py").write_text(own_loss("0 * policy_chosen"))
    with pytest.raises(RunFailure, match="None of the first 10 steps had a gradient"):
        train("llama", "loss.name=mine.py:mine", "train.steps=12")


TOWERS = [
    ("llava", transformers.CLIPVisionModel),
    ("idefics2", transformers.models.idefics2.modeling_idefics2.Idefics2VisionTransformer),
    ("qwen2_audio", Qwen2AudioEncoder),
]


@pytest.fixture
def unchecked_tower(monkeypatch):
    """The cache's check at start-up calls the tower too, though only as far as its first block."""
    monkeypatch.setattr("forktune.models.towers.cache.splitting_differs", lambda *args: None)


@pytest.mark.usefixtures("unchecked_tower")
@pytest.mark.parametrize("method", [(), ("train.layout=padded", "train.gradient_checkpointing=true"), PPO], ids=str)
@pytest.mark.parametrize(("family", "tower"), TOWERS)
def test_the_tower_runs_once_for_each_picture_or_clip_in_a_step(train, family, tower, method):
    with counted(tower, "forward") as calls:
        train(family, LORA, *method, "train.encoder_cache_gb=0", rows=pairs(family, 4))
    inputs = [next(iter(call.kwargs.values())) for call in calls.call_args_list]
    assert sum(map(len, inputs)) == 1 + 0 + 3 + 1


@pytest.mark.usefixtures("unchecked_tower")
def test_tower_outputs_are_reused_across_epochs_and_runs_within_their_budget(train, capsys):
    def files():
        return list(Path(".cache/towers").glob("*/*"))

    train("llava", LORA, "train.encoder_cache_gb=3e-5")
    assert 0 < sum(path.stat().st_size for path in files()) <= 30_000 and "cache is full" in capsys.readouterr().err
    expected = train("llava", LORA, "train.epochs=2").weights
    files()[0].write_bytes(files()[0].read_bytes()[:-4] + b"oops")
    for path in Path(".cache/scores").glob("*/*"):
        path.write_bytes(path.read_bytes().replace(b"[-", b"[-1", 1))
    with counted(transformers.CLIPVisionModel, "forward") as calls:
        close(train("llava", LORA, "train.epochs=2").weights, expected, 1e-3)
    said = capsys.readouterr().err
    assert calls.call_count == 1 and "/towers/" in said and "/scores/" in said
