"""How well a contrastive model (CLIP, SigLIP) finds that a response describes its class's or row's images."""

from collections.abc import Sequence

import torch
import transformers
from torch import Tensor
from torch.nn.functional import normalize

from forktune.data import limits
from forktune.data.cache import Dependencies, file_digest
from forktune.data.column_names import lookup, normalise
from forktune.data.errors import BadRow, InputError, nearest
from forktune.data.example import MediaFile
from forktune.data.media import decoding
from forktune.data.media.modalities import MODALITIES
from forktune.data.rendering.renderer import processor_dependencies
from forktune.data.row import Row
from forktune.data.sources.opening import class_folders
from forktune.data.storage import digest
from forktune.engine.config import reward_schema
from forktune.engine.distributed.score_cache import ScoreCache
from forktune.engine.rewards.base import Reward, RewardContext, RewardInput, in_batches
from forktune.engine.rewards.reasoning import final_answers
from forktune.engine.store.saved_step import find_model
from forktune.models.io.loading import load_strict

_IMAGES_A_PASS = 16


class Clip(Reward):
    """exp(logit_scale) × the mean cosine between the response's embedding and the images'."""

    def __init__(self, settings: reward_schema.ClipReward, context: RewardContext) -> None:
        self.settings = settings
        self.warn_once = context.warn_once
        self.renderer = context.renderer
        self.classes = None if settings.images is None else images_by_class(settings.images, settings.images_per_class)
        location = find_model(settings.name, trust_remote_code=context.trust_remote_code)
        device = context.runtime.device
        dtype = torch.float16 if device.type == "cuda" else torch.float32
        self.model = load_strict(transformers.AutoModel, location, "a contrastive model", dtype=dtype).to(device)
        embeds_both = hasattr(self.model, "get_image_features") and hasattr(self.model, "get_text_features")
        if not embeds_both or not (hasattr(self.model, "logit_scale") or hasattr(self.model, "temperature")):
            raise InputError(
                f"{settings.name} does not embed both images and text. Choose a model like CLIP or SigLIP."
            )
        self.processor = transformers.AutoProcessor.from_pretrained(location.base, **location.options)
        of_model = location.dependencies() | processor_dependencies(self.processor)
        of_model = of_model.computed_with(device=device.type, dtype=dtype)
        self.embeddings = ScoreCache(of_model.computed_with(result="images' embeddings"))
        images = digest({name: [file.digest for file in files] for name, files in (self.classes or {}).items()})
        self.dependencies = of_model.computed_with(column=settings.class_column) | Dependencies({"pictures": images})

    @torch.no_grad()
    def __call__(self, groups: Sequence[RewardInput]) -> list[float]:
        if not groups:
            return []
        targets = []
        for group in groups:
            targets += [self._target(group.row)] * len(group.texts)
        texts = [text for group in groups for text in final_answers(group, self.renderer)]
        embedded = in_batches(self.settings.name, self._embed_texts, texts, len(texts))  # [responses, D]
        mean_cosines = (embedded * torch.stack(targets).to(embedded.device)).sum(-1)
        return (self._scale * mean_cosines).tolist()

    @property
    def _scale(self) -> Tensor:
        if hasattr(self.model, "logit_scale"):
            return self.model.logit_scale.float().exp()
        return 1 / self.model.temperature.float()  # as ALIGN has it

    def _embed_texts(self, texts: Sequence[str]) -> Tensor:
        # SigLIP pools its last position, so it must be padded to full length as in its training. CLIP does not mind.
        limit = self.model.config.text_config.max_position_embeddings
        inputs = self.processor.tokenizer(
            texts, padding="max_length", truncation=True, max_length=limit, return_tensors="pt"
        )
        # The last position may be an end-of-text token that is also the pad, so look at the one before it.
        if (inputs["input_ids"][:, -2] != self.processor.tokenizer.pad_token_id).any():
            self.warn_once("cut clip", f"The reward {self.settings.name} sees only a response's first {limit} tokens.")
        if "siglip" in self.model.config.model_type:  # it was trained without a mask
            inputs.pop("attention_mask", None)
        features = self.model.get_text_features(**inputs.to(self.model.device)).pooler_output
        return normalize(features.float(), dim=-1)

    def _target(self, row: Row) -> Tensor:
        """The mean of the images' unit embeddings. Its dot product with a text's is their mean cosine."""
        files = images_for(row, self.settings, self.classes)
        key = digest([file.decoded_key for file in files])
        if key not in self.embeddings.values:
            embedded = in_batches(self.settings.name, self._embed_images, files, _IMAGES_A_PASS)
            self.embeddings.add({key: embedded.mean(0).tolist()})
        return torch.tensor(self.embeddings.values[key])

    def _embed_images(self, files: Sequence[MediaFile]) -> Tensor:
        try:
            inputs = self.processor.image_processor([decoding.load_image(file) for file in files], return_tensors="pt")
        except BadRow as problem:
            raise InputError(f"The clip reward's {problem}") from None
        features = self.model.get_image_features(**inputs.to(self.model.device, self.model.dtype)).pooler_output
        return normalize(features.float(), dim=-1)


def images_for(
    row: Row, settings: reward_schema.ClipReward, classes: dict[str, list[MediaFile]] | None
) -> list[MediaFile]:
    if classes is None:
        if "image" not in row.example.media:
            raise InputError(f"{row.place}: the clip reward needs the row's image, or images: a folder of classes.")
        return row.example.media["image"]
    name = normalise(lookup(row.example.columns, settings.class_column))
    if name not in classes:
        raise InputError(f"{row.place}: {settings.images} has no folder {name}. {nearest(name, classes)}")
    return classes[name]


def images_by_class(root: str, count: int) -> dict[str, list[MediaFile]]:
    classes = {}
    for name, folder in class_folders(root).items():
        files = [path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() in MODALITIES["image"].endings]
        if not files:
            raise InputError(f"{folder} has no images. Add some, or remove the folder.")
        classes[normalise(name)] = [
            MediaFile(str(path), file_digest(path), max_pixels=limits.IMAGE_PIXELS) for path in files[:count]
        ]
    return classes
