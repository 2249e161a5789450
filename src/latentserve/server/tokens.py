"""/tokenize and /detokenize."""

from latentserve.errors import RequestError
from latentserve.frontend.inputs import Frontend
from latentserve.server.answers import Json
from latentserve.server.protocol import DetokenizeBody, TokenizeBody
from latentserve.server.settings import MAX_TOKENIZED
from latentserve.text.chat.prompt import ChatRequest


def tokenize(frontend: Frontend, body: TokenizeBody) -> Json:
    tokenizer = frontend.text.need_tokenizer("/tokenize")
    limit = max(2 * frontend.info.max_model_len, MAX_TOKENIZED)  # clients count a text in order to shorten it
    if body.messages is not None and body.prompt is None:
        request = ChatRequest(messages=body.messages, max_length=limit, **body.template_fields())
        tokens = frontend.text.chat.prepare(request).token_ids
    elif body.prompt is not None and body.messages is None:
        tokenizer.check_length(body.prompt, limit, "prompt")
        tokens = tokenizer.encode(body.prompt, body.add_special_tokens is not False)
    else:
        raise RequestError("Give either prompt or messages.", "prompt")
    return {
        "count": len(tokens),
        "max_model_len": frontend.info.max_model_len,
        "tokens": tokens,
        "token_strs": [tokenizer.token_text(token) for token in tokens] if body.return_token_strs else None,
    }


def detokenize(frontend: Frontend, body: DetokenizeBody) -> Json:
    return {"prompt": frontend.text.need_tokenizer("/detokenize").decode(frontend.token_ids(body.tokens, "tokens"))}
