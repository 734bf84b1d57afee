"""The tasks of the package, by name. Each task's folder registers its own."""

from collections.abc import Container
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from scl_hf.errors import InputError

if TYPE_CHECKING:
    from scl_hf.training.task import Task


class Entry(NamedTuple):
    place: str  # `module:Class`, so that the task's dependencies are imported only when it is used
    stock_configs: Container[type]
    default: bool


TASKS: dict[str, Entry] = {}


def register_task(name: str, place: str, stock_configs: Container[type] = (), *, default: bool = False) -> None:
    """`stock_configs` are those of the ordinary models that the task takes. An SCL model names its task itself.

    The `default` task has every recipe and model that names no other.
    """
    TASKS[name] = Entry(place, stock_configs, default)


def default_task() -> str:
    return next(name for name, entry in TASKS.items() if entry.default)


def get_task(name: str) -> "Task":
    """A task of the package by name, or your own as `module:Class`."""
    from scl_hf.training.task import Task  # `import scl_hf` registers the tasks, and should not load accelerate

    if name not in TASKS and ":" not in name:
        raise InputError(f"There is no task {name!r}. Use {', '.join(TASKS)}, or module:Class for one of your own.")
    try:
        kind = resolve_name(TASKS[name].place if name in TASKS else name)
    except InputError:
        raise
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"The task {name!r} cannot be imported: {error}.") from error
    if Task not in getattr(kind, "__mro__", ()):
        raise InputError(f"The task {name!r} must be a subclass of scl_hf.Task.")
    task: Task = kind()
    return task


def installed_tasks() -> "dict[str, Task]":
    """Importing one needs no extra; its methods name the one that they need."""
    return {name: get_task(name) for name in TASKS}
