"""Join the streams of all ranks."""

import torch.distributed as dist

from .._api import ranks
from .._api.incremental import IncrementalPCA


def all_reduce(
    incremental: IncrementalPCA, group: "dist.ProcessGroup | None" = None
) -> IncrementalPCA:
    """Give every `torch.distributed` rank the same fit of the samples of all ranks.

    Every rank must call it, even one that has no samples. You may add batches and call it
    again, as no sample is counted twice. With NCCL, call `torch.cuda.set_device` first.

    Parameters
    ----------
    incremental : IncrementalPCA
        This rank's estimator. It is changed in place.
    group : torch.distributed.ProcessGroup or None, default=None
        The ranks that take part. None means the default group.

    Returns
    -------
    IncrementalPCA
        The same object as `incremental`.

    Raises
    ------
    ValueError
        On every rank, if the estimators differ in a way that `IncrementalPCA.merge`
        refuses. Also if ranks have samples in common that are not the result of one
        `all_reduce`. So call it before you save a checkpoint that every rank will load.
    TypeError
        If `incremental` is not an `IncrementalPCA`.

    Examples
    --------
    This group has one rank. Under `torchrun`, `init_process_group` needs no arguments.

    >>> import torch
    >>> import torch.distributed as dist
    >>> from anypca import IncrementalPCA
    >>> from anypca.torch import all_reduce
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> mine = IncrementalPCA(2).partial_fit(torch.randn(100, 8))
    >>> all_reduce(mine).n_samples_seen_
    100
    >>> dist.barrier()
    >>> dist.destroy_process_group()
    """
    if not isinstance(incremental, IncrementalPCA):
        raise TypeError(
            f"all_reduce takes an IncrementalPCA, not a {type(incremental).__name__}."
        )
    with incremental._turn():
        stream = incremental._state and incremental._settled()
        description = incremental._description(stream)
        if (found := ranks.reduced(stream, description, group)) is None:
            return incremental
        stream, axes = found
        options = incremental._options(stream.names, is_complex=stream.is_complex)
        with stream.output.exact():
            return incremental._take(stream.checked(options), *axes)
