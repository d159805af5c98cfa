"""A stand-in on loopback that keeps to what vLLM 0.32 answers, and samples with plain transformers and peft."""

import base64
import contextlib
import io
import threading

import numpy as np
import soundfile
import torch
import transformers
from PIL import Image

from forktune.data.fork import Fork
from tests import support
from tests.servers import serving


def error(status, message):
    return status, {"error": {"message": message, "type": "Error", "param": None, "code": status}}


class FakeVllm:
    def __init__(self, base="base", context=512, ignores_adapters=False):
        self.base, self.context, self.ignores_adapters = base, context, ignores_adapters
        self.source, self.version, self.whole = base, "default", None  # of the weights that no adapter changes
        self.adapters, self.loaded, self.requests = {}, [], []
        self.before_completing = lambda: None
        self.logprob_offset = 0
        self.most_tokens, self.unfinished = None, "length"
        self.lock = threading.Lock()

    def __call__(self, path, body, headers):
        with self.lock:
            return getattr(self, path.rpartition("/")[2])(body)

    def models(self, body):
        adapters = [{"id": name, "parent": "base", "max_model_len": None} for name in self.adapters]
        base = {"id": "base", "root": self.base, "parent": None, "max_model_len": self.context}
        return 200, {"data": [base, *adapters]}

    def load_lora_adapter(self, body):
        name = body["lora_name"]
        if name in self.adapters:
            return error(400, f"The lora adapter '{name}' has already been loaded.")
        self.adapters[name] = support.plain_model(self.base if self.ignores_adapters else body["lora_path"])
        self.loaded.append(name)
        return 200, f"Success: LoRA adapter '{name}' added successfully."

    def unload_lora_adapter(self, body):
        if self.adapters.pop(body["lora_name"], None) is None:
            return error(404, "The lora adapter cannot be found.")
        return 200, "Success: LoRA adapter removed successfully."

    def collective_rpc(self, body):
        assert body["method"] == "reload_weights"
        self.source = body["kwargs"]["weights_path"]
        self.whole = support.plain_model(self.source)
        self.loaded.append(self.source)
        return 200, {"results": [None]}

    def update_weight_version(self, body):
        self.version = body["new_version"]
        return 200, {"success": True}

    def weight_info(self, body):
        return 200, {"weight_version": self.version}

    def reset_encoder_cache(self, body):
        return 200, ""

    def completions(self, body):
        return self._sampled(body, Fork(body["prompt"], []), lambda values: {"token_logprobs": values})

    def generate(self, body):
        fork = self._processed(body["token_ids"], body["content_parts"])
        status, reply = self._sampled(
            body | body["sampling_params"], fork, lambda values: {"content": [{"logprob": one} for one in values]}
        )
        return status, reply | {"prompt_token_ids": fork.prompt}

    def _processed(self, ids, parts):
        """Each placeholder is repeated as often as the processor repeats it for its medium alone."""
        processor = transformers.AutoProcessor.from_pretrained(self.base)
        (kind,) = {part["type"].removesuffix("_url") for part in parts}
        token = getattr(processor, f"{kind}_token")
        placeholder = processor.tokenizer.convert_tokens_to_ids(token)

        def of(media):
            keywords = {"image": {"images": media}, "audio": {"audio": media, "sampling_rate": 16_000}}
            given = keywords.get(kind, {"videos": media, "do_sample_frames": False})
            return processor(text=token * len(media), **given, return_tensors="pt")

        media = [_decoded(kind, part["url"]) for part in parts]
        assert ids.count(placeholder) == len(media)
        counts = (int((of([one]).input_ids == placeholder).sum()) for one in media)
        expanded = [one for own in ids for one in [own] * (next(counts) if own == placeholder else 1)]
        per_token = ("input_ids", "attention_mask", "mm_token_type_ids")
        return Fork(expanded, [], {name: tensor for name, tensor in of(media).items() if name not in per_token})

    @torch.no_grad()
    def _sampled(self, body, fork, as_logprobs):
        if failure := self.before_completing():
            return failure
        if body["model"] == "base":
            model = self.whole = self.whole or support.plain_model(self.source)
        elif (model := self.adapters.get(body["model"])) is None:
            return error(404, f"The model `{body['model']}` does not exist.")
        self.requests.append(body)
        choices = []
        for index in range(body["n"]):
            draws = np.random.default_rng(body["seed"] + index).random(self.most_tokens or body["max_tokens"])
            ids = support.plain_sample(model, fork, draws, body["temperature"] or 1e-6, body["stop_token_ids"])
            logits = support.plain_pass(model, fork, ids).logits[0, -len(ids) - 1 : -1]
            logits[:, [int(token) for token in body["logit_bias"]]] -= 100
            logprobs = (logits.log_softmax(-1)[range(len(ids)), ids] + self.logprob_offset).tolist()
            reason = "stop" if ids[-1] in body["stop_token_ids"] else self.unfinished
            choices.append(
                {"index": index, "token_ids": ids, "logprobs": as_logprobs(logprobs), "finish_reason": reason}
            )
        return 200, {"choices": choices}


def _decoded(kind, url):
    files = [io.BytesIO(base64.b64decode(part)) for part in url.split(",")[1:]]
    if kind == "audio":
        return soundfile.read(files[0], dtype="float32")[0]
    return Image.open(files[0]) if kind == "image" else np.stack([Image.open(file) for file in files])


@contextlib.contextmanager
def vllm(*arguments, **options):
    """Yield the stand-in, and the override that names it."""
    fake = FakeVllm(*arguments, **options)
    with serving(fake) as url:
        yield fake, f"rollout.server={url}"
