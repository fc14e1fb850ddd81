"""Tiny random encoders, with a tokenizer of each family, as `save_pretrained` writes them."""

from collections import Counter
from itertools import product

import regex
import tokenizers
import torch
import transformers
from labelled_data import FILES
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

MAX_LENGTH = 40
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]
# The family of each model type's tokenizer
FAMILIES = {
    **dict.fromkeys(["bert", "distilbert", "electra", "mpnet"], "wordpiece"),
    **dict.fromkeys(["roberta", "gpt2"], "bpe"),
    **dict.fromkeys(["xlm-roberta", "camembert"], "unigram"),
}


def create_tokenizer(family):
    """Only BPE is trained: the other two trainers give different vocabularies from run to run."""
    text = " ".join(write(40, 0) for _, write in FILES.values()) + " 你好 好你" * 9
    frequent = [word for word, _ in Counter(regex.findall(r"\w+", text)).most_common(80)]
    pieces = sorted({*regex.findall(r"\S", text), *map("".join, product("bdklmnrst", "aeiou"))})
    starts = list(dict.fromkeys([*frequent, *pieces]))
    if family == "bpe":
        tokenizer = tokenizers.Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        options = {"vocab_size": 400, "special_tokens": SPECIAL_TOKENS, "show_progress": False}
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, **options)
        tokenizer.train_from_iterator([" " + " ".join(text.split())], trainer)
    elif family == "unigram":
        tokens = [*SPECIAL_TOKENS, "▁", *("▁" + each for each in starts), *pieces]
        tokenizer = tokenizers.Tokenizer(models.Unigram([(each, -1.0) for each in tokens], 3))
        tokenizer.normalizer = normalizers.Nmt()
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    else:
        tokens = [*SPECIAL_TOKENS, *starts, *("##" + each for each in pieces)]
        vocabulary = {token: index for index, token in enumerate(tokens)}
        tokenizer = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>"))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    processor = processors.BertProcessing if family == "wordpiece" else processors.RobertaProcessing
    arguments = {} if family == "wordpiece" else {"add_prefix_space": False}
    tokenizer.post_processor = processor(("</s>", 2), ("<s>", 0), **arguments)
    tokenizer.enable_truncation(8)  # as some published files do
    return tokenizer


def save_encoder(directory, model_type):
    """Write an encoder of `model_type` and its tokenizer into `directory`, and return that."""
    family = FAMILIES[model_type]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=create_tokenizer(family),
        unk_token="<unk>",
        pad_token="<pad>",
        model_input_names=["input_ids", *["token_type_ids"] * (model_type in ("bert", "electra"))],
    )
    sizes = {"hidden_dim" if model_type == "distilbert" else "intermediate_size": 64}
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=len(tokenizer),
        max_position_embeddings=MAX_LENGTH,
        pad_token_id=1,
        bos_token_id=0,
        eos_token_id=2,
        initializer_range=0.1,
        **SIZES | sizes,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.AutoModel.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory
