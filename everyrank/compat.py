"""All that differs between the versions of torch that the programs run on, 2.11 and newer."""

import torch.distributed as dist

#: ``torch.distributed.all_gather_single``, which older versions call ``all_gather_into_tensor``.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
#: ``torch.distributed.reduce_scatter_single``, which older versions call ``reduce_scatter_tensor``.
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
