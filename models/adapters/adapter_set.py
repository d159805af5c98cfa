"""Several LoRA adapters on one copy of the base weights: the trained one, the starting one, and rewards'."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any

import peft
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from forktune.data.errors import InputError, first_line
from forktune.models import untrained
from forktune.models.adapters import stored, targets
from forktune.models.adapters.stored import START, TRAINED, LoadedAdapter, StoredAdapter, unwrapped
from forktune.models.adapters.targets import Targets
from forktune.models.families import is_within
from forktune.models.options import LoraOptions
from forktune.models.patches.flags import set_active_adapters

_MERGE_FIRST = "Merge it into its base first, by peft's merge_and_unload or by forktune export."


class Adapters:
    """peft puts its layers inside the model, so the model stays a transformers model and is called as one."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.layers: dict[str, Any] = {}
        self.active: list[str] = []
        self.start: LoadedAdapter | None = None
        self.targets = Targets([], [], [])  # those of the trained adapter
        # peft's layers for experts register their weights anew in each pass, which changes this order.
        self.weight_order = [name for name, _ in model.named_parameters()]
        self._was_tied = _is_tied(model)
        self._wrapper: Any = None

    def load(self, adapter: StoredAdapter, name: str) -> None:
        """Add a saved adapter, frozen. Anything that it holds beside LoRA factors replaces the model's own weights."""
        config = copy.deepcopy(adapter.config)
        config.task_type = None
        stored.resize_vocabulary(self.model, adapter)
        if self.model.device.type == "meta":  # some ways to initialise read the base's weights
            config.init_lora_weights = True
        try:
            self._add(name, config)
        except stored.PEFT_ERRORS as error:
            raise stored.misfit(adapter, first_line(error)) from None
        loaded = stored.load_weights(self._wrapper, adapter, name)
        if name == START:
            self.start = loaded
            if untrained.holds_projector(self.model, loaded.modules_to_save):
                untrained.unmark_projector(self.model.config)
        self._find_layers()

    def create(self, lora: LoraOptions) -> None:
        """Add the adapter to train. Its update starts at 0."""
        if self.start is not None:
            self._check_start_can_be_stacked_on(self.start, lora)
            # peft would insist on the same experts in both, for the sake of names that we work out on saving.
            self.config(START).target_parameters = None
        self.targets = targets.find(self.model, lora)
        layers = self.targets.language + self.targets.towers
        first_layer = self.model.get_submodule(layers[0])
        config = peft.LoraConfig(
            r=lora.r,
            lora_alpha=lora.alpha,
            lora_dropout=lora.dropout,
            use_rslora=lora.use_rslora,
            use_dora=lora.use_dora,
            target_modules=layers,
            target_parameters=self.targets.experts or None,
            # GPT-2 stores its weights transposed.
            fan_in_fan_out=isinstance(getattr(first_layer, "base_layer", first_layer), Conv1D),
        )
        self._add(TRAINED, config)
        self._find_layers()

    def _check_start_can_be_stacked_on(self, start: LoadedAdapter, lora: LoraOptions) -> None:
        """The two must be saved as one adapter of the same base."""
        if start.stored.rewrites_base_layers or not all(is_plain(layer) for layer in self.layers.values()):
            raise InputError(
                f"model.lora stacks only on plain LoRA of linear layers and experts, which {start.stored.folder} is "
                f"not. {_MERGE_FIRST}"
            )
        if lora.use_dora:
            raise InputError(f"model.lora.use_dora cannot be saved as one with {start.stored.folder}. {_MERGE_FIRST}")
        if not lora.token_ids:
            return
        vocabulary_layers = self.vocabulary_paths()
        has_more_than_rows = any(
            is_within(key, vocabulary_layers) != key.endswith("trainable_tokens_delta") for key in start.tensors
        )
        if has_more_than_rows or _is_tied(self.model) != self._was_tied:
            raise InputError(
                "The rows of model.lora.tokens, or of an end-of-turn token that the model never learned, cannot be "
                f"saved together with the embeddings or the head of {start.stored.folder}. {_MERGE_FIRST}"
            )

    def check_can_save_whole(self, module_paths: list[str]) -> None:
        """A module that is saved whole has the updates of its LoRA layers added into its weights."""
        for path, layer in self.layers.items():
            if is_within(path, module_paths) and (not is_plain(layer) or isinstance(layer, ParamWrapper)):
                raise InputError(
                    f"{unwrapped(path)} would be saved whole, but has an adapter that is not plain LoRA. {_MERGE_FIRST}"
                )

    def check_can_merge(self) -> None:
        for path, layer in self.layers.items():
            if self.start and layer.lora_bias.get(START) and layer.get_base_layer().bias is None:
                raise InputError(
                    f"The adapter {self.start.stored.folder} has lora_bias, but {path} has no bias to add it to, so "
                    "the tuned model could not be exported. Start from its base."
                )

    def vocabulary_paths(self) -> list[str]:
        """Return the paths of the embeddings and of the head."""
        paths = {module: path for path, module in self.model.named_modules()}
        return [paths[self.model.get_input_embeddings()], paths[self.model.get_output_embeddings()]]

    def config(self, name: str) -> Any:
        return self._wrapper.peft_config[name]

    def _add(self, name: str, config: Any) -> None:
        if self._wrapper is None:
            self._wrapper = peft.PeftModel(self.model, config, name)
        else:
            self._wrapper.add_adapter(name, config)

    def _find_layers(self) -> None:
        self.layers = {path: layer for path, layer in self.model.named_modules() if isinstance(layer, LoraLayer)}
        self.activate(self.active)

    def activate(self, names: Sequence[str]) -> None:
        self.active = list(names)
        set_active_adapters(self.layers.values(), self.active)

    @contextlib.contextmanager
    def only(self, names: Sequence[str]) -> Iterator[None]:
        before = self.active
        self.activate(names)
        try:
            yield
        finally:
            self.activate(before)

    def trained_modules(self, *kinds: str) -> list[nn.Module]:
        """Return the trained adapter's modules of some kinds, such as `lora_A` or `lora_dropout`."""
        by_adapter = [getattr(layer, kind) for kind in kinds for layer in self.layers.values()]
        return [modules[TRAINED] for modules in by_adapter if TRAINED in modules]

    def merged(self) -> Any:
        """Add the active adapters into the weights, and return the model without peft's layers."""
        self.check_can_merge()
        model = self.model
        embeddings = model.get_input_embeddings()
        head = model.get_output_embeddings()
        if _is_tied(model) and (isinstance(head, LoraLayer) or isinstance(embeddings, LoraLayer)):
            # Each of the two has an update of its own, which must not reach the other.
            getattr(head, "base_layer", head).weight = nn.Parameter(head.weight.detach().clone())
        if not _is_tied(model):
            model.config.tie_word_embeddings = False
            model.config.get_text_config().tie_word_embeddings = False
        return self._wrapper.merge_and_unload(adapter_names=self.active)


def is_plain(layer: Any) -> bool:
    """Say whether a layer's update is scaling × B A, and nothing more."""
    is_matrix = isinstance(layer, ParamWrapper) or isinstance(layer.get_base_layer(), nn.Linear | Conv1D)
    return is_matrix and not layer.lora_variant and not any(layer.lora_bias.values())


def _is_tied(model: Any) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight
