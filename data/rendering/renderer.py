"""Examples to token ids and media tensors, through the model's own processor and chat template."""

import json
import re
import threading
from collections import Counter
from typing import Any

import jinja2
import torch
from torch import Tensor

from forktune.data.answer import Answer
from forktune.data.errors import BadRow, InputError, SkipRow, first_line
from forktune.data.example import Example, Message, Row, text_message, text_of
from forktune.data.fork import Fork
from forktune.data.media import decoding
from forktune.data.media.decoding import Decoded
from forktune.data.storage import digest

_PER_TOKEN_OUTPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "labels")
_PROBE = "Forktune probe"
_ANCHOR = "\0"  # a character that merges with nothing


class Renderer:
    """The prompt is encoded as at inference. Each answer is encoded apart from it, so no token spans the two."""

    def __init__(self, processor: Any, max_length: int) -> None:
        self.processor = processor
        self.tokenizer = tokenizer = getattr(processor, "tokenizer", processor)
        self.max_length = max_length
        self.template = processor.chat_template or tokenizer.chat_template
        self.extractor = getattr(processor, "feature_extractor", None)
        self.sampling_rate: int = getattr(self.extractor, "sampling_rate", 16_000)
        self.placeholders = {
            kind: str(token)
            for kind, part in (("image", "image_processor"), ("audio", "feature_extractor"))
            if hasattr(processor, part) and (token := getattr(processor, f"{kind}_token", None))
        }
        self.notes: Counter[str] = Counter()  # things that were handled, but that the user should hear of
        # A tokenizer's options are state that it sets on each call, and media are loaded on another thread.
        self._lock = threading.RLock()
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self._anchor_ids = self._tokenize(_ANCHOR)
        self._adds_space = self._tokenize(_ANCHOR + "a") != self._anchor_ids + self._tokenize("a")
        self._answer_lead, self.end_of_turn = self._probe_template()
        self._control_ids = {self.end_of_turn, *tokenizer.convert_tokens_to_ids(list(self.placeholders.values()))}

    @property
    def fingerprint(self) -> str:
        """A hash of everything that decides the ids."""
        if hasattr(self.tokenizer, "backend_tokenizer"):
            vocabulary = self.tokenizer.backend_tokenizer.to_str()
        else:
            vocabulary = self.tokenizer.get_vocab()
        settings = self.processor.to_dict() if self.processor is not self.tokenizer else None
        return digest(vocabulary, self.tokenizer.special_tokens_map, settings, self.template, self.max_length)

    def row(self, place: str, example: Example, reserve: int = 1, index: int = 0) -> Row:
        """Encode an example. The prompt is never cut, and must leave `reserve` tokens; answers lose their ends."""
        decoded = self.decode(example)
        prompt, _ = self._prompt(example, decoded)
        if example.corrupted:
            self._prompt(example, decoded | decoding.decode(example.corrupted, self.sampling_rate))
        whole = [self._answer(example, answer) for answer in example.answers]
        needed = len(prompt) + max(map(len, whole), default=reserve)
        room = self.max_length - len(prompt)
        if len(whole) == 2 and whole[0] == whole[1]:
            raise SkipRow("the answers are equal")
        if room < reserve:
            detail = f"the prompt has {len(prompt)} tokens, and the row needs a max_length of {needed}"
            raise SkipRow("the prompt leaves no room for an answer", detail, needed)
        # A cut answer loses its end-of-turn with the rest, so the model never learns to stop where we cut.
        answers = [answer[:room] for answer in whole]
        if len(answers) == 2 and answers[0] == answers[1]:
            raise SkipRow("the answers are equal after cutting", f"the row needs a max_length of {needed}", needed)
        if answers != whole:
            self.notes["have an answer that was cut at max_length"] += 1
        if [self.end_of_turn] in whole:
            self.notes["have an empty answer"] += 1
        if self._has_special(example.prompt + example.answers):
            self.notes["contain a special token, which is read as plain text"] += 1
        if whole and any(message["role"] == "assistant" for message in example.prompt):
            self.notes["have earlier assistant turns, which are context and not scored"] += 1
        return Row(place, example, prompt, [Answer(ids) for ids in answers], index)

    def decode(self, example: Example) -> Decoded:
        return decoding.decode(example.media, self.sampling_rate)

    def fork(self, row: Row, decoded: Decoded | None = None) -> Fork:
        """Return the row as the model takes it, with its own media or with `decoded` in their place."""
        if not row.example.media:
            return Fork(row.prompt_ids, row.answers)
        try:
            prompt, tensors = self._prompt(row.example, decoded or self.decode(row.example))
        except (BadRow, SkipRow) as problem:
            raise InputError(f"{row.place}: {problem}") from None
        return Fork(prompt, row.answers, tensors)

    def whole_fork(self, example: Example) -> Fork:
        """Encode an example that was not prepared for this model, such as one for a reward to score. Nothing is cut."""
        prompt, tensors = self._prompt(example, self.decode(example))
        return Fork(prompt, [Answer(self._answer(example, answer)) for answer in example.answers], tensors)

    def text(self, ids: list[int], special: bool = False) -> str:
        with self._lock:
            return self.tokenizer.decode(ids, skip_special_tokens=not special)

    def response_text(self, ids: list[int]) -> str:
        """Decode a sampled answer, without the space that the template puts before every answer."""
        return self.text(ids).removeprefix(self._answer_lead)

    def _tokenize(self, text: str) -> list[int]:
        with self._lock:
            return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def _has_special(self, messages: list[Message]) -> bool:
        return any(self._special.search(text_of(message)) for message in messages)

    def _chat(self, messages: list[Message], decoded: Decoded) -> list[Message]:
        """Return messages as templates expect them: parts for a multimodal processor, strings for a tokenizer."""
        if self.processor is self.tokenizer:
            return [{**message, "content": text_of(message)} for message in messages]
        queues = {kind: iter(values) for kind, values in decoded.items()}

        def filled(part: dict[str, Any]) -> dict[str, Any]:
            return {**part, part["type"]: next(queues[part["type"]])} if part["type"] in queues else part

        return [{**message, "content": [filled(part) for part in message["content"]]} for message in messages]

    def _render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        return self.processor.apply_chat_template(
            self._chat(messages, {}),
            chat_template=self.template,
            tools=tools,
            tokenize=False,
            add_generation_prompt=prompt,
        )

    def _probe_template(self) -> tuple[str, int]:
        """Find the white space that the template puts before an answer, and the token that it ends one with."""
        lead, terminator = "", self.tokenizer.eos_token_id
        if self.template:
            question = [text_message("user", "?")]
            try:
                prompt = self._render(question, prompt=True)
                before, found, after = self._render([*question, text_message("assistant", _PROBE)]).partition(_PROBE)
            except (jinja2.TemplateError, TypeError) as error:
                raise InputError(f"The chat template fails: {first_line(error)}. Fix model.chat_template.") from None
            if not found:
                raise InputError("The chat template leaves out the assistant's text. Fix model.chat_template.")
            if before.startswith(prompt) and before[len(prompt) :].isspace():
                lead = before[len(prompt) :]
            with self._lock:
                closing = self.tokenizer.encode(after.strip(), add_special_tokens=False)
            if closing and closing[0] in self.tokenizer.added_tokens_decoder:
                terminator = closing[0]
        if terminator is None:
            raise InputError("The tokenizer has no end-of-text token. Give a model.chat_template that ends each turn.")
        return lead, terminator

    def _prompt(self, example: Example, decoded: Decoded) -> tuple[list[int], dict[str, Tensor]]:
        for clip in decoded.get("audio", []):
            self._check_clip(len(clip))
        try:
            with self._lock:
                inputs = self._templated(example, decoded) if self.template else self._raw(example, decoded)
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            raise BadRow(f"the model's processor refuses this prompt: {first_line(error)}") from None
        ids = inputs["input_ids"]
        ids = ids[0].tolist() if isinstance(ids, Tensor) else ids
        if ids[:2] == [self.tokenizer.bos_token_id] * 2:
            ids = ids[1:]
        if not ids:
            raise BadRow("the prompt has no tokens. Fill it in.")
        tensors = {key: value for key, value in inputs.items() if key not in _PER_TOKEN_OUTPUTS}
        for kind in decoded:
            if self.tokenizer.convert_tokens_to_ids(self.placeholders[kind]) not in ids:
                raise BadRow(f"the chat template leaves out the {kind}. Give a model.chat_template that shows it.")
        return ids, {key: torch.as_tensor(value) for key, value in tensors.items()}

    def _check_clip(self, samples: int) -> None:
        seconds, window = samples / self.sampling_rate, getattr(self.extractor, "n_samples", samples)
        if samples > window:  # the extractor would cut it without a word
            detail = f"the clip lasts {seconds:.1f} s, and the encoder hears {window / self.sampling_rate:g} s"
            raise SkipRow("a clip is longer than the encoder's window", detail)
        if samples <= 2 * getattr(self.extractor, "hop_length", 0):  # fewer than three frames pool to nothing
            raise SkipRow("a clip is too short to give a token", f"the clip lasts {seconds:.3f} s")

    def _templated(self, example: Example, decoded: Decoded) -> Any:
        if example.tools and "tools" not in str(self.template):
            raise BadRow("the row has tools, but the chat template would leave them out. Set model.chat_template.")
        if any("tool_calls" in message for message in example.prompt + example.answers) and (
            "tool_calls" not in str(self.template)
        ):
            raise BadRow("the row has tool calls, but the chat template would leave them out. Set model.chat_template.")
        # PaliGemma's processor refuses a prompt without a picture; its tokenizer does not.
        text_only = self.processor is self.tokenizer or (not decoded and self._needs_image)
        return (self.tokenizer if text_only else self.processor).apply_chat_template(
            self._chat(example.prompt, decoded),
            chat_template=self.template,
            tools=example.tools,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors=None if text_only else "pt",
            sanitize_control_tokens=self._has_special(example.prompt),
        )

    @property
    def _needs_image(self) -> bool:
        return type(self.processor).__name__ == "PaliGemmaProcessor"

    def _raw(self, example: Example, decoded: Decoded) -> Any:
        if len(example.prompt) > 1 or example.tools:
            raise InputError(
                "The data has chats, a system prompt or tools, but the model has no chat template. "
                "Give it one with model.chat_template."
            )
        text = "".join(self.placeholders.get(part["type"]) or part["text"] for part in example.prompt[0]["content"])
        has_special = self._has_special(example.prompt)
        if has_special and (decoded or self._needs_image):
            raise BadRow("the prompt's text contains one of the model's special tokens. Remove it.")
        if decoded:
            audio = {"audio": decoded["audio"], "sampling_rate": self.sampling_rate} if "audio" in decoded else {}
            images = {"images": [decoded["image"]]} if "image" in decoded else {}
            return self.processor(text=[text], **images, **audio, return_tensors="pt")
        if self._needs_image:  # what its processor writes after the pictures
            text = f"{self.tokenizer.bos_token}{text}\n"
        return self.tokenizer(text, split_special_tokens=has_special, verbose=False)

    def _answer(self, example: Example, answer: Message) -> list[int]:
        if answer.keys() & {"tool_calls", "reasoning_content", "thinking"}:
            return self._structured_answer(example, answer)
        text = text_of(answer)
        text = self._answer_lead + text if text else ""
        # After an anchor, since SentencePiece would start the answer with a space that it does not have.
        ids = self._tokenize(_ANCHOR + text)[len(self._anchor_ids) :] if self._adds_space else self._tokenize(text)
        if control := self._control_ids.intersection(ids):
            raise BadRow(f"an answer contains the control token {self.text(list(control), special=True)}. Remove it.")
        return [*ids, self.end_of_turn]

    def _structured_answer(self, example: Example, answer: Message) -> list[int]:
        """Only the template knows how to write tool calls and reasoning, so take them from its rendering."""
        if not self.template or self._special.search(json.dumps(answer, ensure_ascii=False, default=str)):
            raise BadRow("an answer with tool calls or reasoning needs a chat template, and no special tokens in it.")
        try:
            prompt = self._render(example.prompt, example.tools, prompt=True)
            whole = self._render([*example.prompt, answer], example.tools)
        except (jinja2.TemplateError, TypeError) as error:
            raise BadRow(f"the chat template refuses this answer: {first_line(error)}") from None
        if not whole.startswith(prompt):
            raise BadRow("the chat template does not write this answer after the prompt. Give the answer as text.")
        with self._lock:
            ids = self.tokenizer.encode(whole[len(prompt) :].rstrip(), add_special_tokens=False)
        if self.end_of_turn in ids:
            return ids[: ids.index(self.end_of_turn) + 1]
        return ids if ids and ids[-1] in self.tokenizer.all_special_ids else [*ids, self.end_of_turn]
