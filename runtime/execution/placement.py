"""Which processes and devices the engine runs on."""

import dataclasses
import traceback
import warnings
from typing import Any

import jax

from pallasite.model.config import ModelConfig
from pallasite.model.errors import OptionError, PallasiteError
from pallasite.model.ops.cards import FIRST_IN_CUDA_13, cuda_12_advice
from pallasite.runtime.config.options import EngineOptions
from pallasite.runtime.execution.nvidia_driver import visible_cards
from pallasite.sharding.hosts import Hosts, MeetingError
from pallasite.sharding.mesh import DeviceGroup

OWN_OPTIONS = ("process_id", "coordinator_address", "gpu_memory_utilization", "download_dir")  # may differ by host
FIRST_DRIVER_FOR_CUDA_13 = 580


def meet_hosts(options: EngineOptions) -> Hosts:
    if options.coordinator_address is None:
        return Hosts()
    try:
        return Hosts.meet(options.coordinator_address, options.num_processes, options.process_id)
    except MeetingError as error:
        raise OptionError(str(error)) from None


def fail_together(hosts: Hosts, reason: str, error: BaseException) -> None:
    """With several hosts this never returns: a caller that caught the error would leave the others waiting."""
    if not hosts.alone and not isinstance(error, PallasiteError | KeyboardInterrupt):
        traceback.print_exception(error)
    hosts.fail(str(error) if isinstance(error, PallasiteError) else reason)


def check_agreement(hosts: Hosts, options: EngineOptions, config: ModelConfig) -> None:
    """Hosts that compiled different programs would hang, or add up nonsense."""
    own = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    own |= {"the model": config, "JAX's version": jax.__version__}
    leader, *followers = hosts.gather({name: repr(value) for name, value in own.items() if name not in OWN_OPTIONS})
    for rank, theirs in enumerate(followers, 1):
        if name := next((name for name in leader if leader[name] != theirs.get(name)), None):
            raise OptionError(f"{name} differs between the leader and process {rank}; run the same command on each")


def device_groups(options: EngineOptions) -> list[DeviceGroup]:
    """One for each pipeline stage. The leader's devices come last, so that sampled tokens arise where they are read."""
    size, stages, processes = options.tensor_parallel_size, options.pipeline_parallel_size, options.num_processes
    needed, devices = size * stages // processes, list[Any]()
    for rank in reversed(range(processes)):
        own = [device for device in jax.devices() if device.process_index == rank]
        own = own if processes > 1 else jax.local_devices()
        if len(own) < needed:
            has = f"{f'process {rank}' if processes > 1 else 'this machine'} has {len(own)} ({own[0].device_kind})"
            virtual = f", or set JAX_NUM_CPU_DEVICES={needed} to try it on virtual ones" * (own[0].platform == "cpu")
            raise OptionError(
                f"tensor_parallel_size={size} and pipeline_parallel_size={stages} need {needed} devices, but {has}; "
                f"lower them{virtual}"
            )
        devices += own[:needed]
    if advice := unseen_gpu():
        warnings.warn(f"Running on the CPU: {advice}", stacklevel=1)
    return [DeviceGroup(tuple(devices[start : start + size])) for start in range(0, len(devices), size)]


def unseen_gpu() -> str | None:
    """What to install, if there is a GPU that JAX does not use although nobody told it not to."""
    if jax.default_backend() != "cpu" or jax.config.jax_platforms or not (cards := visible_cards()):  # type: ignore[attr-defined]
        return None
    problem, card = "there is an NVIDIA GPU, but JAX cannot see it", cards[0]
    if card.driver_version < FIRST_DRIVER_FOR_CUDA_13 or (card.capability and card.capability < FIRST_IN_CUDA_13):
        return f"{problem}, and it needs CUDA 12; {cuda_12_advice()}"
    return f'{problem}; run pip install "jax[cuda13]=={jax.__version__}", then restart Python'
