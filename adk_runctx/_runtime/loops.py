"""The few things that anyio does not offer in one form for asyncio and trio."""

from __future__ import annotations

import asyncio
import contextvars
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

T = TypeVar("T")
CallSoon = Callable[[Callable[[], object]], bool]

_turnstile = anyio.lowlevel.RunVar[anyio.Lock]("adk_runctx.turnstile")


def on_asyncio() -> bool:
    return isinstance(anyio.lowlevel.current_token().native_token, asyncio.AbstractEventLoop)


def context_for_asyncio() -> contextvars.Context:
    """Copy the context variables, and tell anyio that what runs in them runs on asyncio.

    Where sniffio is installed anyio asks it, and it recognizes asyncio only inside a task.
    """
    context = contextvars.copy_context()
    if sniffio := sys.modules.get("sniffio"):
        context.run(sniffio.current_async_library_cvar.set, "asyncio")
    return context


def forget_backend_name() -> None:
    """In a new task, drop the backend's name that `context_for_asyncio` gave to sniffio.

    Threads that the task starts would inherit the name, and could then start no loop.
    """
    if sniffio := sys.modules.get("sniffio"):
        sniffio.current_async_library_cvar.set(None)


def loop_caller() -> CallSoon:
    """Return a function that queues a callback on this event loop, and says whether it could.

    The callback sees the context variables as they are now. Unlike `from_thread.run_sync`, the
    function does not wait, so it is safe in the loop's own thread and in a signal handler.
    """
    native: Any = anyio.lowlevel.current_token().native_token
    if on_asyncio():
        enqueue, context = native.call_soon_threadsafe, context_for_asyncio()
    else:
        enqueue, context = native.run_sync_soon, contextvars.copy_context()

    def call_soon(callback: Callable[[], object]) -> bool:
        try:
            enqueue(context.run, callback)
        except RuntimeError:  # the loop has closed
            return False
        return True

    return call_soon


async def stagger_across_loop_turns() -> None:
    """Let the tasks that come here through one at a time, each in its own turn of the loop.

    A thousand tasks that all block for a millisecond would otherwise stall it for a second.
    """
    if (turnstile := _turnstile.get(None)) is None:
        _turnstile.set(turnstile := anyio.Lock(fast_acquire=True))
    async with turnstile:
        await anyio.lowlevel.checkpoint()


def defer_ctrl_c(*functions: Callable[..., object]) -> None:
    """Have Ctrl-C in these functions reach the main task at a checkpoint, as it does on asyncio.

    trio otherwise raises `KeyboardInterrupt` at whatever line happens to be running.
    """
    if not on_asyncio():
        for function in functions:
            sys.modules["trio"].lowlevel.enable_ki_protection(function)


def is_cancellation(error: BaseException) -> bool:
    """Whether `error` means "stop now" as opposed to "something broke"."""
    kinds = (
        anyio.get_cancelled_exc_class(),
        asyncio.CancelledError,
        KeyboardInterrupt,
        GeneratorExit,
    )
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(kinds) is not None
    return isinstance(error, kinds)


async def drain(
    future: Future[Any], on_interrupt: Callable[[], object] | None = None
) -> BaseException | None:
    """Wait for `future` whatever happens.

    Return any cancellation or Ctrl-C that arrived meanwhile, which the caller must raise.
    A shield alone is not enough: `Task.cancel()` and Ctrl-C go straight through one.
    """
    done = anyio.Event()
    call_soon = loop_caller()
    future.add_done_callback(lambda _: call_soon(done.set))
    interruption: BaseException | None = None
    while not done.is_set():
        try:
            with anyio.CancelScope(shield=interruption is not None):
                await done.wait()
        except GeneratorExit:  # the caller has abandoned the wait
            raise
        except BaseException as error:
            if not isinstance(interruption, KeyboardInterrupt):
                interruption = error
            if on_interrupt is not None:
                on_interrupt()
    return interruption


async def in_a_task_of_its_own(work: Coroutine[Any, Any, T], *, interruptible: bool = True) -> T:
    """On asyncio: await `work` in a new task, and wait for that task's end whatever happens.

    A cancel reaches the work as one `Task.cancel()`, so its cleanup can still await. If the work
    is not `interruptible`, the cancel is put off until it has ended. No other shield holds
    against `Task.cancel()`.
    """
    task = asyncio.create_task(work)
    ended: Future[None] = Future()
    task.add_done_callback(lambda _: ended.set_result(None))
    if interruption := await drain(ended, task.cancel if interruptible else None):
        if not task.cancelled():
            task.exception()  # so that asyncio does not report it as never retrieved
        raise interruption
    return task.result()
