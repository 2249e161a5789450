"""A model as the options name it, from which decoders are built."""

from collections.abc import Sequence

import torch

from latentserve.checkpoint.files import find_folder, tokenizer_folder, with_weights
from latentserve.checkpoint.loader import Loader
from latentserve.checkpoint.shards import read_headers
from latentserve.layers.builder import Builder
from latentserve.layers.expert_pool import ExpertPool
from latentserve.models.decoder import Decoder
from latentserve.models.quantisation_dialects import read_scheme
from latentserve.models.registry import read_architecture, read_config, text_tensors
from latentserve.options import EngineOptions
from latentserve.parallel.place import ALONE, Place

_CACHE_DTYPES = {"bfloat16": torch.bfloat16, "int8": torch.int8}
_CACHE_DTYPES |= dict.fromkeys(("fp8", "fp8_e4m3", "fp8_ds_mla"), torch.float8_e4m3fn)


class ModelSource:
    def __init__(self, options: EngineOptions) -> None:
        self.options = options
        self.folder = find_folder(options)
        self.raw = read_config(self.folder, options.hf_overrides)
        self.architecture = read_architecture(self.raw)  # before the download, which an unknown model is spared
        self.scheme = read_scheme(self.raw, options.quantization, self.folder)
        self._headers = None
        if options.load_format != "dummy":
            self.folder = with_weights(options, self.folder)
            self.architecture = self.architecture.with_tokenizer(lambda: tokenizer_folder(options, self.folder))
            headers = text_tensors(read_headers(self.folder))
            self._headers = {self.architecture.rename(name): stored for name, stored in headers.items()}

    def build(
        self, device: torch.device, dtype: torch.dtype, place: Place = ALONE, pools: Sequence[ExpertPool] = ()
    ) -> tuple[Decoder, Builder]:
        """A decoder whose weights are checked and allocated. `builder.loader.fill` then reads or randomises them."""
        loader = Loader(self._headers, device, dtype, self.scheme)
        cache_dtype = _CACHE_DTYPES.get(self.options.kv_cache_dtype, dtype)
        pooled = {name: layer for pool in pools for name, layer in zip(pool.plan.layers, pool.layers, strict=True)}
        builder = Builder(
            loader, cache_dtype, place.tensor, place.stage, place.experts, self.options.enable_expert_metrics, pooled
        )
        speculation = self.options.speculation
        decoder = Decoder(self.architecture, builder, drafts=speculation is not None and speculation.in_checkpoint)
        for pattern in self.architecture.unused_tensors():
            loader.ignore(pattern)
        if place.is_whole:
            loader.check_all_claimed()
        return decoder, builder
