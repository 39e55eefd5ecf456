"""Watching what a script feeds its model, and in which order its loaders give the samples."""

from collections.abc import Sized
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from everyrank.tools.recording.activity import unobserved, wrap
from everyrank.tools.recording.samples import Epoch, tensors_in
from everyrank.tools.recording.watching import Watch

_INDICES_KEPT = 1000


def _is_positions(tensor: Tensor) -> bool:
    return (
        not tensor.is_floating_point() and tensor.shape[-1] > 1 and bool((tensor.diff() == 1).all())
    )


class Inputs:
    def __init__(self, watch: Watch) -> None:
        self.trace, self.activity = watch.trace, watch.activity
        #: The first layer to finish, whichever wrappers stand around it.
        self.first_layer: nn.Module | None = None
        self._epochs: WeakKeyDictionary[Any, Epoch] = WeakKeyDictionary()
        self._opening: Epoch | None = None
        self._last_read: Epoch | None = None
        self.activity.on_backward.append(self._before_backward)

    def install(self) -> None:
        """No public hook shows a loader's indices, so this wraps a private method for them."""
        register_module_forward_hook(self._after_forward, with_kwargs=True)
        wrap(DataLoader, "__iter__", self._begin_epoch)
        wrap(_BaseDataLoaderIter, "__next__", self._next_batch)
        wrap(_BaseDataLoaderIter, "_next_index", self._next_indices)

    def _after_forward(self, module: nn.Module, args: Any, kwargs: Any, _: Any) -> None:
        if self.activity.in_backward or not torch.is_grad_enabled():
            return
        samples = self.trace.current.samples
        with unobserved():
            if not self.activity.modules and next(module.parameters(), None) is not None:
                samples.note_arguments((args, kwargs))
            if self.first_layer in (None, module) and list(module.parameters(recurse=False)):
                given = next(tensors_in((args, kwargs)), None)
                if given is not None and (module is self.first_layer or not _is_positions(given)):
                    self.first_layer = module
                    samples.note_first_input(given)

    def _begin_epoch(self, original: Any, loader: DataLoader[Any]) -> Any:
        self.activity.in_loop |= self.trace.built_optimizer
        sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
        shuffles = isinstance(sampler, DistributedSampler) and sampler.shuffle
        epoch = Epoch(None, sampler.seed + sampler.epoch if shuffles else None)
        with suppress(TypeError):
            epoch.length = len(loader) if isinstance(loader.dataset, Sized) else None
        self.trace.epochs.append(epoch)
        self._opening = epoch  # with workers, the iterator draws indices as it is made
        try:
            iterator = original(loader)
        finally:
            self._opening = None
        self._epochs[iterator] = epoch
        return iterator

    def _next_batch(self, original: Any, iterator: Any) -> Any:
        self._last_read = self._epochs.get(iterator)
        return original(iterator)

    def _next_indices(self, original: Any, iterator: Any) -> Any:
        indices = original(iterator)
        epoch = self._opening or self._epochs.get(iterator)
        if epoch and len(epoch.order) < _INDICES_KEPT:
            given = indices if isinstance(indices, list) else [indices]
            epoch.order += [index for index in given if isinstance(index, int)]
        return indices

    def _before_backward(self, _: Any) -> None:
        if self._last_read:
            self._last_read.backward_passes += 1
