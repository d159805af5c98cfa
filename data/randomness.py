"""All of a run's randomness is drawn from its seed, a purpose and a position, such as the step and the row.

So there is no random state to save, and results do not depend on resuming or on the number of processes.
"""

import numpy as np

Seed = tuple[int, ...]


def derive_seed(run_seed: int, purpose: str, *position: int) -> Seed:
    # numpy ignores a seed's trailing zeros, so the length is what tells the position (1,) from (1, 0).
    return (run_seed, int.from_bytes(purpose.encode()), len(position), *position)


def random_stream(run_seed: int, purpose: str, *position: int) -> np.random.Generator:
    return np.random.default_rng(derive_seed(run_seed, purpose, *position))
