"""A model in Hugging Face's layout, from a folder or from the Hub. Loads no TensorFlow.

Only JSON, plain text and safetensors are read, so nothing that a model brings is ever run.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from meshipu.data.files import PathLike, read_bytes
from meshipu.errors import UserError, import_extra

CONFIG = "config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FLOATS = ("BF16", "F16", "F32", "F64")


def library(name: str) -> Any:
    return import_extra(name, "huggingface", "A model in Hugging Face's layout")


def refuse(heading: str, problems: list[str], most: int = 10) -> None:
    """Raises UserError if there are problems."""
    if len(problems) > most:
        problems = [*problems[:most], f"and {len(problems) - most} more."]
    if problems:
        raise UserError(f"{heading}:" + "".join(f"\n  - {problem}" for problem in problems))


def read_json(path: PathLike) -> dict[str, Any]:
    contents = read_bytes(path)
    try:
        value = json.loads(contents)
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold a JSON object.")
    return value


class Repository:
    """A model's files. Those on the Hub are downloaded to its cache when they are asked for.

    Args:
        source: A folder, or else a name such as "distilbert/distilgpt2".
        revision: A branch, tag or commit on the Hub.
    """

    def __init__(self, source: str, revision: str | None = None) -> None:
        self.name, self._revision = source, revision
        self._folder = Path(source).expanduser()
        self._is_local = bool(source) and self._folder.is_dir()
        for name in ("safetensors", "tokenizers"):  # Say so before a long download.
            library(name)
        if self._is_local and revision:
            raise UserError(f"{source} is a folder, which has no revisions. Drop --revision.")
        if self._folder.is_file():
            raise UserError(f"{source} is a file. Name the folder that has the model's {CONFIG}.")
        if not self._is_local and not _HUB_NAME.fullmatch(source):
            raise UserError(
                f"{source!r} is neither a folder nor the name of a model on Hugging Face, such as "
                "distilbert/distilgpt2."
            )

    def config(self) -> dict[str, Any]:
        if not self._fetch(CONFIG):
            raise UserError(f"{self.name} has no {CONFIG}, so it is not a Hugging Face model.")
        return read_json(self._folder / CONFIG)

    def optional(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, which is empty if the model has no such file."""
        return read_json(self._folder / name) if self._fetch(name) else {}

    def files(self, *names: str) -> list[Path]:
        """The paths of these files, or none if the model lacks one."""
        return [self._folder / name for name in names] if self._fetch(*names) else []

    def tensors(self) -> "Tensors":
        names = [WEIGHTS]
        if not self._fetch(WEIGHTS):
            if not self._fetch(INDEX):
                raise UserError(
                    f"{self.name} has no {WEIGHTS}. Other formats, such as pytorch_model.bin, can "
                    "run code as they load, so they are not read. If you trust the model, load it "
                    "with transformers, call save_pretrained, and import that folder."
                )
            files = read_json(self._folder / INDEX).get("weight_map")
            names = sorted(set(map(str, files.values()))) if isinstance(files, dict) else []
            if not names or not all(re.fullmatch(r"[\w.-]+\.safetensors", name) for name in names):
                raise UserError(
                    f"{self._folder / INDEX} does not list safetensors files beside it."
                )
            if not self._fetch(*names):
                raise UserError(f"{self.name} lacks some of the files {', '.join(names)}.")
        return Tensors([self._folder / name for name in names])

    def _fetch(self, *names: str) -> bool:
        """Returns whether the model has all of these files, which are then in its folder."""
        if self._is_local:
            return all((self._folder / name).is_file() for name in names)
        return all(map(self._download, names))

    def _download(self, name: str) -> bool:
        hub = library("huggingface_hub")
        try:
            path = Path(hub.hf_hub_download(self.name, name, revision=self._revision))
        except hub.errors.RemoteEntryNotFoundError:
            return False
        except Exception as error:  # Its HTTP client's errors differ between its versions.
            # A mirror may answer a bare 404, which the client takes for a broken connection.
            response = getattr(error.__cause__, "response", None)
            if name != CONFIG and getattr(response, "status_code", None) == 404:
                return False
            cached = hub.try_to_load_from_cache(self.name, name, revision=self._revision)
            if not isinstance(cached, str | None):  # The cache knows that there is no such file.
                return False
            reason = next(filter(None, str(error).splitlines()), type(error).__name__)
            raise UserError(
                f"There is no folder {self.name}, and Hugging Face did not supply {name} for a "
                f"model of that name: {reason.rstrip('.')}. A private model needs `hf auth login`."
            ) from error
        # The folder is named after the commit. A branch could move on between two files.
        self._folder, self._revision = path.parent, path.parent.name
        return True


class Tensors:
    """The tensors of some safetensors files, to be read a block at a time.

    Attributes:
        shapes: Each tensor's shape, by name.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        for path in paths:
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118 (It is no dict.)
                    self.shapes[name] = tuple(file.get_slice(name).get_shape())
                    self._paths[name] = path

    def read(self, name: str, index: tuple[slice, ...]) -> np.ndarray:
        """Returns a block of one tensor, in float32."""
        path = self._paths[name]
        # Opened for each block: the pages of a file that stayed mapped would add up to the model.
        with _opened(path) as file:
            tensor = file.get_slice(name)
            if tensor.get_dtype() not in _FLOATS:
                raise UserError(
                    f"{name} in {path} has the type {tensor.get_dtype()}. Import a model that is "
                    "not quantized."
                )
            block = np.asarray(tensor[index], np.float32)
        if not np.isfinite(block).all():
            raise UserError(f"{name} in {path} holds a NaN or an infinity.")
        return block


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    safetensors = library("safetensors")
    library("ml_dtypes")  # It teaches NumPy bfloat16.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {error}. Download or copy it again.") from None
