"""The rewards hallucination and coverage."""

from types import SimpleNamespace

import pytest

from forktune import InputError
from forktune.data.log import WarnOnce
from forktune.engine.rewards.base import RewardInput
from forktune.engine.rewards.mentions import Coverage, Hallucination, Vocabulary

WORDS = {"dog": ["puppy"], "hot dog": [], "cat": [], "bus": [], "person": ["man", "people"], "t_shirt": [], "猫": []}


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("Two DOGS and a cat's bowl.", {"dog", "cat"}),
        ("A hot-dog, and hot  dogs.", {"hot dog"}),
        ("Puppies on buses, with people in T-shirts", {"dog", "bus", "person", "t shirt"}),
        ("A catalogue of dogma for a woman in business", set()),
        ("这是一只猫和dog。", {"猫", "dog"}),
    ],
)
def test_whole_words_name_an_object(text, named):
    assert Vocabulary(WORDS).named_in(text) == named


def scores(kind, present, texts):
    context = SimpleNamespace(warn_once=WarnOnce(), renderer=None)
    reward = kind(SimpleNamespace(column="seen", vocabulary=WORDS), context)
    row = SimpleNamespace(place="row 1", example=SimpleNamespace(columns={"seen": present}))
    return reward([RewardInput(row, texts, [], is_sampled=False)])


@pytest.mark.parametrize("present", [["puppy", "Bus"], "dog, bus", '["dog", "bus"]'], ids=str)
def test_the_scores(present):
    texts = ["A dog on a bus.", "A dog, a dog and a cat.", "Nothing."]
    assert scores(Hallucination, present, texts) == [False, True, False]
    assert scores(Coverage, present, texts) == [1, 0.5, 0]


def test_an_empty_scene_has_no_coverage_and_an_unknown_object_is_named(capsys):
    assert (scores(Hallucination, [], ["A cat."]), scores(Coverage, [], ["A cat."])) == ([True], [None])
    assert scores(Coverage, ["cat", "kite"], ["A cat."]) == [1] and '"kite" is not in the' in capsys.readouterr().err
    with pytest.raises(InputError, match=r"row 1: .* a list of names"):
        scores(Coverage, [{"name": "cat"}], ["A cat."])
