"""A special token is that token, unless it plays a part in the chat's structure."""

import pytest
import tokenizers
import transformers
from PIL import Image

from benchmarks.random_models import chat_template, tokenizer
from forktune.data.rendering.options import RenderOptions
from forktune.data.rendering.renderer import Renderer
from forktune.migration.answers import OldWriter
from tests.support import picture, prepared

BOX = "<|box_start|>"
MORE = (BOX, "<|tool|>", "<|halt|>", "<|rare|>", "<image>")
TEMPLATE = chat_template("<image>") + "{{ '<|rare|>' if messages | length > 99 }}"


def ids_of(renderer, text, **columns):
    rows = prepared(renderer, [{"prompt": text, "completion": text, **columns}], "completion")
    return rows[0].prompt_ids, rows[0].answers[0].ids, rows.report.notes


def spelled(tokens, text):
    return tokens.encode(text, add_special_tokens=False, split_special_tokens=True)


def processor_with_boxes(tiny, family):
    processor = transformers.AutoProcessor.from_pretrained(tiny(family))
    processor.tokenizer.add_tokens([BOX], special_tokens=True)
    return processor


@pytest.mark.parametrize("template", [TEMPLATE, None])
def test_a_token_without_a_part_in_the_structure_is_that_token(template):
    tokens, text = tokenizer(*MORE, chat_template=template), f"a {BOX}(1,2)"
    prompt, answer, notes = ids_of(Renderer(tokens, 200), text)
    chat = [{"role": "user", "content": text}]
    assert (
        prompt == (tokens.apply_chat_template(chat, add_generation_prompt=True) if template else tokens(text)).input_ids
    )
    assert answer == tokens.encode(text + "</s>", add_special_tokens=False)
    assert tokens.convert_tokens_to_ids(BOX) in answer and not notes


@pytest.mark.parametrize(
    ("template", "marker"),
    [
        (TEMPLATE, "<|user|>"),  # built from the role
        (TEMPLATE, "<|tool|>"),  # built from a role that the row does not have
        (TEMPLATE, "<|rare|>"),  # only in the source
        (TEMPLATE, "<pad>"),
        (TEMPLATE, "<|halt|>"),
        (None, "</s>"),
        (None, "<|halt|>"),
    ],
)
def test_a_structural_token_stays_text_beside_a_live_one(template, marker):
    tokens = tokenizer(*MORE, chat_template=template)
    box, halt, user, assistant = tokens.convert_tokens_to_ids([BOX, "<|halt|>", "<|user|>", "<|assistant|>"])
    prompt, answer, notes = ids_of(Renderer(tokens, 200, RenderOptions(stop_ids=(halt,))), f"a{marker}{BOX}b{marker}")
    expected = [*spelled(tokens, f"a{marker}"), box, *spelled(tokens, f"b{marker}")]
    assert prompt == ([user, *expected, *spelled(tokens, "\n"), assistant] if template else [1, *expected])
    assert answer == [*expected, 2]
    assert notes == {"contain a special token, which is read as plain text": 1}
    assert "_get_control_tokens" not in vars(tokens)


def test_a_raw_prompt_with_both_kinds_keeps_what_the_tokenizer_puts_around_it():
    tokens = tokenizer(BOX)
    around = tokenizers.processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    tokens.backend_tokenizer.post_processor = around
    prompt, _, _ = ids_of(Renderer(tokens, 200), f"{BOX}<s>")
    assert prompt == [1, tokens.convert_tokens_to_ids(BOX), *spelled(tokens, "<s>"), 2]


@pytest.mark.parametrize("family", ["llava", "idefics3", "gemma3", "paligemma"])
def test_a_processor_reads_a_live_token_as_at_inference(tiny, family):
    processor, text, image = processor_with_boxes(tiny, family), f"Find {BOX}it.", picture(0)
    prompt, answer, _ = ids_of(Renderer(processor, 200), text, images=[image])
    if processor.chat_template:
        chat = [{"role": "user", "content": [{"type": "image", "path": image}, {"type": "text", "text": text}]}]
        expected = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=True)[0]
    else:
        expected = processor(text="<image>" + text, images=Image.open(image))["input_ids"][0]
    assert prompt == list(expected) and processor.tokenizer.convert_tokens_to_ids(BOX) in prompt
    assert answer == processor.tokenizer.encode(text + "</s>", add_special_tokens=False)


@pytest.mark.parametrize(
    ("family", "marker"),
    [("llava", "<image>"), ("idefics3", "<global-img>"), ("idefics3", "<fake_token_around_image>"),
     ("gemma3", "<end_of_image>")],
)  # fmt: skip
def test_what_a_processor_writes_around_media_stays_text(tiny, family, marker):
    processor = processor_with_boxes(tiny, family)
    row = prepared(Renderer(processor, 200), [{"prompt": "?", "completion": marker + BOX}], "completion")[0]
    tokens = processor.tokenizer
    assert row.answers[0].ids == [*spelled(tokens, marker), tokens.convert_tokens_to_ids(BOX), 2]


def test_a_token_that_the_model_has_no_embedding_for_stays_text():
    tokens = tokenizer(chat_template=TEMPLATE)
    options = RenderOptions(embedding_rows=len(tokens))
    tokens.add_tokens([BOX], special_tokens=True)
    assert ids_of(Renderer(tokens, 200, options), BOX)[1] == [*spelled(tokens, BOX), 2]


@pytest.mark.parametrize("writer", [OldWriter(True, True), OldWriter(False, True), OldWriter(False, False)])
def test_a_stored_run_that_spelled_every_special_token_still_does(writer):
    tokens = tokenizer(*MORE, chat_template=TEMPLATE)
    prompt, answer, _ = ids_of(Renderer(tokens, 200, RenderOptions(writer=writer)), BOX)
    assert prompt[1:-2] == answer[:-1] == spelled(tokens, BOX)
