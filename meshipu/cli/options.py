"""The flags that commands share, and the typed values that they become. Loads no TensorFlow."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from absl import flags

from meshipu.backends.choice import BACKENDS
from meshipu.cli import recipes
from meshipu.errors import LayoutError, UserError
from meshipu.ir.layout import Layout
from meshipu.ir.timetable import SCHEDULES
from meshipu.passes.options import OPTION_NAMES, SHARDING_LEVELS, GivenOptions, check_sharding
from meshipu.paths import AnyPath, as_path

PRECISIONS = ("float32", "bfloat16", "float16")
LARGEST_SEED = 2**31 - 1
EVAL_BATCHES = 50
_LARGEST_BATCH = 2**31 - 1
_UNUSED = "Accepted so that a flag file for training works; not used."


@dataclass(frozen=True)
class JobOptions:
    """What to run. None means "not given": a checkpoint's record or the recipe then decides."""

    model: str | None = None
    data: Path | None = None
    params: Mapping[str, str] = field(default_factory=dict)
    batch_size: int | None = None
    seed: int | None = None
    loss_scale: str | None = None
    layout: Layout | None = None
    options: GivenOptions = field(default_factory=GivenOptions)
    warm_start_from: AnyPath | None = None


class _Shorthand(flags.Flag):
    """--NAME=VALUE for --params=NAME=VALUE. It joins that flag's list, so the later one wins."""

    def __init__(
        self, values: flags.FlagValues, name: str, parser: flags.ArgumentParser, text: str
    ) -> None:
        super().__init__(parser, flags.ArgumentSerializer(), name, None, text)
        self._params = values["params"]

    def parse(self, argument: Any) -> None:
        super().parse(argument)
        self._params.parse(f"{self.name}={self.value}")


def define_job(values: flags.FlagValues) -> None:
    """Defines the flags that say what to train, and on which mesh."""
    define_model(values, f"{', '.join(recipes.built_in_names())} or FILE.py:FUNCTION.")
    define_data(values, "Default: the model's own data.")
    define_params(values, "The model's settings, as NAME=VALUE,NAME=VALUE.")
    text = "Short for --params=learning_rate=VALUE."
    flags.DEFINE_flag(_Shorthand(values, "learning_rate", flags.FloatParser(), text), values)
    flags.DEFINE_string(
        "loss_scale",
        None,
        "'dynamic', 'none' or a fixed factor. Default: dynamic for float16, otherwise none.",
        flag_values=values,
    )
    define_batch_size(values, "Examples per weight update, over all replicas and micro-batches.")
    define_seed(values, "Fixes the weights, the data order and dropout. Default: one is picked.")
    define_layout(values)


def define_training(values: flags.FlagValues) -> None:
    """Defines the flags that say where to start, how far to train, and what to keep."""
    define_model_dir(values, "Where checkpoints and logs go: a path or URL. Default: runs/MODEL.")
    for name, default, text in (
        ("train_steps", None, "The step to reach, counting those of earlier runs."),
        ("log_every", 20, "Steps between entries in metrics.jsonl and TensorBoard."),
        ("save_every", 500, "Steps between checkpoints. The last step is always saved."),
        ("keep_checkpoints", None, "How many of the newest to keep. Default: the run's, or 5."),
    ):
        flags.DEFINE_integer(name, default, text, lower_bound=1, flag_values=values)
    text = "Steps between evaluations during the run. Default: the run's, or 0 for none."
    flags.DEFINE_integer("eval_every", None, text, lower_bound=0, flag_values=values)
    text = (
        "The most held-out batches in an evaluation. Default: the run's, or "
        f"{EVAL_BATCHES} during the run and all at its end."
    )
    flags.DEFINE_integer("eval_batches", None, text, lower_bound=1, flag_values=values)
    text = "Write a trace of two early steps to the model directory, for Perfetto."
    flags.DEFINE_bool("profile", False, text, flag_values=values)
    text = "Resume even though the settings or the data differ from the run's."
    flags.DEFINE_bool("allow_changes", False, text, flag_values=values)
    text = "Start a new run from the weights of this model directory, checkpoint or export."
    flags.DEFINE_string("warm_start_from", None, text, flag_values=values)
    text = "Load only the variables whose names start with a match of this regular expression."
    flags.DEFINE_string("warm_start_only", None, text, flag_values=values)
    text = "Variables that had other names there, as NAME=OLD_NAME."
    flags.DEFINE_multi_string("warm_start_renames", [], text, flag_values=values)


def accept_training(values: flags.FlagValues) -> None:
    """Lets a command that keeps no model take a flag file for training."""
    before = set(values)
    define_training(values)
    for name in set(values) - before:
        values[name].help = _UNUSED
        values.set_default(name, None)
    values["warm_start_from"].help = "Take this model directory's settings, as training would."


def unused(values: flags.FlagValues) -> str:
    """The flags of `accept_training` that the user set, as a list in words."""
    return ", ".join(f"--{x}" for x in given(values, *values) if values[x].help == _UNUSED)


def define_trained(values: flags.FlagValues) -> None:
    """Defines the flags of a command that uses a trained model."""
    define_model_dir(values, "The folder that `meshipu train` wrote. Required.")
    define_model(values, "FILE.py:FUNCTION, if the model's file has moved since training.")
    define_params(values, "Settings to change, as NAME=VALUE. Default: as in training.")
    define_batch_size(values, "Examples computed at once. Default: as in training.")


def define_model(values: flags.FlagValues, text: str) -> None:
    flags.DEFINE_string("model", None, text, flag_values=values)


def define_model_dir(values: flags.FlagValues, text: str) -> None:
    flags.DEFINE_string("model_dir", None, text, flag_values=values)


def define_data(values: flags.FlagValues, default: str) -> None:
    text = (
        "A file, folder or glob of text, JSON lines, Parquet or TFRecord for a language model. For "
        f"others, IDX files or an .npz or CSV file. {default}"
    )
    flags.DEFINE_string("data", None, text, flag_values=values)


def define_params(values: flags.FlagValues, text: str) -> None:
    flags.DEFINE_multi_string("params", [], text, flag_values=values)
    text = f"The type of activations: {', '.join(PRECISIONS)}. Weights and sums stay float32."
    flags.DEFINE_flag(_Shorthand(values, "precision", flags.EnumParser(PRECISIONS), text), values)


def define_batch_size(values: flags.FlagValues, text: str) -> None:
    flags.DEFINE_integer("batch_size", None, text, 1, _LARGEST_BATCH, flag_values=values)


def define_seed(values: flags.FlagValues, text: str) -> None:
    flags.DEFINE_integer("seed", None, text, 0, LARGEST_SEED, flag_values=values)


def define_layout(values: flags.FlagValues) -> None:
    for name, text in (
        ("mesh_shape", "Axes and sizes, such as replica:2,ipu:2. Default: one device."),
        ("layout", "The axes that split each dimension, such as batch:a+b,hidden:ipu."),
    ):
        flags.DEFINE_string(name, None, text, flag_values=values)
    text = "The parts in which each replica works through its share of a batch."
    flags.DEFINE_integer("micro_batches", None, text, 1, _LARGEST_BATCH, flag_values=values)
    text = "The order in which a pipeline's stages take the micro-batches."
    flags.DEFINE_enum("schedule", None, SCHEDULES, text, flag_values=values, case_sensitive=False)
    text = "Compute activations again going backward, instead of storing them."
    flags.DEFINE_bool("recompute", None, text, flag_values=values)
    text = (
        "<none|optimizer|weights>: Split the optimizer's state among the replicas, or the weights "
        "too. weights:AXIS splits them over only that one of the batch's axes."
    )
    parser = _ShardingParser(["none", *SHARDING_LEVELS])
    flags.DEFINE(parser, "shard_state", None, text, values, flags.ArgumentSerializer())


class _ShardingParser(flags.EnumParser):
    """A level may be followed by axes."""

    def parse(self, argument: str) -> str:
        try:
            return check_sharding(argument) if ":" in argument else super().parse(argument)
        except UserError as error:
            raise ValueError(str(error).rstrip(".")) from None


def define_backend(values: flags.FlagValues) -> None:
    text = "What runs the model. Default: xla where JAX finds an accelerator, else tensorflow."
    flags.DEFINE_enum("backend", None, list(BACKENDS), text, values, case_sensitive=False)


def given(values: flags.FlagValues, *names: str) -> list[str]:
    """Those of `names` that the user set."""
    return [name for name in names if name in values and values[name].present]


def path(values: flags.FlagValues, name: str) -> Path | None:
    """The value of a flag that names a local file or folder."""
    given = path_or_url(values, name)
    if given is None or isinstance(given, Path):
        return given
    raise UserError(f"--{name}={given} is a URL. Give a path on a mounted file system.")


def path_or_url(values: flags.FlagValues, name: str) -> AnyPath | None:
    """The value of a flag that names a model or an export, which may be in a bucket."""
    text = values.get_flag_value(name, None) if name in values else None
    if text is None:
        return None
    if not text.strip():
        raise UserError(f"--{name} is empty. Give a path, or leave the flag out.")
    return typed_path(text)


def typed_path(text: str) -> AnyPath:
    typed = as_path(text)
    if not isinstance(typed, Path):
        return typed
    if "://" in text and not text.startswith("file://"):
        raise UserError(f"{text!r} is neither a path nor a URL, such as gs://BUCKET/FOLDER.")
    # A shell leaves the tilde of --flag=~/path alone.
    return typed.expanduser()


def check_model_dir(folder: AnyPath) -> None:
    for place in (folder, *folder.parents) if isinstance(folder, Path) else ():
        if os.path.isfile(place):
            raise UserError(f"--model_dir must be a folder, but {place} is a file.")


def is_auto(values: flags.FlagValues) -> bool:
    return (values.layout or "").strip().lower() == "auto"


def job(
    values: flags.FlagValues, wrong_rules: list[str] | None = None, auto: bool = False
) -> JobOptions:
    """Reads whichever of the job's flags this command has.

    Given `wrong_rules`, it lists there what is wrong with the layout's rules, instead of raising.
    With `auto`, the command chooses the rules itself.
    """
    read = values.flag_values_dict().get
    layout, problems = Layout.read(read("mesh_shape"), None if auto else read("layout"))
    if wrong_rules is not None:
        wrong_rules += problems
    elif problems:
        raise LayoutError(*problems)
    return JobOptions(
        model=None if read("model") is None else recipes.locate(values.model),
        data=path(values, "data"),
        params=pairs("params", read("params") or []),
        batch_size=read("batch_size"),
        seed=read("seed"),
        loss_scale=_loss_scale(read("loss_scale")),
        layout=layout if given(values, "mesh_shape", "layout") else None,
        options=compile_options(values),
        warm_start_from=path_or_url(values, "warm_start_from"),
    )


def compile_options(values: flags.FlagValues) -> GivenOptions:
    return GivenOptions(*map(values.flag_values_dict().get, OPTION_NAMES))


def pairs(flag: str, texts: list[str]) -> dict[str, str]:
    """Reads a repeated flag of the form NAME=VALUE,NAME=VALUE. Later values win."""
    result = {}
    for text in texts:
        # A comma that no NAME= follows belongs to the value.
        for item in re.split(r"[,;\s]+(?=[^,;=\s]+\s*=)", text.strip(",; ")):
            name, equals, value = (part.strip() for part in item.partition("="))
            if not (name and equals):
                raise UserError(f"Cannot read {item!r} in --{flag}. Write --{flag}=NAME=VALUE.")
            result[name] = value
    return result


def _loss_scale(text: str | None) -> str | None:
    if text is None or text.lower() in ("dynamic", "none"):
        return text and text.lower()
    try:
        if 0 < float(text) < math.inf:
            return repr(float(text))
    except ValueError:
        pass
    raise UserError(f"--loss_scale={text} is not 'dynamic', 'none' or a positive number.")
