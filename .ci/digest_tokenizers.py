"""Prints digests of what each vocabulary encodes and decodes, to compare two versions of tokenizers by.

Usage: python .ci/digest_tokenizers.py FOLDER..., where each has a model's tokenizer files.
"""

import hashlib
import random
import sys
from pathlib import Path

from latentserve.text.tokenizer.vocabulary import load_tokenizer

PIECES = [" ", "  ", "\n", "\r\n", "\t", "\xa0", "\0", "hi", "HTTP", "'S", "_x", "1234", "٣²", "天气", "🙂", "e\u0301"]

for folder in map(Path, sys.argv[1:]):
    tokenizer, rng = load_tokenizer(folder), random.Random(0)
    pieces = PIECES + sorted(tokenizer.added)[:8]
    texts = [Path(__file__).read_text("utf-8"), *("".join(rng.choices(pieces, k=12)) for _ in range(500))]
    results = {
        "tokens": [sorted(tokenizer.special_ids), *map(tokenizer.token_bytes, range(tokenizer.size))],
        "encode": [tokenizer.encode(text) for text in texts],
        "encode_chat": [tokenizer.encode_chat(tokenizer.control_set.disarm(text)) for text in texts],
        "decode": [tokenizer.decode(rng.choices(range(tokenizer.size), k=6)) for _ in texts],
    }
    for name, result in results.items():
        print(folder.name, name, hashlib.sha256(repr(result).encode()).hexdigest())
