"""Turns FBGEMM's choice of optimizer, and its one flat list of settings, into an `Optimizer`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .. import Optimizer
from .enums import EmbOptimType, WeightDecayMode
from .unsupported import unsupported

DEFAULTS = {
    "eps": 1e-8,
    "beta1": 0.9,
    "beta2": 0.999,
    "eta": 0.001,
    "momentum": 0.9,
    "weight_decay": 0.0,
    "max_norm": 0.0,
}
# What asks nothing of an optimizer without that setting. SGD with a momentum of 0.9 does ask.
_NEUTRAL = DEFAULTS | {"momentum": 0.0}

_ADAM = ("beta1", "beta2", "eps")
# The modes of weight decay that each optimizer takes, and its setting for each.
_DECOUPLED = {"NONE": "weight_decay", "DECOUPLE": "weight_decay"}
_ROWWISE = {"L2": "l2_decay", "DECOUPLE": "decoupled_decay"}
_COUPLED = {"NONE": "weight_decay", "L2": "weight_decay"}

# Our name, the settings that have FBGEMM's names, and the modes of weight decay.
_BUILT_IN: dict[str, tuple[str, tuple[str, ...], dict[str, str]]] = {
    "EXACT_SGD": ("sgd", (), {}),
    "EXACT_ADAGRAD": ("adagrad", ("eps",), {}),
    "EXACT_ROWWISE_ADAGRAD": ("rowwise_adagrad", ("eps", "max_norm"), _ROWWISE),
    "ADAM": ("adam", _ADAM, _DECOUPLED),
    "PARTIAL_ROWWISE_ADAM": ("partial_rowwise_adam", _ADAM, _DECOUPLED),
    "LAMB": ("lamb", _ADAM, _DECOUPLED),
    "PARTIAL_ROWWISE_LAMB": ("partial_rowwise_lamb", _ADAM, _DECOUPLED),
    "LARS_SGD": ("lars", ("eta", "momentum"), _COUPLED),
}


def make_optimizer(
    choice: EmbOptimType | Optimizer, mode: WeightDecayMode, given: Mapping[str, float]
) -> Optimizer:
    """`given` has those of `DEFAULTS` that the caller set."""
    if isinstance(choice, Optimizer):
        beside = [key for key, value in given.items() if value != _NEUTRAL[key]]
        if mode.name != "NONE":
            beside.append("weight_decay_mode")
        if beside:
            raise unsupported(f"{beside[0]} beside an Optimizer", "give it its own settings")
        return choice
    if choice.name not in _BUILT_IN:
        advice = f"choose from {', '.join(_BUILT_IN)}, or pass an Optimizer of your own"
        raise unsupported(f"the optimizer {choice.name}", advice)
    if mode.name not in ("NONE", "L2", "DECOUPLE"):
        raise unsupported(f"the weight_decay_mode {mode.name}")
    name, keys, _ = _BUILT_IN[choice.name]
    settings: dict[str, Any] = {key: DEFAULTS[key] for key in keys}
    settings.update(our_settings(choice, mode, given))
    return Optimizer(name, **settings)


def our_settings(
    choice: EmbOptimType | Optimizer, mode: WeightDecayMode, given: Mapping[str, float]
) -> dict[str, float]:
    """`given` under the optimizer's own names. A setting that its formula would not read raises."""
    if isinstance(choice, Optimizer):
        return dict(given)
    _, keys, decays = _BUILT_IN[choice.name]
    settings = {}
    for key, value in given.items():
        if key in keys:
            settings[key] = value
        elif key == "weight_decay" and mode.name in decays:
            settings[decays[mode.name]] = value
        elif value == _NEUTRAL.get(key):
            continue
        elif key == "weight_decay" and decays:
            what = f"weight_decay for {choice.name} with the weight_decay_mode {mode.name}"
            raise unsupported(what, f"set that to {' or '.join(decays)}")
        else:
            raise unsupported(f"{key}={value} for {choice.name}", "its formula has no such setting")
    return settings
