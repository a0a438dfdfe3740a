"""Execution providers, which are Serigraph's devices."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from .._devices import devices

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]] | None
ProviderOptions: TypeAlias = Sequence[Mapping[Any, Any]] | None


@functools.cache
def _has_gpu() -> bool:
    return any(device.type == "cuda" for device in devices())


def get_all_providers() -> list[str]:
    """The providers that ONNX Runtime knows of, against which programs check a name."""
    others = (
        "MIGraphX OpenVINO Dnnl VitisAI QNN Nnapi VSINPU Js CoreML Dml Rknpu WebNN WebGpu Xnnpack "
        "CANN Azure"
    )
    return [f"{name}ExecutionProvider" for name in ["Tensorrt", "CUDA", *others.split(), "CPU"]]


def get_available_providers() -> list[str]:
    """The CPU, after CUDA if there is an NVIDIA GPU."""
    return [CUDA, CPU] if _has_gpu() else [CPU]


def get_device() -> str:
    """Whether there is a "GPU", or only the "CPU"."""
    return "GPU" if _has_gpu() else "CPU"


def _pairs(providers: Providers, options: ProviderOptions) -> list[tuple[str, Mapping[Any, Any]]]:
    if not isinstance(providers, Sequence | None):
        raise ValueError("`providers` must be a list")
    listed: list[Any] = [providers] if isinstance(providers, str) else list(providers or [])
    if listed and options is not None:
        if not isinstance(options, Sequence) or len(options) != len(listed):
            raise ValueError("`provider_options` must be a list with a dict for each provider")
        listed = list(zip(listed, options, strict=True))
    pairs: list[tuple[str, Mapping[Any, Any]]] = []
    for provider in listed:
        match provider:
            case str():
                pairs.append((provider, {}))
            case (str() as name, Mapping() as own):
                pairs.append((name, dict(own)))
            case _:
                raise ValueError(f"a provider is a name, or a name and a dict, not {provider!r}")
    return pairs


def usable(
    providers: Providers, options: ProviderOptions, falls_back: bool
) -> dict[str, dict[str, str]]:
    """The providers that a session would have, best first. Any other gets a warning."""
    try:
        pairs = _pairs(providers, options)
    except ValueError as error:
        if not falls_back:
            raise
        warnings.warn(f"the session runs on the CPU, since {error}", stacklevel=3)
        pairs = []
    found: dict[str, dict[str, str]] = {}
    for name, own in pairs:
        # Looking for a GPU loads its driver.
        if name == CPU or name in get_available_providers():
            found.setdefault(name, {str(key): str(value) for key, value in own.items()})
        else:
            known = ", ".join(get_available_providers())
            warnings.warn(
                f"Specified provider '{name}' is not in available provider names: {known}",
                stacklevel=3,
            )
    found.setdefault(CPU, {})
    return found
