"""Each reward type against its own model, called plainly."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from torch.nn.functional import cosine_similarity

from forktune.data.errors import InputError
from forktune.engine.rewards.match import gives
from tests import support
from tests.support import LORA, PPO, close, forks_of, held_out, pairs, summed_logprobs


def margin(train, family, reward, row):
    """With weights [1, 1], an answer's first MODPO reward is minus its margin."""
    first = train(family, LORA, "method=modpo", "loss.weights=[1, 1]", f"rewards=[{reward}]", rows=[row]).metrics[0]
    return [-first["rewards/chosen"], -first["rewards/rejected"]]


def test_a_classifier_scores_decoded_text_with_its_own_tokenizer(train, tiny):
    run = train("llama", *PPO, f"rewards=[{{type: classifier, name: {tiny('classifier')}, target: good}}]")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny("classifier"))
    tokens = transformers.AutoTokenizer.from_pretrained(tiny("classifier"))
    for sample in run.samples:
        inputs = tokens(f"{sample['prompt']}\n\n{sample['response']}", return_tensors="pt")
        close(sample["reward"], model(inputs.input_ids).logits[0, 1].item())
    with pytest.raises(InputError, match=r"needs target.*bad, good"):
        train("llama", *PPO, f"rewards=[{{type: classifier, name: {tiny('classifier')}}}]")


def test_a_classifiers_template_is_filled_in_once(train, tiny):
    row = {"prompt": "Say {response}", "chosen": "yes", "rejected": "no"}
    reward = (
        f"{{type: classifier, name: {tiny('classifier')}, target: good, template: 'H: {{prompt}} A: {{response}}'}}"
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny("classifier"))
    tokens = transformers.AutoTokenizer.from_pretrained(tiny("classifier"))
    ids = [tokens(f"H: Say {{response}} A: {answer}", return_tensors="pt").input_ids for answer in ("yes", "no")]
    close(margin(train, "llama", reward, row), [model(one).logits[0, 1].item() for one in ids])
    with pytest.raises(InputError, match="template: this needs"):
        margin(train, "llama", reward.replace("{response}", "{answer}"), row)


def similarity(folder, text, files):
    model, processor = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoProcessor.from_pretrained(folder),
    )
    inputs = processor(
        text=[text],
        images=[Image.open(file) for file in files],
        padding="max_length",
        max_length=24,
        return_tensors="pt",
    )
    output = model(inputs.input_ids, inputs.pixel_values)
    return (model.logit_scale.exp() * cosine_similarity(output.text_embeds, output.image_embeds).mean()).item()


def test_clip_scores_a_response_against_its_classs_pictures_which_are_embedded_once(train, tiny):
    for seed, name in enumerate(["red_fox", "red_fox", "owl"]):
        Path("classes", name).mkdir(parents=True, exist_ok=True)
        Path(support.picture(seed)).rename(f"classes/{name}/{seed}.png")
    prompts = "data.train={templates: ['Describe a {class}', 'A {class}?'], classes: classes}"
    with support.counted(transformers.SiglipModel, "get_image_features") as embedded:
        run = train(
            "llama", *PPO, prompts, "train.epochs=2", f"rewards=[{{type: clip, name: {tiny('clip')}, images: classes}}]"
        )
    assert embedded.call_count == 2 and len(run.samples) == 8
    for sample in run.samples:
        files = Path("classes", "red_fox" if "red fox" in sample["prompt"] else "owl").iterdir()
        close(sample["reward"], similarity(tiny("clip"), sample["response"], files))


def test_clip_takes_a_model_with_a_temperature_as_align_has(train, tiny):
    tokens = transformers.AutoTokenizer.from_pretrained(tiny("clip"))
    text = {"vocab_size": len(tokens), "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    stages = {"in_channels": [32], "out_channels": [16], "kernel_sizes": [3], "strides": [1], "expand_ratios": [1]}
    vision = stages | {"num_block_repeats": [1], "width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 16}
    config = transformers.AlignConfig(
        text_config=text | {"max_position_embeddings": 24},
        vision_config=vision,
        projection_dim=16,
        temperature_init_value=0.05,
    )
    model = transformers.AlignModel(config).eval()
    pictures = transformers.EfficientNetImageProcessorPil(size={"height": 16, "width": 16})
    for part in (model, transformers.AlignProcessor(pictures, tokens)):
        part.save_pretrained("align")
    row = pairs("llava", 1)[0]
    inputs = tokens([row["chosen"], row["rejected"]], padding=True, return_tensors="pt")
    pictures = transformers.AutoProcessor.from_pretrained("align").image_processor  # torchvision's, where it is there
    expected = model(**inputs, **pictures(Image.open(row["images"][0]), return_tensors="pt")).logits_per_image[0]
    close(margin(train, "llava", "{type: clip, name: ./align}", row), expected.tolist())
    assert expected.abs().min() > 0.01


def test_clip_without_classes_uses_the_rows_own_picture(train, tiny):
    row = pairs("llava", 1)[0]
    expected = [similarity(tiny("clip"), row[name], row["images"]) for name in ("chosen", "rejected")]
    close(margin(train, "llava", f"{{type: clip, name: {tiny('clip')}}}", row), expected)


@pytest.mark.parametrize("trained", [[LORA], [], [LORA, "model.train_projector=true"]], ids=str)
@pytest.mark.parametrize("family", ["llava", "qwen2_audio"])
def test_an_implicit_reward_is_beta_times_the_log_ratio(train, tiny, family, trained):
    tuned, row = train(family, *trained).final, pairs(family, 1)[0]
    forks = forks_of(tuned, [row])
    expected = 0.3 * (summed_logprobs(tuned, forks) - summed_logprobs(tiny(family), forks))[0]
    close(margin(train, family, f"{{type: implicit, name: {tuned}, beta: 0.3}}", row), expected.tolist())


def test_sft_then_reward_then_ppo_each_from_the_one_before(train):
    sft = train("llama", "method=sft", LORA).final
    judge = train("llama", "method=reward", LORA, f"model.name={sft}", "train.epochs=2").final
    run = train("llama", *PPO, LORA, f"model.name={sft}", f"rewards=[{{type: classifier, name: {judge}}}]")
    model, head = support.plain_model(judge), load_file(Path(judge, "reward_head.safetensors"))["weight"][0]
    for sample in run.samples:
        (fork,) = forks_of(judge, [{"prompt": sample["prompt"], "chosen": sample["response"], "rejected": "-"}])
        hidden = support.plain_pass(model, fork, fork.answers[0], output_hidden_states=True).hidden_states[-1]
        close(sample["reward"], (hidden[0, -1] @ head).item())
    assert run.metrics[0]["kl/mean"] == 0 and torch.tensor([sample["reward"] for sample in run.samples]).std() > 0


def test_a_reward_run_sees_the_media(train):
    row = held_out("qwen2_audio")[0]
    judge = train("qwen2_audio", "method=reward", eval_data=[row])
    expected = [judge.summary["eval_after"][f"eval/rewards/{name}"] for name in ("chosen", "rejected")]
    close(margin(train, "qwen2_audio", f"{{type: classifier, name: {judge.final}}}", row), expected)


@pytest.mark.parametrize(("cache", "calls"), [("false", 2), ("true", 1)])
def test_a_python_reward_gets_decoded_rows_and_is_cached_across_runs_only_on_request(train, cache, calls):
    support.write_text(
        "mine.py",
        "def width(prompts, responses, rows):\n"
        "    with open('calls', 'a') as log: log.write('.')\n"
        "    return [row['images'][0].width + row['bonus'] + len(text) for text, row in zip(responses, rows)]\n",
    )
    row = {"prompt": "?", "chosen": "abc", "rejected": "a", "bonus": 100, "images": [support.picture(0, (5, 20))]}
    for _ in range(2):
        assert margin(train, "llava", f"{{type: python, function: mine.py:width, cache: {cache}}}", row) == [123, 121]
    assert len(Path("calls").read_text()) == calls


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        ("It is Seven.", "seven", True),
        ("3 + 4 = 7", "7", True),
        ("17", "7", False),
        ("-7", "7", False),
        ("0.7", "7", False),
        ("7 or 8", "7", False),
        ("", "7", False),
        (".5", "5", False),
        ("−5", "5", False),
        ("C#", "C++", False),
        ("So 1,000.", "1000", True),
        ("It is 4", "4.0", True),
        ("答案是北京", "北京", True),
        (r"\frac{1}{2}", "2", False),
        (r"\frac{x + 1}{2}", "2", False),
        (r"\sqrt{2}", "2", False),
        ("sqrt(2)", "2", False),
        ("√2", "2", False),
        ("½", "2", False),
        ("2²", "22", False),
        ("3^2", "2", False),
        (r"2\pi", "2", False),
        ("3 + 4", "4", False),
        ("10 - 3", "3", False),
        ("x - 1", "x + 1", False),
        ("-$5", "5", False),
        ("x < 3", "x > 3", False),
        ("x >= 3", "x > 3", False),
        ("दिन", "दान", False),
        ("<answer>28</answer>", "27", False),
        ("<span>", "<div>", False),
        ("So it is -x", "x", False),
        ("3 1/2", "1/2", False),
        ("At 3:30", "30", False),
        ("At 3:30.", "3:30", True),
        ("It is 3 1/2", "3 1/2", True),
        ("3½", "3 1/2", True),
        (r"3\frac{1}{2}", "3 1/2", True),
        ("2 : 3", "2:3", True),
        ("Question 1: 7", "7", True),
        ("Answer:\n-B", "B", True),
        ("ไม่ใช่", "ใช่", False),
        ("<answer>27</answer>", "27", True),
        ("<think>8</think><|message|>7", "7", True),
        ("Use <div>", "<div>", True),
        (r"So $\boxed{\text{7}}$.", "7", True),
        (r"\dfrac{1}{2}", "1/2", True),
        (r"It is \sqrt{2}", r"\sqrt{2}", True),
        ("-$5", "-5", True),
        ("$5", "5", True),
        ("So x>3.", "x > 3", True),
        ("x+1", "x + 1", True),
        ("यह दान", "दान", True),
        ("Answer - **7** ✔️", "7", True),
        ("3 + 4 -> 7", "7", True),
        ("In C++.", "c++", True),
    ],
)
def test_match(response, answer, expected):
    assert gives(response, answer) == expected


def test_match_reads_its_column(train):
    rows = [{"prompt": "?", "chosen": "It is 7.", "rejected": "8", "Answer": 7}]
    assert margin(train, "llama", "{type: match, column: answer, scale: 2}", rows[0]) == [2, 0]
    with pytest.raises(InputError, match='line 1: a reward needs a value in the column "result"'):
        train("llama", *PPO, "rewards=[{type: match, column: result}]", rows=rows)


def test_a_file_with_several_rewards_is_run_once(train):
    source = "open('imports', 'a').write('.')\nfirst = second = lambda responses: [0] * len(responses)"
    support.write_text("mine.py", source)
    train("llama", *PPO, "rewards=[{type: python, function: mine.py:first}, {type: python, function: mine.py:second}]")
    assert Path("imports").read_text() == "."


def test_a_reward_that_draws_random_numbers_as_it_is_imported_gets_the_runs_seed(steps):
    source = "import torch\nbias = torch.rand(1).item()\nscore = lambda responses: [bias] * len(responses)"
    support.write_text("mine.py", source)
    run = steps("llama", *PPO, "seed=7", "rewards=[{type: python, function: mine.py:score}]")
    close(run.metrics[0]["reward/mean"], torch.rand(1, generator=torch.Generator().manual_seed(7)).item())


def test_a_reward_gets_arrays_and_bytes_as_the_data_had_them(train):
    columns = {
        "grid": np.arange(2000).reshape(2, -1),
        "raw": b"\xff\0",
        "box": [{"at": torch.ones(2)}],
        "n": np.int8(3),
    }
    seen = []
    train("llama", *PPO, train_data=[{"prompt": "?", **columns}], rewards=[lambda rows: seen.extend(rows) or [0]])
    (row,) = seen
    assert (row["grid"] == columns["grid"]).all() and (row["raw"], row["n"]) == (b"\xff\0", 3)
    assert torch.equal(row["box"][0]["at"], torch.ones(2))
