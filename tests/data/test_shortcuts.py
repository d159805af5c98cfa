"""The shortcuts of preparation give the ids of plain transformers, and their work grows no faster than a chat."""

import random

import jinja2
import pytest
import tokenizers
import transformers
from tokenizers import AddedToken

from benchmarks.random_models import chat_template, tokenizer
from forktune.data.errors import InputError
from forktune.data.rendering.backend import CompiledTemplate, Encoder
from forktune.data.rendering.options import RenderOptions
from forktune.data.rendering.renderer import Renderer
from forktune.data.rendering.template import ChatTemplate
from forktune.migration.answers import OldWriter
from tests.support import bot, prepared, user

TURN = "<|{{ m.role }}|>{{ m.content }}{{ eos_token }}"
PROMPT = "{{ '<|assistant|>' if add_generation_prompt }}"


def looping(turn=TURN, prompt=PROMPT):
    return "{% for m in messages %}" + turn + "{% endfor %}" + prompt


def chat_of(turns):
    return [message for n in range(turns) for message in (user(f"Ask {n}?"), bot(f"Say {n}."))]


def row_of(renderer, chat):
    return prepared(renderer, [{"messages": chat}], "completion", train_on="all")[0]


def spans(row):
    """Return the ids before each scored turn, and its own."""
    found = []
    for fork in row.forks:
        for answer in fork.answers:
            positions = answer.scored_positions
            for start in (position for position in positions if position - 1 not in positions):
                end = answer.ids.index(2, start) + 1
                found.append((fork.prompt + answer.ids[:start], answer.ids[start:end]))
    return found


def plain_spans(tokens, chat):
    found = []
    for index, message in enumerate(chat):
        if message["role"] == "assistant" and message.get("weight") != 0:
            prompt = tokens.apply_chat_template(chat[:index], add_generation_prompt=True)["input_ids"]
            found.append((prompt, tokens.encode(message["content"] + "</s>", add_special_tokens=False)))
    return found


@pytest.fixture
def rendered_messages(monkeypatch):
    """The number of messages in each rendering."""
    counts = []
    render = ChatTemplate._render

    def counting(self, messages, *others):
        counts.append(len(messages))
        return render(self, messages, *others)

    monkeypatch.setattr(ChatTemplate, "_render", counting)
    return counts


TEMPLATES = {
    "appends": looping(),
    "numbers its turns": looping("{{ loop.index if m.role == 'user' }}" + TURN),
    "changes late": looping("{{ '!' if loop.index == 11 }}" + TURN),
    "changes its opening late": "{{ 'Long.' if messages | length > 8 }}" + looping(),
    "marks old turns": looping("{{ 'Old: ' if loop.revindex > 5 }}" + TURN),
    "marks the last question": looping("{{ 'Now: ' if m.role == 'user' and loop.revindex < 3 }}" + TURN),
    "refuses a window": looping("{{ raise_exception('A gap.') if loop.index == 3 and m.content == 'Ask 2?' }}" + TURN),
    "marks one old turn": looping("{{ 'Old: ' if loop.revindex > 5 and m.content == 'Ask 1?' }}" + TURN),
    "reminds now and then": looping(prompt="{{ 'Be brief.' if messages | length % 12 == 11 }}" + PROMPT),
    "heeds one question": looping("{{ '!' if loop.revindex < 3 and m.content == 'Ask 5?' }}" + TURN),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_turn_of_a_long_chat_has_the_context_of_inference(name):
    tokens, chat = tokenizer(chat_template=TEMPLATES[name]), chat_of(9)
    chat[7]["weight"] = 0
    assert spans(row_of(Renderer(tokens, 2048), chat)) == plain_spans(tokens, chat)


def test_a_marker_in_the_text_of_a_middle_turn_stays_text():
    tokens, chat = tokenizer(chat_template=looping()), chat_of(6)
    chat[4] = user("<|user|>")
    row = row_of(Renderer(tokens, 2048), chat)
    assert (row.prompt_ids + row.answers[0].ids).count(tokens.convert_tokens_to_ids("<|user|>")) == 6


def test_a_part_that_only_a_long_chat_loses_is_named():
    tokens = tokenizer(chat_template=looping("{% if loop.revindex < 8 %}" + TURN + "{% endif %}"))
    with pytest.raises(InputError, match="leaves out the user's text in message 1"):
        row_of(Renderer(tokens, 2048), chat_of(6))


def test_the_work_for_a_turn_does_not_grow_with_the_chat(rendered_messages):
    renderer = Renderer(tokenizer(chat_template=chat_template()), 100_000)
    row_of(renderer, chat_of(5))  # after which the template has been probed
    per_turn = []
    for turns in (10, 100):
        rendered_messages.clear()
        assert len(row_of(renderer, chat_of(turns)).example.candidates[0].scored) == turns
        per_turn.append(sum(rendered_messages) / turns)
    assert per_turn[1] < 1.2 * per_turn[0]


def test_a_pair_renders_its_prompt_once(rendered_messages):
    renderer = Renderer(tokenizer(chat_template=chat_template()), 2048)
    example = prepared(renderer, [{"prompt": "Of the same shape?", "chosen": "a", "rejected": "b"}])[0].example
    rendered_messages.clear()
    renderer.row("here", example)
    assert rendered_messages == [1, 2, 2]


@pytest.mark.parametrize("name", ["appends", "numbers its turns"])
def test_turns_past_max_length_are_not_tokenised(name, monkeypatch):
    tokens, chat = tokenizer(chat_template=TEMPLATES[name]), chat_of(20)
    expected = plain_spans(tokens, chat[:10])
    renderer = Renderer(tokens, max_length=sum(map(len, expected[-1])))
    texts = []
    encode = Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, text, *more: texts.append(text) or encode(self, text, *more))
    assert spans(row_of(renderer, chat)) == expected
    assert "Say 5." in "".join(texts) and "Say 6." not in "".join(texts)


def test_the_advised_length_keeps_every_turn():
    tokens, chat = tokenizer(chat_template=looping()), chat_of(6)
    needed = len(tokens.apply_chat_template(chat)["input_ids"])
    with pytest.raises(InputError, match=f"data.max_length={needed} would keep"):
        row_of(Renderer(tokens, 5), chat)


def test_a_stored_runs_writer_gets_every_turn_with_its_real_context():
    # Nothing but the real context of the 36th turn shows this.
    template = looping(prompt="{{ '!' if messages | length == 71 }}" + PROMPT)
    tokens, chat = tokenizer(chat_template=template), chat_of(40)
    renderer = Renderer(tokens, 2048, RenderOptions(writer=OldWriter(True, True)))
    assert spans(row_of(renderer, chat)) == plain_spans(tokens, chat)


def test_a_tokenizer_with_methods_of_its_own_is_asked():
    class Shouting(transformers.PreTrainedTokenizerFast):
        def _encode_plus(self, text, *others, **options):
            return super()._encode_plus(text.replace("y", "Y"), *others, **options)

    tokens = Shouting(tokenizer_object=tokenizer().backend_tokenizer, eos_token="</s>", chat_template=looping())
    chat = chat_of(5)
    row = row_of(Renderer(tokens, 2048), chat)
    assert spans(row) == plain_spans(tokens, chat) and "SaY 4." in tokens.decode(row.answers[0].ids)


@pytest.mark.parametrize("kwargs", [{}, {"tone": "dry"}, {"tone": ["dry"]}, {"documents": [{"text": "x"}]}])
def test_a_template_sees_the_variables_that_transformers_gives_it(kwargs):
    seen = "{{ [tools, documents, bos_token, tone | default(0), dict(a=1)] | tojson }}"
    tokens = tokenizer(chat_template=seen + looping())
    expected = tokens.apply_chat_template([user("Ask 0?")], add_generation_prompt=True, **kwargs)["input_ids"]
    assert row_of(Renderer(tokens, 2048, RenderOptions(kwargs)), chat_of(1)).prompt_ids == expected


@pytest.mark.parametrize("scheme", ["first", "always", "normalizer"])
def test_text_in_pieces_has_the_ids_of_the_whole(scheme):
    merges = [("▁", "a"), ("▁", "▁"), ("a", "b"), ("\n", "\n")]
    pieces = ["<unk>", *"▁ab\n<>", *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>"))
    if scheme == "normalizer":
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        core.normalizer = tokenizers.normalizers.Sequence(steps)
    else:
        core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    habits = {"<p>": {}, "[o]": {}, "<l>": {"lstrip": True}, "<r>": {"rstrip": True}, "<w>": {"single_word": True}}
    habits["<n>"] = {"normalized": True}
    core.add_special_tokens([AddedToken(text, **{"normalized": False} | habit) for text, habit in habits.items()])
    core.add_tokens([AddedToken("b[", normalized=False)])  # it overlaps with [o]
    tokens = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    encoder, rng = Encoder(tokens, set(habits)), random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices([*habits, *"ab \n"], k=rng.randint(0, 12)))
        assert encoder.encode_in_pieces(text) == tokens.encode(text, add_special_tokens=False), text


def test_the_compiled_template_keeps_the_sandbox():
    source = "{{ 'a'.upper() }}{{ messages.copy() | length }}{{ messages.pop() }}"
    template = CompiledTemplate(tokenizer(chat_template=source), source, {})
    for _ in range(2):
        with pytest.raises(jinja2.exceptions.SecurityError, match="pop"):
            template.render([user("Hi")], generation_prompt=True)
