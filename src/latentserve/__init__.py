"""An inference engine for latent-attention mixture-of-experts models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from latentserve.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from latentserve.version import __version__

if TYPE_CHECKING:
    from latentserve.cli.engine_args import AsyncEngineArgs, EngineArgs
    from latentserve.frontend.async_llm import AsyncLLM, AsyncLLMEngine
    from latentserve.frontend.llm import LLM
    from latentserve.frontend.outputs import CompletionOutput, RequestOutput
    from latentserve.frontend.prompts import TextPrompt, TokensPrompt

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EngineArgs",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]

# Imported at first use, so that importing any one module of the package stays cheap.
_HOMES = {
    "cli.engine_args": ("EngineArgs", "AsyncEngineArgs"),
    "frontend.async_llm": ("AsyncLLM", "AsyncLLMEngine"),
    "frontend.llm": ("LLM",),
    "frontend.outputs": ("CompletionOutput", "RequestOutput"),
    "frontend.prompts": ("TextPrompt", "TokensPrompt"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
