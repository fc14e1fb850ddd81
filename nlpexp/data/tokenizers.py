"""Splitting text into tokens, sentences and paragraphs.

`Tokenizer` reads running text: every Unicode space separates tokens, every line end becomes
`<eos>`, and `<unk>` stays whole. `Segmenter` tokenizes raw text as a model's labelled data was.
"""

import logging
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from itertools import pairwise
from typing import Any, Literal, NamedTuple, Self

import regex

from nlpexp.data.formats.text import normalize_newlines
from nlpexp.errors import import_extra
from nlpexp.kernels.words import factorize_words

UNK = "<unk>"
EOS = "<eos>"

TokenizerName = Literal["words", "whitespace", "chars", "chinese"]

# The characters outside ASCII that have Unicode's White_Space property.
_UNICODE_SPACES = "\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = rf"[\w--[{UNSPACED_SCRIPTS}]]"
_WORD = regex.compile(
    rf"""(?V1x)
    {UNK} | {EOS}
    | [A-Za-z]++ (?=[ ])                            # the common case, matched early for speed
    | (?:\p{{L}}\.){{2,}}+ (?!\w)                   # U.S.
    | {_LETTER}++ (?: (?: ['’-]                     # don't, well-known
                        | [\s--[\t-\r\ ]]           # a Unicode space, if it was kept
                        | (?<=\d) [.,:] (?=\d)      # 1,000.5
                      ) {_LETTER}++ )*+
    | \.{{2,}} | -{{2,}} | (?!\s) \X
    """
)
_CHARACTER = re.compile(f"{UNK}|{EOS}|.")
_SPECIAL = re.compile(f"({UNK}|{EOS})")
_ATTACHED_PUNCTUATION = regex.compile(r"""\p{L}\p{M}*(?:[,;:!?"”)।؟،]\s|\.\n|\. \p{Lu})""")
_NO_SPACE = regex.compile(
    r" (?=[.,;:!?%\p{Pe}”।؟،，。、；：！？])|(?<=[\p{Ps}“¿¡$£，。、；：！？]) "
    rf"|(?<=[{UNSPACED_SCRIPTS}]) (?=[{UNSPACED_SCRIPTS}])"
)


@dataclass(frozen=True)
class Tokenizer:
    """Converts text to tokens and back, by the rule that `dataset.tokenizer` names."""

    name: TokenizerName
    lowercase: bool = False
    # The rule of format 1, by which its runs encode their corpus when they are resumed.
    ascii_spaces_only: bool = field(default=False, compare=False)
    # Vocabulary entries that contain a Unicode space. They are not split.
    preserved_tokens: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Build it from the keys `tokenizer` and `lowercase` of `settings`."""
        return cls(settings["tokenizer"], settings["lowercase"])

    def preserve_tokens(self, tokens: Sequence[str]) -> Self:
        """Return a tokenizer that can produce all of `tokens`, a saved model's vocabulary."""
        if self.keeps_spaces or not _has_unicode_space("".join(tokens)):
            return self
        return replace(self, preserved_tokens=frozenset(filter(_has_unicode_space, tokens)))

    def normalize(self, text: str) -> str:
        """Return `text` in NFC with LF line ends, and lower-cased if `lowercase` is set."""
        text = unicodedata.normalize("NFC", normalize_newlines(text))
        return text.lower() if self.lowercase else text

    def split(self, text: str) -> list[str]:
        """Return the tokens of `text`, with `<eos>` for each line end."""
        split_text, text = _SPLITTERS[self.name], self._mark_line_ends(text)
        if not (self.preserved_tokens and _has_unicode_space(text)):
            return split_text(text)
        return [
            piece
            for token in split_text(text)
            for piece in (
                [token]
                if token in self.preserved_tokens or not _has_unicode_space(token)
                else split_text(_replace_unicode_spaces(token))
            )
        ]

    def encode(self, text: str, encode_tokens: Callable[[list[str]], Any], in_bulk: bool) -> Any:
        """Return `encode_tokens(self.split(text))`.

        `in_bulk` uses a kernel, which takes half a second to load and passes only distinct tokens.
        """
        if not (in_bulk and self.name == "whitespace") or self.preserved_tokens:
            return encode_tokens(self.split(text))

        # Normalizing the distinct words, and searching them for rare spaces, is faster.
        text = _replace_ascii_spaces(normalize_newlines(text).replace("\n", f" {EOS} "))
        text = text if self.ascii_spaces_only else text.replace("\xa0", " ")
        words, indices = factorize_words(text)
        if _has_unicode_space(joined := " ".join(words)) and not self.ascii_spaces_only:
            words, indices = factorize_words(_replace_unicode_spaces(text))
            joined = " ".join(words)
        if (normalized := self.normalize(joined)) != joined:
            words = split_whitespace(normalized)
        return encode_tokens(words)[indices]

    def _mark_line_ends(self, text: str) -> str:
        text = self.normalize(text)
        if not (self.keeps_spaces or self.ascii_spaces_only or self.preserved_tokens):
            text = _replace_unicode_spaces(text)
        return text.replace("\n", EOS if self.keeps_spaces else f" {EOS} ")

    def join(self, tokens: Iterable[str]) -> str:
        """Return the text of `tokens`, with conventional spacing around punctuation."""
        if self.keeps_spaces:
            return "".join(tokens).replace(EOS, "\n")
        text = " ".join(tokens)
        if self.name == "words":
            text = re.sub(r'" ([^"<]*) "', r'"\1"', _NO_SPACE.sub("", text))
        return re.sub(f" ?{EOS} ?", "\n", text)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings of `dataset.` that select this tokenizer."""
        return {"tokenizer": self.name, "lowercase": self.lowercase}

    @property
    def keeps_spaces(self) -> bool:
        """Whether spaces are tokens."""
        return self.name in ("chars", "chinese")

    def __str__(self) -> str:
        return f"{self.name}, {'lower-cased' if self.lowercase else 'case kept'}"


def split_verbatim(name: TokenizerName, text: str) -> list[str]:
    """Return the tokens of `text` without normalizing it, so that each is a substring."""
    return regex.findall(r"\X", text) if name == "chars" else _SPLITTERS[name](text)


def choose_tokenizer(sample: str) -> TokenizerName:
    """Return `chars` for a script without spaces, `words` for raw prose, else `whitespace`."""
    pieces = split_whitespace(sample.replace("\n", " "))
    unspaced = len(regex.findall(f"[{UNSPACED_SCRIPTS}]", sample))
    if unspaced > 3 * len(pieces):  # segmented Chinese has under 2 characters a word
        return "chars"
    # Prose has punctuation attached to 5 to 15% of its words, tokenized text to under 0.5%.
    is_prose = len(_ATTACHED_PUNCTUATION.findall(sample)) > 0.01 * len(pieces)
    return "words" if is_prose else "whitespace"


def _has_unicode_space(text: str) -> bool:
    return not text.isascii() and any(space in text for space in _UNICODE_SPACES)


def _replace_unicode_spaces(text: str) -> str:
    for space in "" if text.isascii() else _UNICODE_SPACES:
        text = text.replace(space, " ")
    return text


def _replace_ascii_spaces(text: str) -> str:
    for space in "\t\v\f":
        text = text.replace(space, " ")
    return text


def split_whitespace(text: str) -> list[str]:
    """Split at ASCII spaces only, which separate the fields of column files and ARPA files."""
    return list(filter(None, _replace_ascii_spaces(text).split(" ")))


def _split_chinese(text: str) -> list[str]:
    tokens: list[str] = []
    for part in _SPECIAL.split(text):
        tokens += [part] if part in (UNK, EOS) else _load_jieba().lcut(part)
    return tokens


@cache
def _load_jieba() -> Any:
    jieba = import_extra("jieba", "chinese", "dataset.tokenizer=chinese")
    jieba.setLogLevel(logging.WARNING)
    segmenter = jieba.Tokenizer()
    # By default jieba unmarshals a cache from the temporary directory, which all users share.
    segmenter.FREQ, segmenter.total = segmenter.gen_pfdict(segmenter.get_dict_file())
    segmenter.initialized = True
    return segmenter


_SPLITTERS: dict[str, Callable[[str], list[str]]] = {
    "words": _WORD.findall,
    "whitespace": split_whitespace,
    "chars": _CHARACTER.findall,
    "chinese": _split_chinese,
}


MAX_PIECES = 8  # in one known word

_CHUNK = re.compile(r"[^ \t\n\r\f\v]+")
_ADDRESS = re.compile(
    r"""((?:https?://|www\.)[^\s<>"]*[\w/] | (?<![\w.+-])[\w.+-]+@\w[\w.-]*\w | (?<!\w)[@#]\w+)""",
    re.VERBOSE | re.ASCII,
)
_APOSTROPHE = re.compile(r"(?<=\w)['’](?=\w+$)")
_HYPHENATED = regex.compile(r"\p{L}-\p{L}")
_TERMINAL = regex.compile(r"[\p{Sentence_Terminal}…]+")
_CLOSER = regex.compile(r"""[\p{Sentence_Terminal}\p{Pe}\p{Pf}"']+""")
_TITLE = regex.compile(r"\p{Lu}[b-df-hj-np-tv-xz]*")  # F., Dr., Mrs.
_BLANK_LINE = re.compile(r"\n[ \t\r]*\n|\r[ \t]*\r")
_KEY_TRANSLATION = str.maketrans("123456789‘’“”„", '000000000\'\'"""')


def normalize_word(form: str) -> str:
    """Return the lookup key of `form`, which ignores case, digit values and quote styles."""
    if form.isascii():
        return form.lower() if form.isalpha() else form.lower().translate(_KEY_TRANSLATION)
    return unicodedata.normalize("NFC", form).lower().translate(_KEY_TRANSLATION)


class TokenSpans(NamedTuple):
    """Tokens with their character offsets in the original text."""

    words: list[str]
    starts: list[int]
    ends: list[int]


class Segmenter:
    """Tokenizes raw text by the conventions of tokenized training data.

    `known` counts that data's words by `normalize_word`. It shows how the data treats
    abbreviations, apostrophes, hyphens and scripts without spaces.
    """

    def __init__(self, tokenizer: TokenizerName, known: Mapping[str, int]) -> None:
        self.tokenizer = tokenizer
        self.known = known
        self._split_cached = lru_cache(1 << 17)(self._split_chunk)

    def __reduce__(self) -> tuple[type, tuple[TokenizerName, Mapping[str, int]]]:
        """Pickle and copy without the cache."""
        return type(self), (self.tokenizer, self.known)

    def words(self, text: str) -> list[str]:
        """Return the tokens of `text`, each a substring of it."""
        return [piece for chunk in _CHUNK.findall(text) for piece in self._split_cached(chunk)]

    def tokens(self, text: str) -> TokenSpans:
        """Return the tokens of `text` with their character offsets."""
        tokens, end = TokenSpans(self.words(text), [], []), 0
        for word in tokens.words:
            tokens.starts.append(start := text.index(word, end))
            tokens.ends.append(end := start + len(word))
        return tokens

    def _split_chunk(self, chunk: str) -> list[str]:
        if self.tokenizer != "words":
            return [word for word in split_verbatim(self.tokenizer, chunk) if word.strip()]
        if chunk.isascii() and chunk.isalpha():
            return [chunk]
        if (parts := chunk.split()) != [chunk]:  # a no-break space, as between two names
            return [word for part in parts for word in self._split_chunk(part)]
        pieces: list[str] = []
        for index, part in enumerate(_ADDRESS.split(chunk)):
            words = [] if index % 2 else split_verbatim("words", part)
            pieces += [part] if index % 2 else [p for word in words for p in self._split_word(word)]
        return self._merge_pieces(pieces) if self.known else pieces

    def _get_count(self, word: str) -> int:
        return self.known.get(normalize_word(word), 0)

    @cached_property
    def _splits_hyphens(self) -> bool:
        hyphenated = sum(count for word, count in self.known.items() if _HYPHENATED.search(word))
        return hyphenated <= self._get_count("-")

    def _split_word(self, word: str) -> list[str]:
        if "-" in word.strip("-") and self._splits_hyphens and not self._get_count(word):
            return [piece for part in re.split("(-)", word) for piece in self._split_word(part)]
        if not (match := _APOSTROPHE.search(word)):
            return [word]
        i = match.start()
        if self.known:  # as in do|n't, John|'s and l'|eau, by the side that has the apostrophe
            sides = {0: word, i - 1: word[i - 1 :], i: word[i:], i + 1: word[: i + 1]}
            counts = {cut: self._get_count(side) for cut, side in sides.items()}
            cut = 0 if counts[0] > 1 else max(counts, key=counts.__getitem__)
        else:
            cut = i + (i < len(word) - i - 1)
        return [word[:cut], word[cut:]] if cut else [word]

    def _merge_pieces(self, pieces: list[str]) -> list[str]:
        """Merge `pieces` into known words, by longest match."""
        words, start = [], 0
        while start < len(pieces):
            ends = range(min(start + MAX_PIECES, len(pieces)), start + 1, -1)
            end = next((e for e in ends if self._is_word(pieces[start:e])), start + 1)
            words.append("".join(pieces[start:end]))
            start = end
        return words

    def _is_word(self, pieces: list[str]) -> bool:
        word = "".join(pieces)
        if pieces[-1] != ".":
            return self._get_count(word) > 0
        is_initial = len(word) == 2 and word[0].isupper() and word != "I."
        return is_initial or 2 * self._get_count(word) > self._get_count(word[:-1])


def find_sentence_edges(text: str, tokens: TokenSpans) -> list[int]:
    """Return the index in `tokens` of each sentence's start, and then the token count."""
    words, starts, ends = tokens
    edges, terminal = [0], ""
    for index, (before, word) in enumerate(pairwise(words), start=1):
        gap = text[ends[index - 1] : starts[index]]
        if not before[0].isalnum() and _TERMINAL.fullmatch(before):
            is_title = before == "." and index > 1 and _TITLE.fullmatch(words[index - 2])
            terminal = "" if is_title else before
        elif terminal and not _CLOSER.fullmatch(before):
            terminal = ""
        if terminal and not gap and _CLOSER.fullmatch(word):
            continue
        has_ended = terminal and (gap or not terminal.isascii()) and not word[0].islower()
        if has_ended or (len(gap) > 1 and _BLANK_LINE.search(gap)):
            edges.append(index)
            terminal = ""
    return [*edges, len(words)] if words else edges


WIDTH_QUANTILE = 0.9  # of line lengths; the maximum may be a URL or an unwrapped heading
MIN_FILL_RATIO = 0.85  # of the width, since fmt and people break some lines early
MIN_FULL_LINE_SHARE = 0.75
MIN_CONTINUATION_SHARE = 0.3  # of lines that start with a letter that is not a capital
MAX_WIDTH = 200
MAX_SENTENCE_CHARACTERS = 1000  # on average
MIN_GROUP_LINES = 100

_SENTENCE_END = regex.compile(r"""(?r)[\p{Sentence_Terminal}…][\p{Pe}\p{Pf}"']*\s*\Z""")
_CONTINUATION = regex.compile(r"\s*[\p{Ll}\p{Lo}]")
_SENTENCE_BOUNDARY = regex.compile(
    r"""[.!?](?=[\p{Pe}\p{Pf}"']*(?:\s*$|\s+[\p{Lu}\p{Lo}]))|[^.!?\P{Sentence_Terminal}]"""
)
_FIRST_WORD = regex.compile(rf"\s*([{UNSPACED_SCRIPTS}]|\S+)")
_UNSPACED_BREAK = regex.compile(rf"\w-\w|[{UNSPACED_SCRIPTS}\u3001-\u303f\uff01-\uff65]{{2}}$")


def unwrap_lines(groups: Iterable[list[str]]) -> Iterator[list[str]]:
    """Yield each group of one file's lines with every hard-wrapped paragraph as one line.

    Text is wrapped if the lines that end inside a sentence are full, and the next lines continue
    it. Blank lines stay. A paragraph that spans two groups is yielded with the second.
    """
    pending: list[str] = []
    width = None
    for group in groups:
        lines = pending + group
        # A short final group holds too little evidence, and follows the group before it.
        if not pending or len(group) > MIN_GROUP_LINES:
            width = _detect_wrap_width(lines)
        paragraphs = [[lines[0]]]
        for line, following in pairwise(lines):
            if width and _is_soft_break(line, following, width):
                paragraphs[-1].append(following)
            else:
                paragraphs.append([following])
        pending = paragraphs.pop()
        if paragraphs:
            yield list(map(_join_lines, paragraphs))
    if pending:
        yield [_join_lines(pending)]


def _detect_wrap_width(lines: list[str]) -> int | None:
    """Return the width at which `lines` were wrapped, or None if they are separate texts."""
    adjacent = [pair for pair in pairwise(lines) if pair[0].strip() and pair[1].strip()]
    breaks = [pair for pair in adjacent if not _SENTENCE_END.match(pair[0])]
    if not breaks:
        return None
    lengths = sorted(len(line.rstrip()) for line in lines if line.strip())
    width = lengths[int(WIDTH_QUANTILE * len(lengths))]
    full_count = sum(_overflows(*pair, MIN_FILL_RATIO * width) for pair in breaks)
    continuation_count = sum(bool(_CONTINUATION.match(following)) for _, following in breaks)
    # Lines of equal length without punctuation are records, such as a tokenized corpus has.
    sentence_end_count = sum(len(_SENTENCE_BOUNDARY.findall(line)) for line in lines)
    is_wrapped = (
        width <= MAX_WIDTH
        and full_count >= MIN_FULL_LINE_SHARE * len(breaks)
        and continuation_count >= MIN_CONTINUATION_SHARE * len(breaks)
        and sentence_end_count * MAX_SENTENCE_CHARACTERS >= sum(lengths)
    )
    return width if is_wrapped else None


def _overflows(line: str, following: str, width: float) -> bool:
    """Return whether `line` exceeds `width` with the first word of `following` appended."""
    return len(line.rstrip()) + 1 + len(_FIRST_WORD.findall(following)[0]) > width


def _is_soft_break(line: str, following: str, width: int) -> bool:
    if not (line.strip() and following.strip()):
        return False
    if _SENTENCE_END.match(line):  # which may end a paragraph, unless the break was forced
        return _overflows(line, following, width)
    return following.lstrip()[0].islower() or _overflows(line, following, MIN_FILL_RATIO * width)


def _join_lines(lines: list[str]) -> str:
    """Join with spaces, except after a hyphen and inside a script that has no spaces."""
    if len(lines) == 1:
        return lines[0]
    parts = [lines[0].rstrip()]
    for line in map(str.strip, lines[1:]):
        is_unspaced = _UNSPACED_BREAK.search(parts[-1][-2:] + line[0])
        parts.append(line if is_unspaced else f" {line}")
    return "".join(parts)
