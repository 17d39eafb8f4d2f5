"""ONNX Runtime's options and providers. Most only tune that engine, and are ignored."""

from __future__ import annotations

import enum
import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from relax_onnx_passes import OnnxError

CPU = "CPUExecutionProvider"

_LOG_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


def _refuse(option: str, advice: str) -> NoReturn:
    raise OnnxError(f"the option {option} is not supported, and would change the results; {advice}")


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"there is no configuration entry {key!r}")
    return entries[key]


@dataclass
class SessionOptions:
    """Only `intra_op_num_threads` and the folder of external data have an effect."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: Any = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: Any = ExecutionMode.ORT_SEQUENTIAL
    execution_order: Any = 0
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """The dim stays dynamic."""

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """The dim stays dynamic."""

    def register_custom_ops_library(self, path: str) -> NoReturn:
        _refuse("register_custom_ops_library", "give Session a rule for each custom operator")

    def add_initializer(self, *_: Any) -> NoReturn:
        _refuse("add_initializer", "put the value in the model, or feed it")

    def add_external_initializers(self, *_: Any) -> NoReturn:
        _refuse("add_external_initializers", "put the values in the model, or in its external data")

    def add_external_initializers_from_files_in_memory(self, *_: Any) -> NoReturn:
        _refuse("add_external_initializers_from_files_in_memory", "write the files to a folder")


@dataclass
class RunOptions:
    """Only `terminate` has an effect, on runs that have not begun."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: Any) -> NoReturn:
        _refuse("add_active_adapter", "feed the adapter's parameters as inputs")


def config_entry(options: Any, key: str) -> str | None:
    """From our options or ONNX Runtime's, which cannot list their entries."""
    try:
        return str(options.get_session_config_entry(key))
    except RuntimeError:
        return None


def check_providers(providers: Any, provider_options: Any) -> None:
    """Any other provider gives a warning, as one that is not installed does."""
    if providers is None:
        return
    if not isinstance(providers, Sequence) or isinstance(providers, str):
        raise ValueError(f"providers must be a list of names, not {providers!r}")
    if provider_options is not None and len(provider_options) != len(providers):
        raise ValueError("providers and provider_options must have the same length")
    for provider in providers:
        name = provider[0] if isinstance(provider, tuple) and provider else provider
        if not isinstance(name, str):
            raise ValueError(f"a provider is a name or a (name, options) pair, not {provider!r}")
        if name != CPU:
            warnings.warn(f"{name} is not available; the model runs on the CPU", stacklevel=3)


def get_available_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(severity: int) -> None:
    """From 0 for everything to 4 for fatal errors alone."""
    logging.getLogger("relax_onnx").setLevel(_LOG_LEVELS[severity])
