"""Describes what programs are written against: signatures, op schemas and the command line's flags."""

import argparse
import inspect
from unittest import mock

import torch

import xpunorm
import xpunorm.ipex
import xpunorm.testing
from xpunorm._cli.main import main


def signatures():
    """For each public callable, its parameters as [name, kind, default]."""
    found = {}
    for module in (xpunorm, xpunorm.functional, xpunorm.nn, xpunorm.ipex, xpunorm.testing):
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value) and name not in ("Case", "SkipCase"):  # which users receive, and do not construct
                found[f"{module.__name__}.{name}"] = value
            if isinstance(value, type) and issubclass(value, torch.nn.Module):
                found[f"{module.__name__}.{name}.forward"] = value.forward
    return {
        name: [
            [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
            for each in inspect.signature(function).parameters.values()
        ]
        for name, function in found.items()
    }


def schemas():
    return sorted(str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("xpunorm::"))


def flags():
    """For each subcommand and flag: how many values it takes, its choices and its default."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        try:
            main([])
        except SystemExit:
            parser = parse.call_args.args[0]
    (commands,) = (action.choices for action in parser._actions if action.dest == "command")
    return {
        f"{command} {flag}".strip(): [action.nargs, action.choices and list(action.choices), str(action.default)]
        for command, each in {"": parser, **commands}.items()
        for action in each._actions
        for flag in action.option_strings
    }
