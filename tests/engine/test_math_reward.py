import concurrent.futures
import importlib.util
import threading

import pytest

from forktune import InputError, load_config
from forktune.data.rendering.renderer import Renderer
from forktune.engine.rewards import RewardInput, build_rewards
from forktune.engine.rewards.base import RewardContext
from forktune.engine.rewards.math import is_right, parse_answer
from tests import support

WORKING = "He earns 2*3=$<<2*3=6>>6 a day, and pays $4 for 12-4=<<12-4=8>>8 pens.\nThat leaves 900+350=$1,250\n"


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        (WORKING + "#### 1250", WORKING + "#### 1,250", True),
        (WORKING + r"So $\boxed{1{,}250}$.", WORKING + "#### 1,250", True),
        (WORKING + "So he has $1,250 left.", 1250, True),
        (WORKING + "So he has $1,251 left.", 1250, False),
        (WORKING + "#### 1249", "1250", False),
        ("#### Step 1\nIt comes to 7.", "7", True),
        ("Add 2 to the answer so far: 4 + 2 = 6\nSo it is 7.\nI hope that helps!", "6", False),
        ("Add 2 to the answer so far: 4 + 2 = 6\nSo it is 7.\nI hope that helps!", "7", True),
        ("The final answer is 7.\nThat took 3 steps.", "7", True),
        ("It is 5 less 2:\n\\[\n2\\sqrt{3}\n\\]", r"2\sqrt{3}", True),
        ("<answer>27</answer>", "27", True),
        ("<answer>18 eggs</answer>", "18", True),
        ("<answer>18 million</answer>", "18", False),
        ("#### Answer: **18 dollars**.", "18", True),
        ("#### **18**", "18", True),
        ("#### 18 bolts.", "19", False),
        (r"<answer> 2\sqrt{3} </answer>", r"\sqrt{12}", True),
        ("It is 2.", r"2\sqrt{3}", False),
        ("It is $2x$.", "2x", True),
        ("It is $2x$.", "2", False),
        ("It is 0.5", r"Halving gives $\boxed{\frac{1}{2}}$, as 4 shows.", True),
        ("It is 18.", "The answer is 18.", True),
        ("It is 0.0000001", 1e-7, True),
        ("It is -$5", "5", False),
        ("It is -$5", "-5", True),
        (r"$\boxed{x < 3}$", "x > 3", False),
        (r"\boxed{3} \boxed{4}", "4", False),
        ("2 * 6 = 12\nAnswer: 2\\sqrt{3}", "2", False),
        ("2 * 6 = 12\nAnswer: 2\\sqrt{3}", r"2\sqrt{3}", True),
        ("**Final Answer:** $\\frac{\\pi}{2}$\n\nI checked it 2 times.", r"\frac{\pi}{2}", True),
        ("Answer:\n\\[\n(3, -1)\n\\]", "(3,-1)", True),
        ("Answer: 2x + 1", "1", False),
        ("Answer: 2x + 1", "1+2x", True),
        ("Answer: C", "C", True),
        ("Answer: $1,250.", "1250", True),
        ("Answer: 18 (dollars)", "18", True),
        ("Answer: 16 - 3 = 13\n13 * 2 = 26", "26", True),
        ("Answer: 3 or 4", "4", False),
        ("Answer: 3 hens lay 2 eggs each.\nSo there are 6.", "6", True),
        ("Answer: 3 hens lay 2 eggs each, which is all.\nSo there are 6.", "6", True),
        ("Answer:\n1. Count the 3 hens.\n2. They lay 6.", "6", True),
        (r"The answer is 2\sqrt{3}.", "2", False),
        (r"So the side is 2\sqrt{3} in all.", "2", False),
        (r"So the side is 2\sqrt{3} in all.", r"\sqrt{12}", True),
        ("The answer is 5.\n\nThis took 3 steps.", "3", False),
        ("The answer is 5.\n\nThis took 3 steps.", "5", True),
        ("The answer is 5 pens in all.\n\nThis took 3 steps.", "5", True),
        ("The answer is 5. This took 3 steps.", "5", True),
        ("The answer is 5.\nNo, that answer is wrong.\nThe answer is 6.", "6", True),
        ("It is 6.\nI hope this answer is useful.", "6", True),
        (r"\boxed{\$18.90}", r"\$18.90", True),
        (r"\boxed{18.9}", r"\$18.90", True),
        (r"\boxed{\$18.80}", r"\$18.90", False),
        (r"\boxed{4.8 \times 10^{-19}}", r"1.6 \times 10^{-19}", False),
        (r"\boxed{16 \cdot 10^{-20}}", r"1.6 \times 10^{-19}", True),
        (r"\boxed{0}", r"1.6 \times 10^{-19}", False),
        (r"\boxed{q = 4.8 \times 10^{-19}}", r"1.6 \times 10^{-19}", False),
        (r"\boxed{(1, 0.0000002)}", "(1, 0.0000001)", False),
        (r"\boxed{0.0000001}", "0", False),
        (r"\boxed{0.05\%}", "0.0005", True),
        (r"\boxed{0.333333}", r"\frac{1}{3}", True),
        (r"It is \boxed{12}. Or perhaps it is really \boxed{15}", "15", False),
        (r"It is \boxed{12}. Or perhaps it is really \boxed{15}", "12", False),
        (r"It is \boxed{\frac{1}{2}}, which we can also write as \boxed{0.5}", "0.5", True),
        (r"One root is \boxed{1}. The other one comes to \boxed{250}.", "250, 1", True),
        (r"\boxed{1} \boxed{250}", "1250", False),
        (r"I put it in \boxed{}: \boxed{\{1, 2\}}", r"\{2, 1\}", True),
        (r"\boxed{7}", r"First $\boxed{3}$ is found, and from that it follows that the sum is $\boxed{7}$.", True),
        ("", "0", False),
    ],
)
def test_math(response, answer, expected):
    assert is_right(response, parse_answer(answer)) == expected


def test_unclosed_formulas_do_not_use_up_the_time_limit():
    assert is_right("\\[ x + 1\n" * 40_000 + "So it is 7.", parse_answer(7))


def test_a_response_that_cannot_be_compared_in_time_is_wrong_and_is_not_printed(monkeypatch, caplog):
    answers = parse_answer(0.5)
    monkeypatch.setattr("forktune.engine.rewards.math._SECONDS", 1)
    monkeypatch.setattr("math_verify.parser.extract_target_from_pred", lambda *_, **__: threading.Event().wait())
    assert not is_right(r"\boxed{0.5}", answers) and not caplog.text


HARMONY = "<|channel|>analysis<|message|>The final answer may be 12"
RESPONSES = {  # and the answer that each gives
    "<think>It may be 12": None,
    r"<think>\boxed{12}</think>It is 15": 15,
    "<think>It is 12</think>": None,
    "It is 12 <think>Or is it 12": None,
    "[THINK]It may be 12": None,
    "[THINK]It is 12[/THINK]": None,
    "<|channel>thought\nThe final answer is 12<channel|>It is 15": 15,
    " to=self<|message|>It is 12": None,
    " to=self<|message|>The final answer is 12<|eom|><|start|>assistant to=user<|message|>It is 15": 15,
    HARMONY: None,
    f"{HARMONY}<|end|><|start|>assistant<|channel|>final<|message|>It is 15.": 15,
    "<|channel|>final<|message|>12": 12,
}


def paid(kind, folder, texts, prompt="?", template=None, **columns):
    """Return what the reward gives each text."""
    renderer = support.renderer_for(folder)
    if template:
        renderer.tokenizer.chat_template = support.template(template)
        renderer = Renderer(renderer.processor, 2048)
    (row,) = support.prepared(renderer, [{"prompt": prompt, **columns}], "prompt", keep_columns=True)
    settings = load_config({"model": {"name": "m"}, "eval_rewards": [kind]}).eval_rewards
    rewards = build_rewards(settings, RewardContext(renderer, None, False, {}, 8), {})
    return rewards.score([RewardInput(row, list(texts), [])])[:, 0].tolist()


CHECKERS = pytest.mark.parametrize(
    "kind",
    [{"type": name, "column": "truth"} for name in ("math", "match")]
    + [{"type": "coverage", "column": "truth", "vocabulary": ["12", "15"]}],
    ids=lambda kind: kind["type"],
)


@CHECKERS
@pytest.mark.parametrize("truth", [12, 15])
def test_reasoning_is_never_paid_for(tiny, kind, truth):
    assert paid(kind, tiny("reasoning"), RESPONSES, truth=truth) == [given == truth for given in RESPONSES.values()]


@CHECKERS
def test_reasoning_that_the_prompt_opens_is_not_paid_for_either(tiny, kind):
    texts = ["It may be 12", "It may be 15</think>It is 12"]
    assert paid(kind, tiny("reasoning"), texts, template="opens_reasoning", truth=12) == [0, 1]
    assert paid(kind, tiny("reasoning"), texts, prompt="Start with <think>", truth=12) == [1, 1]


def test_a_cell_may_hold_a_list_of_answers_as_json(tiny):
    match, math = ({"type": name, "column": "truth"} for name in ("match", "math"))
    assert paid(match, tiny("llama"), ["Paris", "Lutetia", "Rome"], truth='["Paris", "Lutetia"]') == [1, 1, 0]
    assert paid(math, tiny("llama"), ["0.5", "2", "3"], truth='["1/2", "2"]') == [1, 1, 0]
    assert paid(math, tiny("llama"), [r"\boxed{[1, 2]}", "2"], truth="[1, 2]") == [1, 0]


def test_it_works_off_the_main_thread():
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: is_right("1/2", parse_answer(0.5))).result()


def test_it_reads_verls_column_and_gives_no_score_where_there_is_no_answer(train, capsys):
    pair = {"prompt": "?", "chosen": r"\boxed{\frac{1}{2}}", "rejected": "It is 2"}
    rows = [pair | {"reward_model": {"ground_truth": answer}} for answer in ("0.5", "ask your teacher")]
    settings = ["method=modpo", "loss.weights=[1, 1]", "rewards=[{type: math, column: reward_model.ground_truth}]"]
    first = train("llama", *settings, rows=rows).metrics[0]
    assert [first["rewards/chosen"], first["rewards/rejected"]] == [-0.5, 0]
    said = capsys.readouterr().err
    assert "line 2: the math reward finds no answer" in said and "unused columns" not in said


def test_without_the_extra_it_says_what_to_install(train, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r'pip install "\.\[math\]"'):
        train("llama", "method=dapo", "rewards=[{type: math, column: answer}]")
