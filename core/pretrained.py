"""Files of a pretrained model, from a local folder or the Hugging Face Hub."""

from pathlib import Path

from bigfair.core.errors import InputError, utf8_path


def pretrained_file(model: str, filename: str) -> Path | None:
    """The file's local path, or None if the model has no such file.

    A model is a folder, which needs no network, or a name, perhaps pinned as NAME@REVISION.
    """
    folder = Path(utf8_path(model)).expanduser()
    if folder.is_dir():
        return folder / filename if (folder / filename).is_file() else None
    name, _, revision = model.partition("@")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(f"{model}: no such folder. Name a model folder or a Hugging Face model.")
    return _from_hub(name, revision or None, filename)


def _from_hub(model: str, revision: str | None, filename: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, filename, revision=revision)
        if cached is not None:
            # Anything but a path is the cache's note that the model has no such file.
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(model, filename, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError as error:
        raise InputError(
            f"{model} is gated: its owners must let you in first.\nAccept its terms on its page of "
            "the Hugging Face Hub. Then set HF_TOKEN to a token of that account, or run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"{model} has no revision {revision}. Give a branch, a tag or a commit after the @."
        ) from error
    except Exception as error:  # The client raises a dozen unrelated types for "cannot get it".
        # A mirror of the Hub says that a file is absent with a bare 404.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
            return None
        raise InputError(
            f"cannot fetch {model} from the Hugging Face Hub ({type(error).__name__}).\n"
            f"Check the name and the network. Without a network, run `hf download {model} "
            "--local-dir FOLDER` elsewhere, copy the folder here and give its path as the name."
        ) from error
