"""The choices of `dataset=`: each is a schema that locates the text of its splits."""

import hashlib
import io
import json
import logging
import re
import shutil
import zipfile
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, starmap
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, Self

from pydantic import AfterValidator, Field, PrivateAttr, WrapValidator, model_validator

from nlpexp.data.download import (
    PlainName,
    RemoteFile,
    download_file,
    ensure_cached,
    ensure_wikipedia_sample,
    explain_download_errors,
    find_gensim_file,
)
from nlpexp.data.formats import arrow, tables
from nlpexp.data.formats.objects import format_row_location
from nlpexp.data.formats.tables import LABEL, TAGS, TEXT, Column, is_index, match_columns
from nlpexp.data.formats.text import (
    BLOCK_CHARS,
    HEADER_SEARCH_LINES,
    find_files,
    format_input_name,
    group_texts,
    is_interactive,
    join_into_blocks,
    read_blocks,
    read_lines,
)
from nlpexp.data.labels import ColumnKey, LabelSettings, LabelType
from nlpexp.data.split_settings import SplitSettings
from nlpexp.data.tokenizers import TokenizerName
from nlpexp.errors import DataError
from nlpexp.settings import Count, Location, Seed
from nlpexp.utils.files import hash_file

log = logging.getLogger(__name__)

Context = Literal["stream", "line"]
Content = Literal["running text", "tagged words", "trees", "classified texts", "questions"]

UD_ARCHIVE_URL = (
    "https://github.com/UniversalDependencies/UD_{name}/archive/refs/tags/r{release}.zip"
)
UD_RELEASE = "2.16"
UD_SPLITS = {"train": "train", "valid": "dev", "test": "test"}
MEMORY_PREFIX = "memory:"  # before the hash of a split that was passed in Python


def _is_reference(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(MEMORY_PREFIX + "[0-9a-f]{16}", value))


SplitLocation = Annotated[
    Location, WrapValidator(lambda value, check: value if _is_reference(value) else check(value))
]


class Text(Protocol):
    """The text of one split. `str()` names it in messages."""

    def fingerprint(self) -> str:
        """Return a string that changes whenever the text may have changed."""

    def read_blocks(self) -> Iterator[str]:
        """Yield the text in blocks of bounded size that split no word."""


@dataclass(frozen=True)
class FileText:
    """A `Text` in files. Of a table, it is the cells of `column`."""

    paths: Sequence[Path | None]  # None is standard input
    encoding: str = "utf-8"
    column: str | None = None  # a name or an index

    def __post_init__(self) -> None:
        if self.column is not None:
            object.__setattr__(self, "column", str(self.column))

    def with_default_column(self, column: str | None, separator: str | None = "\t") -> Self:
        """Return this file with the `column` that a model was trained on, unless it names one.

        A file without a table's extension takes `column` only if it has that column, when its
        lines are split at `separator` (None: any whitespace).
        """
        path = self.paths[0]
        if self.column or not column:
            return self
        if self.may_be_columns and (separator is None or not self.is_table):
            lines = read_lines(path, self.encoding) if path and path.is_file() else ()
            top = islice(filter(str.strip, lines), HEADER_SEARCH_LINES)
            rows = [tuple(line.split(separator)) for line in top]
            parts = TEXT.bind(column).split()
            hits = [len(row) > 1 and all(match_columns(c, row) for c in parts) for row in rows]
            if not (2 * sum(hits) > len(hits) if is_index(parts[0].key) else any(hits[:1])):
                return self
        return replace(self, column=column)

    def fingerprint(self) -> str:
        """Return the files' hashes and formats, the encoding and the column."""
        files = [path for path in self.paths if path and path.is_file()]
        if len(files) < len(self.paths):
            raise DataError(
                f"Training cannot read a pipe or a broken link, as in {self}. Give a file."
            )
        contents = [(hash_file(path), tables.get_table_format(path)) for path in files]
        return repr((contents, self.encoding, self.column))

    def read_blocks(self) -> Iterator[str]:
        """Yield the text in blocks of bounded size that split no word."""
        for part in self.split_files():
            if part.column or part.is_table:
                texts = tables.read_text_column(part.read_rows(), TEXT.bind(part.column))
                yield from join_into_blocks(texts)
            else:
                yield from read_blocks(part.paths[0], self.encoding)

    def read_lines(self) -> Iterator[str]:
        """Yield the lines; of a table, one cell for each row, even an empty one."""
        for part in self.split_files():
            if part.column or part.is_table:
                rows = part.read_rows(keep_empty=True)
                yield from tables.read_text_column(rows, TEXT.bind(part.column))
            else:
                yield from read_lines(part.paths[0], self.encoding)

    def read_line_groups(self, characters: int = BLOCK_CHARS) -> Iterator[list[str]]:
        """Yield lists of lines of about `characters` characters; from a terminal, single lines."""
        return group_texts(self.read_lines(), 1 if is_interactive(self.paths[0]) else characters)

    def split_files(self) -> list[Self]:
        """Return a source for each file. If some are tables, `column` applies only to those."""
        formats = list(map(tables.get_table_format, self.paths))
        has_table = any(formats)
        return [
            replace(self, paths=[path], column=self.column if kind or not has_table else None)
            for path, kind in zip(self.paths, formats, strict=True)
        ]

    @property
    def is_table(self) -> bool:
        """Whether every file has the extension of a table format."""
        return all(map(tables.get_table_format, self.paths))

    @property
    def may_be_lines(self) -> bool:
        """Whether the files may hold plain lines, as some named .tsv do."""
        return not self.column and self.may_be_columns

    @property
    def may_be_columns(self) -> bool:
        """Whether its extension permits a column file, with a token on each line."""
        return {*map(tables.get_table_format, self.paths)} <= {None, "tsv"}

    def read_rows(
        self, columns: Sequence[Column] = (), keep_empty: bool = False
    ) -> Iterator[tables.Row]:
        """Yield the rows of tables that must have `columns`; by default, the text column."""
        columns = columns or [TEXT.bind(self.column)]
        for path in self.paths:
            yield from tables.read_rows(path, self.encoding, columns, keep_empty)

    def __str__(self) -> str:
        others = len(self.paths) - 1
        return format_input_name(self.paths[0]) + (f" and {others} more" if others else "")


@dataclass(frozen=True)
class HubText:
    """A `Text` in a `datasets` table, with the same methods as `FileText`."""

    table: Any
    column: str | None
    name: str

    def fingerprint(self) -> str:
        """Return the SHA-256 of the text column."""
        digest = hashlib.sha256()
        for block in self.read_blocks():
            digest.update(block.encode())
        return digest.hexdigest()

    def read_blocks(self) -> Iterator[str]:
        """Yield the text column in blocks, with a line for each cell."""
        return join_into_blocks(tables.read_text_column(self.read_rows(), TEXT.bind(self.column)))

    def split_files(self) -> list[Self]:
        """Return this table alone."""
        return [self]

    def read_rows(self, columns: Sequence[Column] = ()) -> Iterator[tables.Row]:
        """Yield the rows. `columns` is unused, since there is no header to find."""
        return starmap(tables.Row, arrow.read_records(self.table, self.name))

    def has_hidden_labels(self, columns: Sequence[Column]) -> bool:
        """Return whether a selected column has only placeholders, such as -1."""
        keys = tuple(self.table.column_names)
        found = [keys[i] for column in columns for i in match_columns(column, keys)]
        cells = (row.cells[key] for row in self.read_rows() for key in found)
        values = (value for cell in cells for value in (cell if isinstance(cell, list) else [cell]))
        return bool(found) and all(value in (None, -1, "") for value in values)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class MemoryText:
    """A `Text` that was passed in Python as the argument `name`, with `FileText`'s methods."""

    content: bytes = field(repr=False)  # JSON Lines: objects, or arrays for a user's task
    name: str
    column: str | None = None

    def fingerprint(self) -> str:
        """Return the content's hash and the column."""
        return repr((hashlib.sha256(self.content).hexdigest(), self.column))

    def read_blocks(self) -> Iterator[str]:
        """Yield the text column in blocks, with a line for each cell."""
        return join_into_blocks(self.read_lines())

    def read_lines(self) -> Iterator[str]:
        """Yield the cells of the text column."""
        return tables.read_text_column(self.read_rows(), TEXT.bind(self.column))

    def split_files(self) -> list[Self]:
        """Return this source alone."""
        return [self]

    def read_rows(self, columns: Sequence[Column] = ()) -> Iterator[tables.Row]:
        """Yield the rows. The cells of an array are `columns`, in order."""
        names = [column.key or column.default_names[0] for column in columns or [TEXT]]
        for index, line in enumerate(io.BytesIO(self.content)):
            location, cells = format_row_location(self.name, index), json.loads(line)
            if isinstance(cells, list):
                if cells and len(cells) < len(names) and isinstance(cells[0], list):
                    cells = [*cells[0], *cells[1:]]  # as in ((first, second), target)
                if len(cells) != len(names):
                    raise DataError(
                        f"{location} has {len(cells)} cells, and the task reads {len(names)}: "
                        f"{', '.join(names)}."
                    )
                cells = dict(zip(names, cells, strict=True))
            yield tables.build_json_row(location, cells)

    def __str__(self) -> str:
        return self.name


Source = FileText | HubText | MemoryText  # the sources of labelled data


class Dataset(LabelSettings, SplitSettings):
    """The settings that every choice of `dataset=` has."""

    holds: Content | None = None  # None: whatever the model reads
    tokenizer: Literal["auto", TokenizerName] = "auto"
    lowercase: bool = False
    min_count: Count | None = None
    max_vocab: Annotated[int, Field(ge=3)] | None = None
    split_seed: Seed = 0
    split_version: Literal[1, 2] = 2  # 1, by position, comes from the migration of an older run
    context: Context = "stream"

    @property
    def is_strict(self) -> bool:
        return self.split_version > 1

    def supports_content(self, content: Content) -> bool:
        """Return whether a task that reads `content` can use this data set."""
        return self.holds in (None, content) or (self.holds, content) == ("trees", "tagged words")

    @abstractmethod
    def texts(self, data_dir: Path | None) -> dict[str, Text]:
        """Return the `Text` of the train split, and of valid and test if they exist."""


class WikipediaSample(Dataset):
    """`dataset=wikipedia_sample`."""

    def texts(self, data_dir: Path | None) -> dict[str, Text]:
        return {"train": FileText([ensure_wikipedia_sample()])}


class Sample(Dataset):
    """A small data set that nlpexp or gensim bundles."""

    file: PlainName
    package: Literal["nlpexp", "gensim"] = "nlpexp"
    encoding: str = "utf-8"

    def texts(self, data_dir: Path | None) -> dict[str, Text]:
        log.info(
            "This data is only a sample, too small for a useful model. See dataset= in --help."
        )
        own = Path(__file__).with_name("samples") / self.file
        path = own if self.package == "nlpexp" else find_gensim_file(self.file)
        return {"train": FileText([path], self.encoding)}


class Files(Dataset):
    """`dataset=files`: a file, directory or glob for each split, or data from Python."""

    train: SplitLocation
    valid: SplitLocation | None = None
    test: SplitLocation | None = None
    encoding: str = "utf-8"
    column: ColumnKey | None = None
    _contents: Mapping[str, bytes] = PrivateAttr(default_factory=dict)

    @property
    def contents(self) -> Mapping[str, bytes]:
        """The JSON Lines of the values of `get_references`, which are no part of the config."""
        return self._contents

    def with_contents(self, contents: Mapping[str, bytes]) -> Self:
        """Return a copy that also has `contents`."""
        copy = self.model_copy()
        copy._contents = {**self._contents, **contents}
        return copy

    def get_references(self) -> dict[str, str]:
        """Return the `memory:HASH` of each split that was passed in Python."""
        return {split: where for split, where in self._get_locations() if _is_reference(where)}

    def _get_locations(self) -> list[tuple[str, str]]:
        locations = {"train": self.train, "valid": self.valid, "test": self.test}
        return [(split, where) for split, where in locations.items() if where]

    def texts(self, data_dir: Path | None) -> dict[str, Text]:
        locations = self._get_locations()
        paths = {split: find_files(where) for split, where in locations if not _is_reference(where)}
        if len(paths.get("train", [])) > 1:
            # A directory or glob may include the validation or test files.
            evaluated = {*paths.get("valid", []), *paths.get("test", [])}
            if shared := sorted(evaluated.intersection(paths["train"])):
                raise DataError(
                    f"dataset.train includes {shared[0]}, which is also validation or test data. "
                    "Move that file, or narrow dataset.train with a glob."
                )
        return {
            split: FileText(paths[split], self.encoding, self.column)
            if split in paths
            else self._open_reference(split, where)
            for split, where in locations
        }

    def _open_reference(self, split: str, reference: str) -> MemoryText:
        if reference not in self._contents:
            raise DataError(
                f"dataset.{split}={reference} was passed in Python as {split}_data=. Give its "
                "file in that run's input_data directory."
            )
        return MemoryText(self._contents[reference], f"{split}_data", self.column)


class Hub(Dataset):
    """`dataset=hub`: a data set on the Hugging Face hub."""

    id: str
    config: str | None = None
    revision: str | None = None
    column: ColumnKey | None = None
    valid: Literal["auto"] | None = "auto"  # None: do not use the data set's own split
    test: Literal["auto"] | None = "auto"

    @model_validator(mode="before")
    @classmethod
    def _omit_default_splits(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Leave them unset, so that they enter neither a run's config nor its hash."""
        defaults = ("valid", "auto"), ("test", "auto")
        return dict(item for item in values.items() if item not in defaults)

    def texts(self, data_dir: Path | None) -> dict[str, Text]:
        # A task's config sets exactly the label settings that apply to it.
        columns = [LABEL.bind(self.label_column), TAGS.bind(self.tag_column)]
        columns = [column for column in columns if column.setting in self.model_fields_set]
        texts: dict[str, Text] = {}
        for split, table in arrow.load_hub(self.id, self.config, self.revision).items():
            if not getattr(self, split, True):
                continue
            text = HubText(table, self.column, f"{self.id} ({split})")
            if split != "train" and text.has_hidden_labels(columns):
                log.info("Skipping %s: its labels are hidden.", text)
            else:
                texts[split] = text
        return texts


class Named(Dataset):
    """A public data set with fixed files, such as `dataset=ptb`."""

    name: PlainName
    files: dict[Literal["train", "valid", "test"], RemoteFile]
    column: ColumnKey | None = None
    # The defaults of settings such as `column` for each `label_type`. The first is the default.
    presets: dict[LabelType, dict[str, Any]] | None = None

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Replace `presets` by the selected one's values, for the settings that are null."""
        if not isinstance(presets := values.get("presets"), dict) or not presets:
            return values
        label_type = str(values.get("label_type") or next(iter(presets)))
        if not isinstance(preset := presets.get(label_type), dict):
            raise ValueError(
                f"dataset.label_type={label_type} does not apply to {values.get('name')}, which "
                f"has: {', '.join(map(str, presets))}."
            )
        defaults = {key: value for key, value in preset.items() if values.get(key) is None}
        given = {key: value for key, value in values.items() if key != "presets"}
        return given | defaults | {"label_type": label_type}

    def texts(self, data_dir: Path | None) -> dict[str, Text]:
        return {
            split: FileText([remote.ensure_file(self.name, data_dir)], column=self.column)
            for split, remote in self.files.items()
        }


class Universal(Dataset):
    """`dataset=ud`: a treebank of Universal Dependencies, by name."""

    # Finnish-TDT; or fi_tdt, if `data_dir` has its files.
    treebank: Annotated[
        str, Field(pattern=r"^[\w-]+$"), AfterValidator(lambda name: name.removeprefix("UD_"))
    ]

    def texts(self, data_dir: Path | None) -> dict[str, Text]:
        files = self._find_local_files(data_dir) if data_dir else []
        files = files or self._download_files(data_dir)
        paths = {s: [f for f in files if f"-ud-{name}" in f.name] for s, name in UD_SPLITS.items()}
        if not paths["train"]:
            raise DataError(
                f"{self.treebank} has no training file in {files[0].parent}. To train on "
                "another of its files, use dataset=files."
            )
        return {split: FileText(found) for split, found in paths.items() if found}

    def _find_local_files(self, data_dir: Path) -> list[Path]:
        """Return the files of the first directory that has any. A split may be several files."""
        name = self.treebank
        patterns = [f"UD_{name}/*-ud-*", f"UD_{name}-r{UD_RELEASE}/*-ud-*", f"*/{name}-ud-*"]
        patterns += ["*-ud-*" if data_dir.resolve().name == f"UD_{name}" else f"{name}-ud-*"]
        found = [path for pattern in patterns for path in sorted(data_dir.glob(pattern))]
        found = [f for f in found if f.name.endswith((".conllu", ".conllu.gz"))]
        copies = {f for f in found if f.suffix == ".gz" and f.with_suffix("") in found}
        return [f for f in found if f not in copies and f.parent == found[0].parent]

    def _download_files(self, data_dir: Path | None) -> list[Path]:
        if "-" not in self.treebank:
            raise DataError(
                f"Found no files called {self.treebank}-ud-train.conllu under data_dir. "
                "To download a treebank, give its full name, as in dataset.treebank=Finnish-TDT."
            )
        url = UD_ARCHIVE_URL.format(name=self.treebank, release=UD_RELEASE)
        hint = (
            f"Check the name on universaldependencies.org. Or fetch {url} and put its files in "
            f"{(data_dir or Path('DIR')) / f'UD_{self.treebank}'}"
        )

        def build(directory: Path) -> None:
            with explain_download_errors(self.treebank, hint, data_dir):
                download_file(url, received := directory / "archive.zip")
                with zipfile.ZipFile(received) as archive:
                    for member in archive.namelist():
                        # Subdirectories hold drafts and sources.
                        if member.count("/") == 1 and member.endswith(".conllu"):
                            with (directory / Path(member).name).open("wb") as file:
                                shutil.copyfileobj(archive.open(member), file)
                received.unlink()
                if not any(directory.iterdir()):
                    raise ValueError("it holds no CoNLL-U file")

        return sorted(
            ensure_cached(f"downloads/ud/{self.treebank}-{UD_RELEASE}", build).glob("*.conllu")
        )
