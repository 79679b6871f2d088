"""Imported by the fork server of `processes.py`. It does once what each forked command would otherwise repeat.

Nothing here may compute with torch or start a thread, since the process is forked afterwards.
"""

import gc
import importlib
import pkgutil

_MODULES = [
    "atoll.training.run",
    "atoll.reinforcement.run",
    "atoll.serving.api.server",
    "atoll.cli.train",
    "peft",
    "transformers.models.llama.modeling_llama",
]


def _import_modules():
    for module in _MODULES:
        importlib.import_module(module)
    for method in pkgutil.iter_modules(importlib.import_module("atoll.methods").__path__, "atoll.methods."):
        importlib.import_module(method.name)


def _fill_caches():
    """Together, these are over half of the work of a tiny run."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    from atoll.cli.config import _without_validation
    from atoll.cli.flags import read_flags
    from atoll.config.train import TrainConfig
    from atoll.diagnose.report import page

    get_checkpoint_conversion_mapping("llama")  # It compiles a thousand patterns.
    read_flags(_without_validation(TrainConfig), "train", [])
    templates = page._environment()
    for name in templates.list_templates(extensions=["html"]):
        templates.get_template(name)


gc.disable()
_import_modules()
_fill_caches()
gc.freeze()  # A collection in a forked process would copy every page of the heap.
gc.enable()
