"""Finding a model's folder, and reading its text files."""

import codecs
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from latentserve.errors import ConfigError
from latentserve.options import EngineOptions

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
# Where ModelOpt, GPTQ, AWQ, AutoRound and ModelSlim describe a format that config.json may not mention.
QUANTISATION_FILES = ["hf_quant_config.json", "quantize_config.json", "quant_config.json"]
QUANTISATION_FILES += ["quantization_config.json", "quant_model_description.json"]
_SMALL_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "special_tokens_map.json"]
_SMALL_FILES += ["added_tokens.json", "chat_template.*", "additional_chat_templates/*", "tiktoken.model", INDEX_FILE]
_SMALL_FILES += QUANTISATION_FILES
_LFS_POINTER = b"version https://git-lfs."


def read_text(path: Path) -> str:
    """The file's text, whichever byte order mark and line ends an editor gave it."""
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 (at byte {error.start}). Save it as UTF-8.") from None
    refuse_lfs_pointer(path, data)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    """A clone made without Git LFS has three lines of text in place of each large file."""
    if start.startswith(_LFS_POINTER):
        raise ConfigError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}. Correct it or download it again.") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object. Correct it or download it again.")
    return content


def weight_files(folder: Path) -> list[str]:
    """Names of the safetensors files, relative to the folder. They need not exist yet."""
    if not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ConfigError(f"{folder / INDEX_FILE} has no valid weight_map. Download it again.")
    names = sorted(set(weight_map.values()))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ConfigError(f"{folder / INDEX_FILE} names {name}, outside the model's folder. Correct the index.")
    return names


def find_folder(options: EngineOptions) -> Path:
    """The local folder of the model. A hub model's small files are downloaded first."""
    folder = _with_small_files(options)
    if not (folder / "config.json").exists():
        raise ConfigError(f"{options.model} has no config.json. Name a model in the Hugging Face layout.")
    return folder


def tokenizer_folder(options: EngineOptions, model_folder: Path) -> Path:
    """Where the tokenizer and the chat template are."""
    name = options.tokenizer or options.model
    if name == options.model and options.tokenizer_revision in (None, options.revision):
        return model_folder
    return _with_small_files(replace(options, model=name, revision=options.tokenizer_revision))


def _with_small_files(options: EngineOptions) -> Path:
    if (folder := Path(options.model).expanduser()).is_dir():
        return folder
    if folder.exists() or options.model.startswith(("/", ".", "~")):
        raise ConfigError(f"{options.model} is not a folder. Name a model's folder or a Hugging Face model.")
    return _download(options, _SMALL_FILES)


def with_weights(options: EngineOptions, folder: Path) -> Path:
    """The folder that `find_folder` gave, once it holds a hub model's weights too."""
    if _is_local(options.model):
        return folder
    return _download(replace(options, revision=folder.name), weight_files(folder))


def pin_revisions(options: EngineOptions) -> EngineOptions:
    """With hub models' commits in place of their branches, which can move while several processes load their files."""
    folder = find_folder(options)
    if (options.tokenizer or options.tokenizer_revision) and not _is_local(options.tokenizer or options.model):
        options = replace(options, tokenizer_revision=tokenizer_folder(options, folder).name)
    if not _is_local(options.model):
        options = replace(options, revision=folder.name)
    if (draft := options.speculation) and draft.method == "draft_model" and draft.model and not _is_local(draft.model):
        commit = find_folder(replace(options, model=draft.model, revision=draft.revision)).name
        options = replace(options, speculative_config={**(options.speculative_config or {}), "revision": commit})
    return options


def hub_commit(folder: Path) -> str | None:
    """The hub's cache names each snapshot's folder after its commit."""
    return folder.name if folder.parent.name == "snapshots" and len(folder.name) == 40 else None


def _is_local(model: str) -> bool:
    return Path(model).expanduser().is_dir()


def _download(options: EngineOptions, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    from latentserve.checkpoint.progress import LateBar

    try:
        folder = snapshot_download(
            options.model,
            revision=options.revision,
            cache_dir=options.download_dir,
            allow_patterns=patterns,
            tqdm_class=LateBar,
        )
    except Exception as error:  # the hub's client raises its own errors, its HTTP library's and the system's
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ConfigError(
            f"{options.model} is not a folder and could not be downloaded from Hugging Face ({reason}). "
            "Check the name, the revision and the network; a gated model needs HF_TOKEN."
        ) from None
    return Path(folder)
