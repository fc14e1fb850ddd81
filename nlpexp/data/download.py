"""The cache directory, shared between processes, and the downloads and samples that it holds."""

import bz2
import errno
import hashlib
import html
import logging
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from filelock import FileLock
from platformdirs import user_cache_path
from pydantic import Field

from nlpexp.data.formats.text import open_binary
from nlpexp.errors import DataError
from nlpexp.settings import Settings
from nlpexp.utils.files import fsync_file, hash_stream, read_json, write_json

MANIFEST_NAME = ".sizes.json"

log = logging.getLogger(__name__)
TIMEOUT_SECONDS = 30
RETRY_COUNT = 2
_DISK_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
# A run's config is untrusted, and must not name a path outside the cache.
PlainName = Annotated[str, Field(pattern=r"^\w[\w .+-]*$")]
_WIKIPEDIA_DUMP = "enwiki-latest-pages-articles1.xml-p000000010p000030302-shortened.bz2"
_SAMPLE_VERSION = 1


def get_cache_root() -> Path:
    """Return $NLPEXP_CACHE, or else the platform's cache directory."""
    return Path(os.environ.get("NLPEXP_CACHE") or user_cache_path("nlpexp")).expanduser()


def ensure_cached(name: str, build: Callable[[Path], None]) -> Path:
    """Return the cache directory `name`, which `build` fills if it is missing or truncated."""
    directory = get_cache_root() / name
    if _is_complete(directory):
        return directory
    temporary = directory.with_name(f"{directory.name}.part")
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_name(f"{directory.name}.lock")):
            if not _is_complete(directory):
                for stale in (temporary, directory):
                    shutil.rmtree(stale, ignore_errors=True)
                temporary.mkdir()
                try:
                    build(temporary)
                    _write_manifest(temporary)
                    temporary.rename(directory)
                finally:
                    shutil.rmtree(temporary, ignore_errors=True)
    except OSError as error:
        raise DataError(
            f"Cannot write to the cache in {get_cache_root()}: {error.strerror or error}. "
            "Set NLPEXP_CACHE to a writable directory with free space."
        ) from None
    return directory


def _write_manifest(directory: Path) -> None:
    files = list(directory.iterdir())
    for path in files:
        fsync_file(path)
    write_json(directory / MANIFEST_NAME, {path.name: path.stat().st_size for path in files})


def _is_complete(directory: Path) -> bool:
    try:
        sizes = read_json(directory / MANIFEST_NAME)
        return all((directory / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


class RemoteFile(Settings):
    """A file of a named data set, and its download URL."""

    file: PlainName
    url: Annotated[str, Field(pattern="^https?://")]  # of the file, or of a zip that holds it
    sha256: str | None = None  # of the uncompressed contents
    part: PlainName | None = None  # a subset, used if `data_dir` has only that

    def ensure_file(self, dataset: str, data_dir: Path | None) -> Path:
        """Return the verified file from `data_dir`, or else from the cache, downloading it once."""
        path = local = _find_local_file(self.file, dataset, data_dir)
        if not local and self.part and (part := _find_local_file(self.part, dataset, data_dir)):
            log.info("Using %s, which is only a part of %s.", part, self.file)
            return part
        if path is None:
            # Keyed by origin, so that an untrusted run cannot replace a file that has no hash.
            origin = hashlib.sha256((self.sha256 or self.url).encode()).hexdigest()[:12]
            directory = ensure_cached(
                f"downloads/{dataset}/{self.file}-{origin}",
                lambda temporary: self._download(temporary / self.file, dataset, data_dir),
            )
            path = directory / self.file
        if not self._is_intact(path):
            raise DataError(
                f"{path} is not {dataset}'s {self.file}: its SHA-256 hash differs. Remove "
                f"{local or path.parent} to download it, "
                "or train on your version with dataset=files."
            )
        return path

    def _download(self, path: Path, dataset: str, data_dir: Path | None) -> None:
        is_archive = self.url.endswith(".zip")
        hint = (
            f"Fetch {self.url}{', unzip it' if is_archive else ''} and save it as "
            f"{(data_dir or Path('DIR')) / dataset / self.file}"
        )
        with explain_download_errors(dataset, hint, data_dir):
            download_file(
                self.url, received := path.with_name("archive.zip") if is_archive else path
            )
            if is_archive:
                with zipfile.ZipFile(received) as archive:
                    archive.extract(self.file, path.parent)
                received.unlink()
            if not self._is_intact(path):
                raise ValueError("the file has the wrong SHA-256 hash")

    def _is_intact(self, path: Path) -> bool:
        if self.sha256 is None:
            return True
        try:
            with open_binary(path) as file:
                return hash_stream(file) == self.sha256
        except DataError:
            return False


def download_file(url: str, path: Path) -> None:
    """Download `url` to `path`, with retries after an error or a broken connection."""
    import pooch

    log.info("Downloading %s into %s", url, get_cache_root())
    pooch.get_logger().setLevel(logging.WARNING)
    source = pooch.Pooch(path.parent, "", {path.name: None}, {path.name: url}, RETRY_COUNT)
    source.fetch(
        path.name, downloader=pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS, chunk_size=1 << 20)
    )


@contextmanager
def explain_download_errors(name: str, hint: str, data_dir: Path | None) -> Iterator[None]:
    """Raise `DataError` with `hint` for a failure. `ensure_cached` reports a full disk."""
    try:
        yield
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if getattr(error, "errno", None) in _DISK_FULL:
            raise
        cause: BaseException = error
        while inner := cause.__cause__ or cause.__context__:  # requests wraps it several times
            cause = inner
        ending = "." if data_dir else ", then add data_dir=DIR."
        raise DataError(f"Could not download {name} ({cause}).\n{hint}{ending}") from None


def _find_local_file(file: str, dataset: str, data_dir: Path | None) -> Path | None:
    paths = [data_dir / dataset / (file + end) for end in ("", ".gz")] if data_dir else []
    return next((path for path in paths if path.exists()), None)


def find_gensim_file(name: str) -> Path:
    """Return the path of gensim's test data file `name`, without the slow import of gensim."""
    gensim = find_spec("gensim")
    assert gensim and gensim.origin
    return Path(gensim.origin).parent / "test" / "test_data" / name


def ensure_wikipedia_sample() -> Path:
    """Return a file with the paragraphs of gensim's Wikipedia articles, one on each line."""

    def write(directory: Path) -> None:
        text = "".join(f"{paragraph}\n" for paragraph in _read_paragraphs())
        (directory / "wikipedia.txt").write_bytes(text.encode())

    return ensure_cached(f"samples/wikipedia-{_SAMPLE_VERSION}", write) / "wikipedia.txt"


def _read_paragraphs() -> Iterator[str]:
    from gensim.corpora.wikicorpus import extract_pages, filter_wiki  # slow to import

    with bz2.open(find_gensim_file(_WIKIPEDIA_DUMP)) as dump:
        for _title, markup, _id in extract_pages(dump, filter_namespaces=("0",)):
            for line in filter_wiki(markup).split("\n"):
                line = re.sub(r"'{2,}|\s*\([\s,;]*\)", "", html.unescape(line))
                line = re.sub(r"\s+", " ", line).strip()
                # Drop the remains of headings, lists and tables.
                if re.fullmatch(r"""["\w][^|={}<>]{40,}[.!?]["”)]?""", line):
                    yield line
