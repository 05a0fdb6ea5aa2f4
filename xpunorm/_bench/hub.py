"""Loads a model of transformers or of diffusers, by its name or its folder. Both packages are optional."""

import importlib
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._core.errors import first_line
from .._tables.files import read_json

Model = Any  # a model of transformers or of diffusers
_PLACES = ("", "transformer")  # of config.json: a pipeline of diffusers keeps its transformer in a folder


class Source(NamedTuple):
    name: str
    subfolder: str
    config: dict[str, Any]

    @property
    def is_diffusers(self) -> bool:
        return "_class_name" in self.config


def package(name: str) -> Any:  # noqa: ANN401
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise RuntimeError(f"this model needs the package {name}: {error}") from None


def _config_file(name: str, subfolder: str) -> Path:
    if Path(name).is_dir():
        return Path(name, subfolder, "config.json").resolve(strict=True)
    return Path(package("huggingface_hub").hf_hub_download(name, "config.json", subfolder=subfolder or None))


def find(name: str) -> Source:
    failures = []
    for subfolder in _PLACES:
        try:
            path = _config_file(name, subfolder)
        except (OSError, ValueError) as error:
            failures.append(first_line(error))
            continue
        config = read_json(path)
        if not isinstance(config, dict) or not config.keys() & {"model_type", "_class_name"}:
            raise ValueError(f'the config.json of {name} has neither a "model_type" nor a "_class_name"')
        return Source(name, subfolder, config)
    raise ValueError(f"{name} is neither a folder with a config.json nor a model that can be fetched: {failures[0]}")


def _class(library: str, name: object, base: str) -> Any:  # noqa: ANN401
    found = getattr(package(library), str(name), None)
    if not isinstance(found, type) or not issubclass(found, getattr(package(library), base)):
        raise ValueError(f"the installed {library} has no model called {name}")
    return found


def _built(source: Source) -> Model:
    if source.is_diffusers:
        return _class("diffusers", source.config["_class_name"], "ModelMixin").from_config(source.config)
    config = package("transformers").AutoConfig.for_model(**source.config)
    if not config.architectures:
        return package("transformers").AutoModel.from_config(config)
    return _class("transformers", config.architectures[0], "PreTrainedModel")(config)


def _with_own_weights(source: Source, dtype: torch.dtype) -> Model:
    if source.is_diffusers:
        kind = _class("diffusers", source.config["_class_name"], "ModelMixin")
        return kind.from_pretrained(source.name, subfolder=source.subfolder or None, torch_dtype=dtype)
    names = source.config.get("architectures")
    kind = _class("transformers", names[0], "PreTrainedModel") if names else package("transformers").AutoModel
    return kind.from_pretrained(source.name, subfolder=source.subfolder, dtype=dtype)


def _with_random_weights(source: Source, dtype: torch.dtype, device: torch.device) -> Model:
    torch.manual_seed(0)
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)  # as loading does, so that the weights never need the memory of float32
    try:
        with device:
            model = _built(source)
    finally:
        torch.set_default_dtype(default)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
    return model


def load(source: Source, dtype: torch.dtype, device: torch.device, random_weights: bool) -> Model:
    """Loads the model onto the CPU, or makes it on the device with random weights, the same in every process."""
    return _with_random_weights(source, dtype, device) if random_weights else _with_own_weights(source, dtype)
