"""Whisper in a pass: an encoder's row for each clip, and a decoder's padded row for each answer.

encoder   [clip 1]      decoder   [prompt | chosen   ]  attends to clip 1
          [clip 2]                [prompt | rejected ]  attends to clip 1
                                  [prompt | chosen ]    attends to clip 2
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from forktune.data.fork import Fork, stack_media
from forktune.models.scoring import layouts
from forktune.models.scoring.layouts import ModelInputs


def lay_out(forks: Sequence[Fork], pad_id: int) -> ModelInputs:
    inputs = layouts.padded([Fork(fork.prompt, fork.answers) for fork in forks], pad_id)
    media = stack_media([fork.media for fork in forks])
    return dataclasses.replace(inputs, media=media, rows_per_audio=[len(fork.answers) for fork in forks])


def arguments(config: Any, given: dict[str, Any], rows_per_audio: list[int] | None = None) -> dict[str, Any]:
    """From a decoder-only model's arguments to Whisper's. Without `rows_per_audio`, each row has a clip of its own."""
    given = dict(given)
    ids = given.pop("input_ids")
    renamed = {"decoder_input_ids": ids, "decoder_attention_mask": given.pop("attention_mask")}
    if "cache" in given:  # it has each row's keys of its clip, but the decoder looks there only if it gets states
        renamed["encoder_outputs"] = (torch.zeros(len(ids), 0, config.d_model, device=ids.device),)
    elif "input_features" not in given:  # a pass that only keeps the ranks in step, or checks the head
        shape = len(rows_per_audio or ids), config.num_mel_bins, 2 * config.max_source_positions
        renamed["input_features"] = torch.zeros(shape, device=ids.device)
    return given | renamed | ({"rows_per_audio": rows_per_audio} if rows_per_audio else {})


def share_cross_attention(model: Any) -> None:
    """Let a pass that has `rows_per_audio` compute a clip's keys and values once. Any other pass is as it was."""
    for layer in model.get_decoder().layers:
        layer.encoder_attn.forward = functools.partial(_by_clip, layer.encoder_attn)


def _by_clip(
    attention: Any,
    hidden_states: Tensor,  # [rows, T, H]
    key_value_states: Tensor,  # [clips, frames, H]
    rows_per_audio: list[int] | None = None,
    **options: Any,
) -> Any:
    """Queries do not see one another, so all those of a clip's rows can attend as one long row."""
    attend = functools.partial(type(attention).forward, attention, **options)
    if rows_per_audio is None:
        return attend(hidden_states, key_value_states)
    outputs = []
    for rows, clip in zip(hidden_states.split(rows_per_audio), key_value_states, strict=True):
        output, _ = attend(rows.flatten(0, 1)[None], clip[None])
        outputs.append(output.view_as(rows))
    return torch.cat(outputs), None
