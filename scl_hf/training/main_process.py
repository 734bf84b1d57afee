"""Work on files, which one rank does for all."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeVar

from accelerate.utils import gather_object
from transformers import TrainingArguments

from scl_hf.errors import EXPECTED, InputError, one_line

Result = TypeVar("Result")


def on_main_process(args: TrainingArguments, work: Callable[[], Result]) -> Result:
    """Do `work` on the rank that saves, while the others wait. All get its result, or its refusal."""
    if args.world_size == 1:
        return work()
    try:
        outcome = work() if args.should_save else None
    except EXPECTED as error:
        outcome = InputError(one_line(error))  # type: ignore[assignment]
    outcomes = gather_object([outcome])
    for each in outcomes:
        if isinstance(each, InputError):
            raise each
    result: Result = outcomes[0]
    return result


@contextmanager
def entered_on_main_process(args: TrainingArguments, manager: AbstractContextManager[object]) -> Iterator[None]:
    """The other ranks wait for the saving rank to enter `manager`, and after the block for it to leave."""
    with ExitStack() as stack:
        on_main_process(args, lambda: bool(stack.enter_context(manager)))
        yield
        on_main_process(args, lambda: None)  # every rank has finished the block
        on_main_process(args, stack.close)
