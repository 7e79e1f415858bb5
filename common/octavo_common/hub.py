"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import (
    RepoFile,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    is_offline_mode,
    list_repo_tree,
    snapshot_download,
)
from tqdm import tqdm

from octavo_common import hub_statuses, progress
from octavo_common.errors import FatalError, first_line


def _with_bar(download: Callable[..., Any], *arguments: Any, **settings: Any) -> Path:
    """Runs a huggingface_hub download, with one progress bar in place of its two."""
    meters: list[Any] = []  # of the bytes received, and of those written

    class Meter(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **settings | {"file": io.StringIO(), "disable": False})
            if self.unit == "B":
                meters.append(self)

        def display(self, *_: Any, **__: Any) -> None:
            """Only the counts are wanted."""

    def measure() -> tuple[int, int]:
        done = max((meter.n for meter in meters), default=0)
        total = min((meter.total for meter in meters if meter.total), default=0)
        return int(done), int(max(done, total))

    with progress.bar("Downloading", measure, is_in_bytes=True):
        return Path(download(*arguments, **settings, tqdm_class=Meter))


def fetch(
    source: str, revision: str | None, patterns: list[str], anchor: str = "config.json"
) -> Path:
    """Returns the folder of a model's files. For a Hub model, downloads those in `patterns`.

    A Hub model's folder is named after its commit. It must have the file `anchor`. With
    HF_HUB_OFFLINE, the folder holds only what is already cached.
    """
    if Path(source).is_dir():
        return Path(source)
    if Path(source).is_file():
        raise FatalError(f"{source} is a file: give the model's folder, or a .gguf file")
    if source.startswith(("/", ".", "~")):
        raise FatalError(f"the model folder {source} does not exist")
    if ":" in source:
        raise FatalError(f"give a GGUF model by its file, as {source.partition(':')[0]}/FILE.gguf")
    with _downloading(source, revision, anchor):
        # As in transformers, the commit comes from one file's download. A mirror's API may name a
        # newer commit, whose files the mirror lacks.
        folder = _with_bar(hf_hub_download, source, anchor, revision=revision).parent
        # A * also matches a slash, so top-level patterns are downloaded separately.
        top = [pattern for pattern in patterns if "/" not in pattern]
        nested = [pattern for pattern in patterns if "/" in pattern]
        for allowed, ignored in ((top, ["*/*"]), (nested, None)):
            if allowed and not is_offline_mode():
                _with_bar(
                    snapshot_download,
                    source,
                    revision=folder.name,
                    allow_patterns=[anchor, *allowed],  # it warns if none matches
                    ignore_patterns=ignored,
                )
        return folder


def fetch_gguf(source: str, revision: str | None) -> tuple[list[Path], str]:
    """Returns a GGUF model's files, and its commit if it is `owner/name/FILE.gguf` on the Hub."""
    if Path(source).exists():
        return [Path(name) for name in _parts_of(source)], ""
    if source.startswith(("/", ".", "~")) or source.count("/") < 2 or Path(source).parent.is_dir():
        raise FatalError(
            f"the file {source} does not exist; one on the Hub is OWNER/NAME/FILE.gguf"
        )
    owner, name, path = source.split("/", 2)
    files = []
    for part in _parts_of(path):
        with _downloading(repository := f"{owner}/{name}", revision, part):
            files.append(_with_bar(hf_hub_download, repository, part, revision=revision))
        revision = files[0].parents[path.count("/")].name
    return files, str(revision)


def _parts_of(name: str) -> list[str]:
    """The names of all the parts of a split GGUF model, given the name of any part."""
    if not (match := re.fullmatch(r"(.*)-\d{5}(-of-(\d{5})\.gguf)", name, re.IGNORECASE)):
        return [name]
    return [f"{match[1]}-{index + 1:05}{match[2]}" for index in range(max(1, int(match[3])))]


@contextmanager
def _downloading(source: str, revision: str | None, file: str) -> Iterator[None]:
    """Turns the Hub's errors into ones that say what to do."""
    try:
        yield
    except errors.GatedRepoError as error:
        raise FatalError(
            f"{source} is gated ({hub_statuses.name_of(error)}): "
            "accept its terms on huggingface.co, and set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise FatalError(f"{source} has no revision {revision}") from error
    except errors.RemoteEntryNotFoundError as error:
        advice = f"; a GGUF model is {source}/FILE.gguf" if file == "config.json" else ""
        raise FatalError(f"{source} has no {file}{advice}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        status = hub_statuses.name_of(error) or "no valid name"
        raise FatalError(
            f"{source} is neither a folder nor a model on the Hub ({status}): "
            "check the name, and set HF_TOKEN for a private one"
        ) from error
    except Exception as error:  # network, disk and Hub errors share no narrower base class
        cause = hub_statuses.explanation(error) or first_line(error)
        raise FatalError(f"cannot download {source}: {cause}") from error


@contextmanager
def explaining_missing_files(source: str, folder: Path) -> Iterator[None]:
    """Replaces an error about a fetched folder with the Hub's refusal to list it, if there is one.

    After such a refusal, huggingface_hub gives whatever is in the cache, and no error.
    """
    try:
        yield
    except FatalError:
        if not (Path(source).expanduser().is_dir() or is_offline_mode()):
            with _downloading(source, folder.name, "list of files"):
                next(iter(list_repo_tree(source, revision=folder.name)), None)
        raise


def file_hashes(source: str, commit: str) -> dict[str, str]:
    """The SHA-256 hash of each large file of a Hub model. Empty if the Hub cannot be asked."""
    try:
        files = list(list_repo_tree(source, revision=commit))
    except Exception:  # as in `_downloading`; a model in the cache is served without the Hub
        return {}
    return {file.path: file.lfs.sha256 for file in files if isinstance(file, RepoFile) and file.lfs}


def file_sizes(source: str, names: list[str]) -> dict[str, int]:
    """The size of each named file that a Hub repository has. It asks as a download would."""
    sizes = {}
    for name in names:
        try:
            sizes[name] = get_hf_file_metadata(hf_hub_url(source, name)).size or 0
        except errors.RemoteEntryNotFoundError:
            continue
        except Exception:  # a download then fails too and says why, or the cache has the files
            break
    return sizes
