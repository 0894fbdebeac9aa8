"""Uploading a model to the Hugging Face Hub. Imports no torch."""

import contextlib
import json
import re
import shlex
import tempfile
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from winsum.errors import InputError
from winsum.modeling.serialization.model_directory import (
    CONFIG_FILE,
    EXPORTED_FILES,
    MODEL_CARD_FILE,
    REPO_ID_PATTERN,
    TRAINED_FILES,
    WEIGHTS_FILE,
    read_config,
)

if TYPE_CHECKING:
    from huggingface_hub import HfApi, ModelInfo

MODEL_NAME_PLACEHOLDER = "THIS_FOLDER"  # stored in model cards; `push_model` replaces it with the repository ID
MODEL_CARD_METADATA = "library_name: winsum\npipeline_tag: summarization\ntags: [winsum, summarization, lstm]\n"
_BOILERPLATE_FILES = (".git*", "LICENSE*", MODEL_CARD_FILE)  # a repository can have these before its first model
_CARD_REPO_ID = re.compile(rf'Summarizer\.from_pretrained\("({REPO_ID_PATTERN})"\)')


def format_usage_section(fields: Sequence[str]) -> str:
    """Returns the model card's usage examples. `fields` are the field names of a multi-field model."""
    python_input = json.dumps(dict.fromkeys(fields, "a text"), ensure_ascii=False) if fields else '"a text"'
    shell_input = shlex.quote(python_input) if fields else python_input
    return f"""\
winsum is not on PyPI. Install it from a clone of its repository, and load the model by directory or repository ID:

```bash
pip install .    # in the clone
winsum summarize --model {MODEL_NAME_PLACEHOLDER} {shell_input}
```

```python
from winsum import Summarizer

Summarizer.from_pretrained("{MODEL_NAME_PLACEHOLDER}").summarize([{python_input}])
```
"""


def read_model_card(directory: Path) -> str:
    """Returns the model card in `directory`, or a minimal one if there is none, as in an unfinished run."""
    if (path := directory / MODEL_CARD_FILE).is_file():
        return path.read_text("utf-8")
    usage_section = format_usage_section(read_config(directory).fields)
    return f"---\n{MODEL_CARD_METADATA}---\n\n# A winsum summarizer\n\n{usage_section}"


def push_model(directory: Path, repo_id: str, private: bool, token: str | None, commit_message: str) -> str:
    """Uploads the model files in `directory` in one commit, and returns the repository URL."""
    read_config(directory)  # raises if the model was deleted after it was loaded
    patterns = TRAINED_FILES if (directory / WEIGHTS_FILE).is_file() else EXPORTED_FILES
    local_files = _filter_file_names((path.name for path in directory.iterdir() if path.is_file()), patterns)
    local_files.add(MODEL_CARD_FILE)
    try:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

        api = HfApi(token=token)
        repo_url = api.create_repo(repo_id, private=private, exist_ok=True)
        repository = api.model_info(repo_url.repo_id)
        if private and not repository.private:
            raise InputError(f"{repo_url.repo_id} exists and is public; choose another repo_id, or pass private=False")
        remote_files = _list_remote_model_files(api, repository)
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationDelete(name) for name in sorted(remote_files - local_files)),
            *(CommitOperationAdd(name, directory / name) for name in sorted(local_files - {MODEL_CARD_FILE})),
            CommitOperationAdd(MODEL_CARD_FILE, _render_model_card(directory, repo_url.repo_id).encode()),
        ]
        api.create_commit(repo_url.repo_id, operations, commit_message=commit_message, parent_commit=repository.sha)
    except InputError:
        raise
    except Exception as error:  # the Hub client's exceptions have no common base class
        raise InputError(f"cannot push to {repo_id}: {' '.join(str(error).split())}") from error
    return str(repo_url)


def _list_remote_model_files(api: "HfApi", repository: "ModelInfo") -> set[str]:
    """Returns the files of the winsum model in `repository`. Raises InputError if it has unrelated content instead."""
    from huggingface_hub import ModelCard

    file_names = {file.rfilename for file in repository.siblings or []}
    with tempfile.TemporaryDirectory() as directory:

        def download_file(name: str) -> Path:
            return Path(api.hf_hub_download(repository.id, name, revision=repository.sha, cache_dir=directory))

        if CONFIG_FILE in file_names:
            with contextlib.suppress(InputError):
                export_checksums = read_config(download_file(CONFIG_FILE).parent).export_checksums
                export_files = [*(export_checksums or ()), *(name for name in EXPORTED_FILES if "*" not in name)]
                return file_names.intersection(export_files if export_checksums else TRAINED_FILES)
        # The Hub generates a card with only metadata if a repository is created with a license.
        elif file_names == _filter_file_names(file_names, _BOILERPLATE_FILES) and not (
            MODEL_CARD_FILE in file_names and ModelCard.load(download_file(MODEL_CARD_FILE)).text.strip()
        ):
            return set()
    raise InputError(
        f"{repository.id} has files that are not a model of this or an earlier winsum release; "
        "choose another repo_id, or delete them first"
    )


def _filter_file_names(names: Iterable[str], patterns: tuple[str, ...]) -> set[str]:
    return {name for name in names if "/" not in name and any(fnmatchcase(name, pattern) for pattern in patterns)}


def _render_model_card(directory: Path, repo_id: str) -> str:
    """Substitutes `repo_id` for the placeholder or, in a downloaded model's card, for the previous repository ID."""
    card = read_model_card(directory)
    match = None if MODEL_NAME_PLACEHOLDER in card else _CARD_REPO_ID.search(card)
    return card.replace(match[1] if match else MODEL_NAME_PLACEHOLDER, repo_id)
