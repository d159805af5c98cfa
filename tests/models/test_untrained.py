"""An end-of-turn token or a projector that the model never learned trains without being named."""

import functools

import pytest
import transformers

import forktune
from forktune import InputError
from forktune.engine import assemble, check, export
from tests import support
from tests.engine.ranks import on_two_ranks
from tests.episodes import SoundGame, lasting
from tests.support import GRPO, LORA, SGD, close, forks_of, pairs, plain_logprobs, plain_model, summed_logprobs
from tests.tiny import SIZE

SFT = ("method=sft", "train.schedule=constant")
ROWS = "model.lm_head.token_rows"
PROJECTOR = "model.multi_modal_projector.linear.weight"


@pytest.fixture
def base(tiny):
    """Its head has the same row for the end of a turn as for 21 other tokens."""
    model = plain_model(tiny("llama"))
    model.lm_head.weight.data[240:261] = model.lm_head.weight.data[2].clone()
    model.save_pretrained("base")
    transformers.AutoTokenizer.from_pretrained(tiny("llama")).save_pretrained("base")
    return "model.name=./base"


def test_lora_learns_to_stop_on_a_base_that_never_has(train, base, capsys):
    row = {"prompt": "?", "completion": "!"}
    run = train("llama", base, LORA, *SFT, "train.steps=40", "train.learning_rate=0.03", rows=[row])
    (fork,) = forks_of(run.final, [row | {"chosen": "!", "rejected": "."}])
    assert plain_logprobs(plain_model(run.final), fork, fork.answers[0])[-1].exp() > 0.9  # LoRA alone stays below 1/22
    assert "the rows of </s>" in capsys.readouterr().err


def test_no_row_trains_where_none_is_needed(train, base):
    for settings in ([], [base, "method=reward"]):
        assert ROWS not in train("llama", LORA, *settings, "train.steps=1").weights
    assert len(train("llama", base, "model.lora.tokens=['</s>']", "train.steps=1").weights[ROWS]) == 1


@pytest.mark.parametrize("named", [[], ["y"]], ids=str)
@pytest.mark.parametrize("began_with_it", [True, False])
def test_a_run_goes_on_with_the_rows_that_its_checkpoint_holds(train, base, monkeypatch, named, began_with_it):
    settings = ("llama", base, f"model.lora={{r: 4, tokens: {named}}}", "train.schedule=constant")
    monkeypatch.setattr("forktune.models.untrained.never_learned", lambda *_: began_with_it)
    whole = train(*settings, "train.steps=3")
    train(*settings, "train.steps=2", "output_dir=out")

    monkeypatch.setattr("forktune.models.untrained.never_learned", lambda *_: not began_with_it)
    resumed = train(*settings, "train.steps=3", "output_dir=out")
    support.assert_same_run(resumed, whole)
    assert len(resumed.weights.get(ROWS, ())) == len(named) + began_with_it
    export.main(["out/checkpoints/step-3", "exported"])
    forks = forks_of(whole.final, pairs())
    close(summed_logprobs("exported", forks), summed_logprobs(whole.final, forks))


def train_on_a_rank(config, settings, rank):
    forktune.run(forktune.load_config(config, settings))


def test_a_sharded_runs_rows_are_found_in_its_checkpoint(train, configure, base):
    settings = [base, "model.lora={r: 4, tokens: [y]}", *SGD]
    sharded = [*settings, "train.steps=1", "train.shard=true", "output_dir=out"]
    assert on_two_ranks(functools.partial(train_on_a_rank, configure(), sharded)) == [0, 0]
    resumed = train("llama", *settings, "train.steps=2", "output_dir=out")
    assert len(resumed.weights[ROWS]) == 2
    close(resumed.weights, train("llama", *settings, "train.steps=2").weights)


def test_a_server_is_refused_where_the_rows_are_needed(train, base):
    server = "rollout.server=http://127.0.0.1:1"  # the refusal comes before any request
    with pytest.raises(InputError, match="end-of-turn token is untrained"):
        train("llama", base, LORA, *GRPO, server)
    train("llama", base, LORA, *GRPO, "train.steps=1", "output_dir=out")
    with pytest.raises(InputError, match="trains token embeddings"):
        train("llama", base, LORA, *GRPO, "train.steps=2", "output_dir=out", server)


@pytest.fixture
def assembled(tiny):
    shape = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": SIZE.audio.heads}
    transformers.WhisperModel(transformers.WhisperConfig(**shape, decoder_attention_heads=4)).save_pretrained("whisper")
    assemble.main(["assembled", "--encoder", "whisper", "--language-model", tiny("llama"), "--seconds", "1"])
    return "model.name=./assembled"


@pytest.mark.parametrize(
    ("encoder", "language", "message"),
    [
        ("./absent", "llama", "was not found"),
        ("assembled", "llama", "not a Whisper"),
        ("whisper", "llava", "a text model"),
    ],
)
def test_assemble_refuses_unfit_halves(assembled, tiny, encoder, language, message):
    with pytest.raises(InputError, match=message):
        assemble.main(["other", "--encoder", encoder, "--language-model", tiny(language)])


def largest_move(run, start):
    """In its first step, Adam moves a weight by the learning rate."""
    before = plain_model(start).get_parameter(PROJECTOR).detach()
    return float((run.weights[f"model.{PROJECTOR}"] - before).abs().max())


@pytest.mark.parametrize(
    ("settings", "rate", "projector_rate"),
    [
        ([LORA, "train.learning_rate=auto"], 2e-4, 1e-2),
        ([LORA, "train.learning_rate=auto", "model.train_projector=true"], 2e-4, 1e-2),
        (["train.learning_rate=auto"], 2e-5, 1e-2),
        ([LORA, "train.learning_rate=5e-4"], 5e-4, 1e-2),
        ([LORA, "train.learning_rate=2e-5"], 2e-5, 1e-3),
        ([LORA, "train.learning_rate=5e-2"], 5e-2, 5e-2),
        ([LORA, "train.learning_rate=5e-4", "model.train_projector=true"], 5e-4, 5e-4),
    ],
)
def test_an_untrained_projector_trains_at_a_rate_of_its_own(train, assembled, settings, rate, projector_rate):
    run = train("qwen2_audio", assembled, *SFT, *settings, "train.steps=1")
    assert largest_move(run, "assembled") == pytest.approx(projector_rate, rel=0.01)
    name = "model.language_model.layers.0.mlp.up_proj"
    if LORA in settings:
        move = run.weights[f"model.{name}.lora_B.trained.weight"]
    else:
        move = run.weights[f"model.{name}.weight"] - plain_model("assembled").get_parameter(f"{name}.weight").detach()
    assert float(move.abs().max()) == pytest.approx(rate, rel=0.01)


@pytest.mark.parametrize("first", [[LORA], []], ids=["lora", "whole"])
@pytest.mark.parametrize("hears", [True, False])
def test_a_projector_counts_as_untrained_until_a_run_on_audio(train, assembled, first, hears):
    run = train("qwen2_audio" if hears else "llama", assembled, *SFT, *first, "train.steps=1")
    assert (f"model.{PROJECTOR}" in run.weights) == hears
    export.main([f"{run.path}/checkpoints/step-1", "exported"])
    for start in (run.path, "./exported"):
        second = train("qwen2_audio", f"model.name={start}", LORA, "train.steps=1")
        assert (f"model.{PROJECTOR}" in second.weights) != hears


def test_a_run_with_an_untrained_projector_is_announced_and_resumes(train, configure, assembled, capsys):
    settings = (assembled, LORA, *SFT, "train.learning_rate=auto")
    check.main([configure("qwen2_audio"), *settings])
    assert "The projector is untrained, so it trains, at a learning rate of 0.01." in capsys.readouterr().out
    train("qwen2_audio", *settings, "train.steps=1", "output_dir=out")
    resumed = train("qwen2_audio", *settings, "train.steps=2", "output_dir=out")
    support.assert_same_run(resumed, train("qwen2_audio", *settings, "train.steps=2"))


@pytest.mark.parametrize("named", [[], ["model.train_projector=true"]])
def test_a_projector_trains_on_clips_that_only_an_environment_plays(configure, assembled, named):
    settings = ["method=grpo", "rollout={samples_per_prompt: 3, max_new_tokens: 3, mask_truncated: false}"]
    config = forktune.load_config(configure("llama"), [assembled, LORA, *settings, *named, "train.steps=1"])
    forktune.run(config, environment=lasting(SoundGame))
    assert largest_move(support.Run(config.output_dir), "assembled") > 1e-4
