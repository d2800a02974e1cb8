"""From the adapter that a request names to one that fits the engine's slots. It runs on the caller's thread."""

import reprlib
import threading
import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from functools import cached_property
from pathlib import Path
from typing import overload

import jax.numpy as jnp

from pallasite.model.adapters.adapter import LoRAAdapter
from pallasite.model.adapters.base import AdapterBase
from pallasite.model.adapters.fitted import FittedAdapter
from pallasite.model.adapters.peft_config import CONFIG_FILE, WEIGHTS_FILE
from pallasite.model.adapters.reading import find_adapter, read_adapter
from pallasite.model.checkpoints.loading import Blueprint
from pallasite.model.errors import OptionError, RequestError
from pallasite.runtime.config.lora_request import LoRARequest
from pallasite.runtime.config.options import EngineOptions

AdapterChoice = LoRARequest | LoRAAdapter | None

NOT_ENABLED = "this engine has no slots for adapters; load the model with enable_lora=True (--enable-lora)"
KEPT_FOR_EACH_SLOT = 4  # adapters that stay in the host's memory after their last request, so as not to be read again


class AdapterAdmission:
    def __init__(self, blueprint: Blueprint, options: EngineOptions, dtype: str) -> None:
        """`dtype` is the one in which the slots hold their factors."""
        self._blueprint = blueprint
        self._options = options
        self._dtype = dtype
        self._in_memory = weakref.WeakValueDictionary[Hashable, FittedAdapter]()  # by digest, and by their files' state
        self._recent: deque[FittedAdapter] = deque(maxlen=KEPT_FOR_EACH_SLOT * options.max_loras)
        self._lock = threading.Lock()

    @overload
    def fit(self, choice: LoRARequest | LoRAAdapter) -> FittedAdapter: ...
    @overload
    def fit(self, choice: None) -> None: ...
    def fit(self, choice: AdapterChoice) -> FittedAdapter | None:
        """A folder is read again whenever its files have changed."""
        if choice is None:
            return None
        _check_type(choice)
        self._check_is_enabled()
        files = [_state_of_files(find_adapter(choice.lora_path))] if isinstance(choice, LoRARequest) else []
        fitted = next((known for key in files if (known := self._in_memory.get(key))), None)
        if fitted is None:
            fitted = fit_to_base(choice, self._base)
            self.check(fitted)
        return self._remembered(self._in_memory.get(fitted.digest, fitted), *files)

    def fit_each(self, choices: Sequence[AdapterChoice]) -> list[FittedAdapter | None]:
        """An adapter in memory is read once, however many prompts have it."""
        distinct = {id(choice): choice for choice in choices}
        fitted = {key: self.fit(choice) for key, choice in distinct.items()}
        return [fitted[id(choice)] for choice in choices]

    def check(self, fitted: FittedAdapter) -> None:
        """Refuses an adapter of this model that the engine's slots cannot hold."""
        self._check_is_enabled()
        label = fitted.label
        if fitted.rank > self._options.max_lora_rank:
            raise RequestError(
                f"{label} has the rank {fitted.rank}, but max_lora_rank is {self._options.max_lora_rank}; raise it",
                param="lora_request",
            )
        if not fitted.largest_magnitude <= float(jnp.finfo(self._dtype).max):
            message = f"{label} has numbers too large for {self._dtype}; lower its lora_alpha, or set dtype='float32'"
            raise RequestError(message, param="lora_request")

    def _check_is_enabled(self) -> None:
        if not self._options.enable_lora:
            raise RequestError(NOT_ENABLED, param="lora_request")

    def _remembered(self, fitted: FittedAdapter, *other_keys: Hashable) -> FittedAdapter:
        with self._lock:
            for key in (fitted.digest, *other_keys):
                self._in_memory[key] = fitted
            if fitted in self._recent:
                self._recent.remove(fitted)
            self._recent.append(fitted)
        return fitted

    @cached_property
    def _base(self) -> AdapterBase:
        return AdapterBase.of(self._blueprint)


def fit_to_base(choice: LoRARequest | LoRAAdapter, base: AdapterBase) -> FittedAdapter:
    """It needs none of the model's weights, so a wrong adapter can be refused before they load."""
    _check_type(choice)
    if isinstance(choice, LoRARequest):
        return FittedAdapter.of(read_adapter(choice.lora_path, base), base.matrices, f"the adapter {choice.lora_path}")
    try:
        base.check(choice)
    except OptionError as error:
        raise RequestError(str(error), param="lora_request") from None
    return FittedAdapter.of(choice, base.matrices, "the adapter")


def _check_type(choice: object) -> None:
    if not isinstance(choice, LoRARequest | LoRAAdapter):
        message = f"lora_request is {reprlib.repr(choice)}, but must be a LoRARequest, an adapter or None"
        raise RequestError(message, param="lora_request")


def _state_of_files(folder: Path) -> Hashable:
    """The time of a file's last change is among these, and no copying tool can set it back."""
    stats = [path.stat() for path in (folder / CONFIG_FILE, folder / WEIGHTS_FILE) if path.exists()]
    return folder.resolve(), *((each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in stats)
