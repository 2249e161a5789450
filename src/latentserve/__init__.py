"""An inference engine for latent-attention mixture-of-experts models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from latentserve.sampling_params import SamplingParams, StructuredOutputsParams
from latentserve.version import __version__

if TYPE_CHECKING:
    from latentserve.frontend.llm import LLM
    from latentserve.frontend.outputs import CompletionOutput, RequestOutput

__all__ = ["LLM", "CompletionOutput", "RequestOutput", "SamplingParams", "StructuredOutputsParams", "__version__"]

# Imported at first use, so that importing any one module of the package stays cheap.
_HOMES = {"LLM": "frontend.llm", "CompletionOutput": "frontend.outputs", "RequestOutput": "frontend.outputs"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
