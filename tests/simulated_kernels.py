"""Stand-ins for the kernels that only CUDA has. Each computes its formula, and refuses what the real one refuses."""

import itertools

import torch
import torch.nn.attention.varlen

aten = torch.ops.aten


def _scores(query, key, scale, is_causal=False, bias=None, window=-1):
    """From [heads, tokens, D] to float32 scores. As in FlashAttention, the last query is at the last key."""
    scores = scale * query.float() @ _for_each_head(key, query).mT + (0 if bias is None else bias)
    ages = torch.arange(key.shape[1] - query.shape[1], key.shape[1])[:, None] - torch.arange(key.shape[1])
    return scores.masked_fill((ages < 0) & is_causal | (ages > window) & (window >= 0), -torch.inf)


def _for_each_head(states, query):
    return states.float().repeat_interleave(len(query) // len(states), 0)


def _forward(query, key, value, scale, **mask):
    scores = _scores(query, key, scale, **mask)
    return (scores.softmax(-1) @ _for_each_head(value, query)).to(query.dtype), scores.logsumexp(-1)


def _backward(gradient, query, key, value, output, lse, scale, **mask):
    weights = (_scores(query, key, scale, **mask) - lse[..., None]).exp()
    of_weights = gradient.float() @ _for_each_head(value, query).mT
    of_scores = scale * weights * (of_weights - (gradient.float() * output).sum(-1, keepdim=True))
    of_key, of_value = of_scores.mT @ query.float(), weights.mT @ gradient.float()
    by_key_head = [one.unflatten(0, (len(key), -1)).sum(1) for one in (of_key, of_value)]
    return [one.to(query.dtype) for one in (of_scores @ _for_each_head(key, query), *by_key_head)]


def _sequences(query, key, value, query_bounds, key_bounds, most_queries, most_keys):
    assert query.dtype == key.dtype == value.dtype != torch.float32 and query.shape[-1] % 8 == 0
    assert all(one.stride(-1) == 1 for one in (query, key, value))
    assert query_bounds.dtype == key_bounds.dtype == torch.int32 and query_bounds.shape == key_bounds.shape
    assert query_bounds.is_contiguous() and key_bounds.is_contiguous() and query_bounds[-1] == len(query)
    assert query_bounds.diff().max() <= most_queries and key_bounds.diff().max() <= most_keys
    slices = [itertools.starmap(slice, itertools.pairwise(one.tolist())) for one in (query_bounds, key_bounds)]
    return zip(*slices, strict=True)


def _by_head(*tensors):
    return [tensor.transpose(0, 1) for tensor in tensors]


def flash_forward(query, key, value, *settings, scale):
    *bounds, _, is_causal, _ = settings
    parts = [
        _forward(*_by_head(query[queries], key[keys], value[keys]), scale, is_causal=is_causal)
        for queries, keys in _sequences(query, key, value, *bounds)
    ]
    output, lse = (torch.cat(own, dim=1) for own in zip(*parts, strict=True))
    return output.transpose(0, 1).contiguous(), lse, *torch.empty(3, 0)


def flash_backward(gradient, query, key, value, output, lse, *settings, scale):
    *bounds, _, is_causal, _, _ = settings
    assert lse.is_contiguous() and lse.dtype == torch.float32 and gradient.dtype == output.dtype == query.dtype
    parts = [
        _backward(
            *_by_head(gradient[queries], query[queries], key[keys], value[keys], output[queries]),
            lse[:, queries],
            scale,
            is_causal=is_causal,
        )
        for queries, keys in _sequences(query, key, value, *bounds)
    ]
    return tuple(torch.cat(own, dim=1).transpose(0, 1) for own in zip(*parts, strict=True))


def flash_decoding(query, key, value, query_bounds, key_bounds, most_queries, most_keys, *settings):
    _, scale, (window, _), _, lengths, table, *_ = settings
    assert key.shape[1] % 256 == 0 and table.dtype == lengths.dtype == torch.int32 and lengths.is_contiguous()
    parts = []
    for row, (queries, _) in enumerate(
        _sequences(query, key, value, query_bounds, key_bounds, most_queries, most_keys)
    ):
        own = [states[table[row]].flatten(0, 1)[: lengths[row]] for states in (key, value)]
        parts.append(_forward(*_by_head(query[queries], *own), scale, window=window))
    output, lse = (torch.cat(own, dim=1) for own in zip(*parts, strict=True))
    return output.transpose(0, 1).contiguous(), lse, torch.zeros(2, dtype=torch.uint64)


def _efficient_mask(query, key, bias, is_causal):
    assert query.shape[1] == key.shape[1] and not (is_causal and query.shape[2] != key.shape[2])
    if bias is not None:
        assert bias.dtype == query.dtype and bias.shape == (*query.shape[:3], key.shape[2])
        assert bias.stride(-1) == 1 and (bias.stride(-2) % 8 == 0 or bias.shape[-2] == 1)
    return {"bias": None if bias is None else bias[0], "is_causal": is_causal}


def efficient_forward(query, key, value, bias, with_lse, dropout=0.0, is_causal=False, *, scale):
    output, lse = _forward(query[0], key[0], value[0], scale, **_efficient_mask(query, key, bias, is_causal))
    lse = torch.nn.functional.pad(lse, (0, -lse.shape[1] % 32), value=torch.inf)
    return output[None], lse[None], *torch.zeros(2, dtype=torch.long)


def efficient_backward(gradient, query, key, value, bias, output, lse, *settings, scale):
    assert lse.shape[-1] % 32 == 0 and lse.is_contiguous() and output.transpose(1, 2).is_contiguous()
    mask = _efficient_mask(query, key, bias, is_causal=len(settings) > 4 and settings[4])
    tensors = [one[0] for one in (gradient, query, key, value, output, lse[..., : query.shape[2]])]
    return *(one[None] for one in _backward(*tensors, scale, **mask)), None


def wide_product(left, right, dtype):
    return torch.bmm(left.to(dtype), right.to(dtype))


# Each with the name by which the simulated device counts it, if it is a forward pass of attention.
STAND_INS = {
    aten._flash_attention_forward.default: (flash_forward, "flash"),
    aten._flash_attention_backward.default: (flash_backward, None),
    torch.ops.torch_attn._varlen_attn.default: (flash_decoding, "flash decoding"),
    aten._scaled_dot_product_efficient_attention.default: (efficient_forward, "efficient"),
    aten._scaled_dot_product_efficient_attention_backward.default: (efficient_backward, None),
    aten.bmm.dtype: (wide_product, None),
}
