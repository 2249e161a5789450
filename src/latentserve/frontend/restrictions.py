"""The constraint on a request's tokens: its grammar, its bans and its budget for reasoning."""

from dataclasses import replace

from latentserve.frontend.generation import Prompt
from latentserve.sampling_params import SamplingParams
from latentserve.text.grammar.constraint import Constraint, ThinkingBudget
from latentserve.text.json_input import well_formed
from latentserve.text.tokenizer.markers import ELEMENTS, Channels
from latentserve.text.tokenizer.vocabulary import Tokenizer


def restrictions(prompt: Prompt, params: SamplingParams, tokenizer: Tokenizer | None) -> str | None:
    """As `CoreRequest.grammar` takes it. Only `allowed_token_ids` does without the tokenizer."""
    constraint = prompt.chat.constraint if prompt.chat else Constraint()
    if params.structured_outputs is not None and tokenizer and not prompt.chat:
        from latentserve.text.chat.constraints import structured_grammar  # llguidance

        constraint = structured_grammar(params.structured_outputs, tokenizer.markers)
    if params.allowed_token_ids is not None:
        constraint = replace(constraint, allowed_token_ids=tuple(sorted(set(map(int, params.allowed_token_ids)))))
    if params.bad_words and tokenizer:
        # As in vLLM, a word is banned at the start of the text and after a space, in its usual tokens.
        words = [space + well_formed(word.lstrip() or word) for word in params.bad_words for space in ("", " ")]
        banned = [tuple(tokenizer.encode(word, add_special_tokens=False)) for word in words]
        constraint = replace(constraint, bad_words=tuple(filter(None, banned)))
    if tokenizer and (place := reasoning_place(prompt, params, tokenizer)) != "none":
        channels, tokens = _channels(prompt, tokenizer), int(params.thinking_token_budget or 0)
        closing = tuple(tokenizer.encode(channels.end_think, add_special_tokens=False))
        ends = (
            *filter(None, [channels.end_think, channels.answer]),
            *(prompt.chat.shape.openers if prompt.chat else ()),
        )
        budget = ThinkingBudget(tokens, place == "open", closing, ends, channels.think, tokenizer.element_ids)
        constraint = replace(constraint, thinking_budget=budget)
    return constraint.encode()


def reasoning_place(prompt: Prompt, params: SamplingParams, tokenizer: Tokenizer | None) -> str:
    """As `ReplyShape.reasoning`, but "none" if there is no budget to keep."""
    if params.thinking_token_budget in (None, -1) or tokenizer is None:
        return "none"
    if prompt.chat:
        return prompt.chat.shape.reasoning
    text, channels = prompt.text or tokenizer.decode(prompt.token_ids), _channels(prompt, tokenizer)
    return "open" if text.rfind(channels.think) > text.rfind(channels.end_think) else "optional"


def _channels(prompt: Prompt, tokenizer: Tokenizer) -> Channels:
    if prompt.chat:
        return prompt.chat.shape.tool_format.channels
    return ELEMENTS if tokenizer.element_ids else Channels()
