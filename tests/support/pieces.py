"""Pieces: a tiny Llama with a tokenizer of Llama 2's kind, which has word marks, byte fallback and a BOS."""

import string

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from support import save_tiny

BOS, EOS = 1, 2
WORDS = ("the", "cat", "sat", "yes", "no")
TEMPLATE = (
    "<s>{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>{% else %}{{ m.content }}{% endif %}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def pieces_tokenizer():
    """Letters and a few words are tokens. Any other character is a token for each of its bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_lowercase]
    merges = []
    for word in WORDS:
        merges += [(word[:length], word[length]) for length in range(1, len(word))]
        merges.append(("▁", word))
    pieces += [left + right for left, right in merges]
    vocab = {piece: token for token, piece in enumerate(pieces)}

    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", BOS)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<b>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=TEMPLATE
    )


def save_pieces(folder, **changes):
    tokenizer = pieces_tokenizer()
    settings = {"vocab_size": len(tokenizer), "bos_token_id": BOS, "eos_token_id": EOS, "max_position_embeddings": 1024}
    path = save_tiny(folder, **settings | changes)
    tokenizer.save_pretrained(path)
    return path
