"""Request fields that the server does not implement: refused if they are options, and otherwise let pass."""

import logging
from typing import Any

from latentserve.errors import RequestError

logger = logging.getLogger("latentserve")

# Options of OpenAI, vLLM or SGLang that would change the answer, by their remedy.
_UNSUPPORTED = {
    "Use n, and choose by the logprobs.": "best_of use_beam_search",
    "Put the model's fill-in-the-middle markers in the prompt.": "suffix",
    "Start the server with --chat-template.": "chat_template",
    "Shorten the prompt; /tokenize counts its tokens.": "truncate_prompt_tokens",
    "Use logit_bias or structured_outputs.": "allowed_token_ids bad_words",
    "Only text is produced.": "modalities audio",
    "Use max_tokens.": "thinking_token_budget repetition_detection",
    "Use tools and tool_choice.": "functions function_call",
    "Use structured_outputs or response_format.": "guided_json guided_regex guided_choice guided_grammar "
    "guided_whitespace_pattern structural_tag json_schema regex ebnf",
    "Use stop.": "stop_regex",
    "Use include_stop_str_in_output.": "no_stop_trim",
    "Use cache_salt.": "extra_key",
    "Use return_token_ids.": "return_prompt_token_ids return_input_ids_in_sglext return_output_ids_in_sglext",
    "Use logprobs.": "logprob_token_ids return_flat_raw_output_top_logprobs sampling_logprobs_mode",
    "Send token ids as the prompt of /v1/completions.": "input_ids",
    "Reasoning always has its own field.": "separate_reasoning",
    "Leave it out.": "length_penalty verbosity moderation web_search_options documents prompt_embeds priority task "
    "mm_processor_kwargs logits_processors custom_logit_processor custom_params vllm_xargs watermark lora_path "
    "kv_transfer_params ec_transfer_params session_params return_hidden_states return_routed_experts "
    "return_token_offsets return_prompt_text return_assistant_tokens_mask return_meta_info return_sampling_mask "
    "return_flat_raw_sampling_mask return_cached_tokens_details return_spec_tokens_details",
}
_REMEDIES = {name: remedy for remedy, names in _UNSUPPORTED.items() for name in names.split()}
# The value that changes nothing. For the other options, that is false, zero or empty.
_NEUTRAL = {
    "best_of": 1,
    "length_penalty": 1,
    "modalities": ["text"],
    "verbosity": "medium",
    "separate_reasoning": True,
}
# Notes for the provider's own books. They say nothing about the answer.
_BOOKKEEPING = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "rid"}
_BOOKKEEPING |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
_MAX_NOTICES = 100
_noticed: set[str] = set()


def check_extra(name: str, value: Any) -> None:
    """Gateways add fields that no API defines. vLLM lets those pass, and clients count on it."""
    if name in _REMEDIES:
        is_neutral = value == _NEUTRAL[name] if name in _NEUTRAL else not value
        if not is_neutral:
            raise RequestError(f"{name} is not supported. {_REMEDIES[name]}", name)
    elif name not in _BOOKKEEPING and name[:80] not in _noticed and len(_noticed) < _MAX_NOTICES:
        _noticed.add(name[:80])
        logger.warning("Requests carry the field %r, which is not part of the API and has no effect.", name[:80])
