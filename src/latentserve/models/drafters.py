"""The networks that make drafts: the checkpoint's own MTP layer or DSpark, or a second model."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from latentserve.cache.storage import Paged
from latentserve.cache.tensors import Cache
from latentserve.checkpoint.loader import Loader
from latentserve.errors import ConfigError
from latentserve.layers.builder import Builder
from latentserve.layers.sparse_attention import SparseMLA
from latentserve.models.decoder import Decoder, Predictor
from latentserve.models.deepseek import MtpLayer
from latentserve.models.dspark import DSpark, Model, has_dspark
from latentserve.models.selection_reuse import SelectionReuse
from latentserve.models.source import ModelSource
from latentserve.ops.batch import Batch
from latentserve.options import Speculation

Forward = Callable[[Tensor, Batch, Cache], Tensor]  # as `Predictor.forward`


@dataclass(frozen=True)
class Drafter:
    network: Predictor
    lookahead: int  # 1 if its row at a position takes in the next position's token, else 0
    loader: Loader | None = None  # of the weights that are not in the target's checkpoint
    later: Forward | None = None  # for the drafts after the first, if they take another path than `network.forward`


class _WholeModel:
    """A `Predictor` that reads tokens alone, and so ignores the states that it is given."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def start(self, hidden: Tensor) -> Tensor:
        return hidden

    def forward(self, state: Tensor, batch: Batch, cache: Cache) -> Tensor:
        return self._decoder.forward(batch, cache)

    def logits(self, state: Tensor) -> Tensor:
        return self._decoder.logits(state)


def build_drafter(source: ModelSource, decoder: Decoder, builder: Builder) -> Drafter | DSpark | None:
    """None where no network drafts. Its storage is added to the builder's."""
    speculation = source.options.speculation
    if speculation is None or speculation.method == "ngram" or not decoder.is_last:
        return None
    if speculation.method == "draft_model":
        return _draft_model(source, speculation, builder)
    if speculation.method == "dspark":
        return _dspark(source, speculation, decoder, builder)
    if has_dspark(source.raw):
        raise ConfigError(
            f"{source.options.model} has DSpark in place of a multi-token prediction layer. "
            "Use the speculative method dspark instead."
        )
    remedy = "Use the speculative method ngram or draft_model instead."
    try:
        layer = source.architecture.predictor(builder.within_replica(), decoder)
    except ConfigError as error:
        raise ConfigError(f"The multi-token prediction layer cannot be used. {error} {remedy}") from None
    if layer is None:
        raise ConfigError(f"{source.options.model} has no multi-token prediction layer. {remedy}")
    reuses = speculation.num_speculative_tokens > 1 and source.raw.flag("index_share_for_mtp_iteration", False)
    if reuses and isinstance(layer, MtpLayer) and isinstance(layer.blocks[0], SparseMLA):
        reuse = SelectionReuse(layer, builder.dtype)
        return Drafter(reuse, lookahead=1, later=reuse.later)
    return Drafter(layer, lookahead=1)


def _dspark(source: ModelSource, speculation: Speculation, decoder: Decoder, builder: Builder) -> DSpark:
    model = source.architecture
    if not isinstance(model, Model) or not has_dspark(source.raw):
        raise ConfigError(
            f"{source.options.model} has no DSpark drafter, as DeepSeek V4-Flash-0731 and V4.1 have. "
            "Use the speculative method mtp, ngram or draft_model instead."
        )
    try:
        return DSpark(source.raw, model, builder.within_replica(), decoder, speculation.num_speculative_tokens)
    except ConfigError as error:
        raise ConfigError(f"DSpark cannot be used. {error}") from None


def _draft_model(target: ModelSource, speculation: Speculation, builder: Builder) -> Drafter:
    assert speculation.model is not None
    options = replace(
        target.options,
        model=speculation.model,
        revision=speculation.revision,
        hf_overrides=None,
        quantization=None,
        speculative_config=None,
        enable_expert_metrics=False,
    )
    source = ModelSource(options)
    vocab, wanted = source.architecture.sizes.vocab, target.architecture.sizes.vocab
    if vocab != wanted:
        raise ConfigError(
            f"The draft model {options.model} has a vocabulary of {vocab} tokens, and the target one of {wanted}. "
            "Choose a draft model with the target's vocabulary."
        )
    decoder, own = source.build(builder.device, builder.dtype)
    if not all(isinstance(storage, Paged) for storage in own.storages):
        raise ConfigError(
            f"The draft model {options.model} keeps a window or a recurrent state, which cannot be rolled back over "
            "several steps. Choose a draft model without KDA layers, and other than DeepSeek V4."
        )
    builder.storages.extend(own.storages)
    return Drafter(_WholeModel(decoder), lookahead=0, loader=own.loader)
