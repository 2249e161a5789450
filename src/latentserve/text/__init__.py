"""Internal. Tokenizers, chat formats, streaming text, parsers and grammars."""
