"""Training objectives. `METHODS` in config.py lists those that users can name."""

from pkgutil import resolve_name

from conesep_lib.config import METHODS, Config, method_names
from conesep_lib.errors import ConeSepError
from conesep_lib.methods.base import Method

__all__ = ["method_names"]


def method_class(name: str) -> type[Method]:
    return resolve_name(f"{__name__}.{METHODS[name]}")


def chosen_method(config: Config, task: str = "") -> type[Method]:
    """Return the class of `config.method`, built in or the user's own, after checking its `options` and any `task`."""
    own = config.own("method")
    found = own.load() if own else method_class(config.method)
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise ConeSepError(f"method: {config.method} must be a subclass of conesep_lib.Method.")
    unknown = [name for name in config.options if name not in found.options]
    if unknown:
        raise ConeSepError(
            f"options: {config.method} has no option {unknown[0]!r}. It has {', '.join(found.options) or 'none'}; "
            "a method lists its own, with their defaults, in the class attribute `options`."
        )
    if task and task not in found.tasks:
        need = "needs a reference image" if task == "pairs" else "is for image-text pairs"
        raise ConeSepError(f"method: {config.method} {need}, and this data holds {task}. Choose another method.")
    on_pairs = vars(found).get("on_pairs")  # never inherited, or a subclass's own code would not run
    return on_pairs if on_pairs and task == "pairs" else found
