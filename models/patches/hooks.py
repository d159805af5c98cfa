"""Forward hooks that last for one pass of a transformers model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from forktune.models import families


@contextlib.contextmanager
def forward_hooks(
    model: Any,
    before_decoder: Callable[[dict[str, Any]], None],
    before_head: Callable[[Tensor], Tensor],
    after_embeddings: Callable[[Tensor], Tensor] = lambda embeddings: embeddings,
) -> Iterator[None]:
    """`before_decoder` may change the decoder's keyword arguments in place. The other two replace a tensor."""
    decoder = families.decoder(model)
    head = model.get_output_embeddings()
    embeddings = model.get_input_embeddings()
    with (
        decoder.register_forward_pre_hook(lambda module, args, options: before_decoder(options), with_kwargs=True),
        head.register_forward_pre_hook(lambda module, args: before_head(args[0])),
        embeddings.register_forward_hook(lambda module, args, output: after_embeddings(output)),
    ):
        yield
