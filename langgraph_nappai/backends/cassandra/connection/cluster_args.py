"""`cluster_kwargs`: driver objects, or plain JSON as a flow editor sends it."""

from __future__ import annotations

import inspect
import socket
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from cassandra import ConsistencyLevel, policies
from cassandra.cluster import EXEC_PROFILE_DEFAULT, Cluster, ExecutionProfile

from langgraph_nappai.core import inputs

ClusterKwargs = inputs.Dictionary


def _token_aware(local_dc: str = "", child_policy: Any = None) -> Any:
    child = child_policy or {"name": "DCAwareRoundRobinPolicy", "local_dc": local_dc}
    return policies.TokenAwarePolicy(_policy("load_balancing_policy", child))


_POLICIES: dict[str, dict[str, Callable[..., Any]]] = {
    "load_balancing_policy": {
        "TokenAwarePolicy": _token_aware,
        "DCAwareRoundRobinPolicy": policies.DCAwareRoundRobinPolicy,
        "RoundRobinPolicy": policies.RoundRobinPolicy,
    },
    "retry_policy": {
        "RetryPolicy": policies.RetryPolicy,
        "FallthroughRetryPolicy": policies.FallthroughRetryPolicy,
    },
    "speculative_execution_policy": {
        # A frozen node keeps its socket open, so only a second request gets around it.
        "ConstantSpeculativeExecutionPolicy": partial(
            policies.ConstantSpeculativeExecutionPolicy, delay=0.25, max_attempts=2
        ),
        "NoSpeculativeExecutionPolicy": policies.NoSpeculativeExecutionPolicy,
    },
    "reconnection_policy": {
        # The driver's own waits up to ten minutes to notice that a node is back.
        "ExponentialReconnectionPolicy": partial(
            policies.ExponentialReconnectionPolicy, base_delay=0.5, max_delay=4, max_attempts=None
        ),
        "ConstantReconnectionPolicy": partial(
            policies.ConstantReconnectionPolicy, delay=1, max_attempts=None
        ),
    },
    "address_translator": {
        "IdentityTranslator": policies.IdentityTranslator,
        "EC2MultiRegionTranslator": policies.EC2MultiRegionTranslator,
    },
}
CONSISTENCIES = ("consistency_level", "serial_consistency_level")
_IN_PROFILE = (
    "load_balancing_policy",
    "retry_policy",
    "speculative_execution_policy",
    "request_timeout",
)
_IN_CREDENTIAL = ("contact_points", "auth_provider", "cloud")
_PARAMETERS = inspect.signature(Cluster).parameters
_VALID = sorted({*_PARAMETERS, *_IN_PROFILE, *CONSISTENCIES} - {*_IN_CREDENTIAL})
_WHOLE_NUMBERS = ("port", "protocol_version", "executor_threads")
_OBJECTS = ("connection_class", "conviction_policy_factory", "endpoint_factory", "ssl_context",
            "timestamp_generator", "column_encryption_policy")  # fmt: skip
_DEFAULTS: dict[str, Any] = {
    "protocol_version": 4,
    "sockopts": [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
    "reconnection_policy": "ExponentialReconnectionPolicy",
    "idle_heartbeat_interval": 10,
    "idle_heartbeat_timeout": 10,
    "prepare_on_all_hosts": False,  # that waits for every node, even a frozen one
    "load_balancing_policy": "TokenAwarePolicy",
    "speculative_execution_policy": "ConstantSpeculativeExecutionPolicy",
}


def normalize(given: ClusterKwargs) -> dict[str, Any]:
    """One dict with known keys, whose values are known to translate."""
    merged = {}
    for key, value in inputs.entries(given, "cluster_kwargs"):
        name = str(key).strip().lower()
        if name in _IN_CREDENTIAL:
            raise ValueError(f"{name} is set by the credential; or pass a Session of your own")
        if name and not inputs.is_blank(value):
            name = _choose("cluster_kwargs key", name, _VALID)
            merged[name.replace("default_retry", "retry")] = value
    if "execution_profiles" in merged and (both := [k for k in _IN_PROFILE if k in merged]):
        raise ValueError(f"{both[0]} belongs inside your execution_profiles")
    for_cluster(merged)
    consistency(merged)
    return merged


def for_cluster(options: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments for one `Cluster`. Policies have state, so they are made anew each time."""
    given = {**_DEFAULTS, **options}
    arguments = {k: _translate(k, value) for k, value in given.items() if k not in CONSISTENCIES}
    arguments["sockopts"] = [*_DEFAULTS["sockopts"], *map(tuple, options.get("sockopts", ()))]
    profile = {key: arguments.pop(key) for key in _IN_PROFILE if key in arguments}
    default = {EXEC_PROFILE_DEFAULT: ExecutionProfile(**profile)}
    arguments["execution_profiles"] = {**default, **arguments.get("execution_profiles", {})}
    return arguments


def consistency(options: Mapping[str, Any]) -> int:
    """The level of every statement. None is conditional, so a serial level has no effect."""
    valid = [
        name for name in ConsistencyLevel.name_to_value if not name.endswith(("SERIAL", "ANY"))
    ]
    given = options.get("consistency_level", "LOCAL_QUORUM")
    name = _choose("consistency_level", ConsistencyLevel.value_to_name.get(given, given), valid)
    return int(ConsistencyLevel.name_to_value[name])


def _translate(key: str, value: Any) -> Any:
    if key in _POLICIES:
        return _policy(key, value)
    if key in _WHOLE_NUMBERS:
        return inputs.count(value, key, 1)
    if key.endswith(("_timeout", "_interval", "_window", "_wait")):
        return inputs.number(value, key)
    if key == "compression" and str(value).strip().lower() in ("lz4", "snappy"):
        return value.strip().lower()
    if isinstance(_PARAMETERS[key].default, bool):
        return inputs.flag(value, key)
    if key in _OBJECTS and isinstance(value, str | dict | list | int):
        raise ValueError(f"{key} takes an object of the driver, not JSON")
    return value


def _policy(key: str, value: Any) -> Any:
    """A policy from its name, or from a dict of `name` and its parameters."""
    if not isinstance(value, str | Mapping | list | int | float | type):
        return value
    parameters = dict(value) if isinstance(value, Mapping) else {"name": value}
    name = parameters.pop("name", None)
    name = _choose(key, getattr(name, "__name__", name), _POLICIES[key])
    for parameter, given in parameters.items():
        if parameter.endswith("delay"):
            parameters[parameter] = inputs.number(given, parameter)
        elif parameter in ("max_attempts", "used_hosts_per_remote_dc"):
            parameters[parameter] = inputs.optional_count(given, parameter)
    try:
        return _POLICIES[key][name](**parameters)
    except TypeError as error:
        raise ValueError(f"{key}: {name} cannot take {sorted(parameters)}: {error}") from None


def _choose(what: str, given: object, valid: Iterable[str]) -> str:
    for name in valid:
        if name.lower() == str(given).strip().removesuffix("()").lower():
            return name
    raise ValueError(f"unknown {what} {given!r}; valid ones are {', '.join(valid)}")
