"""Once this is installed, `tuner sweep --op log_partition` and `tuner sweep --misses` tune it."""

import torch

from vocab_ops.tuning import LOG_PARTITION


@torch.library.custom_op("vocab_ops::log_partition", mutates_args=())
def log_partition(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """logsumexp(hidden·weightᵀ) of each token, without holding all the logits at once."""
    return LOG_PARTITION(hidden, weight)


@log_partition.register_fake
def _(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return hidden.new_empty(hidden.shape[0])
