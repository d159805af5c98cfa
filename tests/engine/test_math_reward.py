import concurrent.futures
import importlib.util

import pytest

from forktune import InputError
from forktune.engine.rewards.math import is_right, parse_answer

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
        (r"<think>\boxed{3}</think>It is 4.", "4", True),
        (r"<think>Perhaps \boxed{4}", "4", False),
        ("<|channel|>final<|message|>7", "7", True),
        ("", "0", False),
    ],
)
def test_math(response, answer, expected):
    assert is_right(response, parse_answer(answer)) == expected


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
