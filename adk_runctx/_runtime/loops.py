"""Event loop helpers that anyio does not offer in one form for asyncio and trio."""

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

_stagger_lock = anyio.lowlevel.RunVar[anyio.Lock]("adk_runctx.turnstile")


def on_asyncio() -> bool:
    return isinstance(anyio.lowlevel.current_token().native_token, asyncio.AbstractEventLoop)


def context_for_asyncio() -> contextvars.Context:
    """Return a copy of the context variables in which anyio detects asyncio as the backend.

    If sniffio is installed, anyio asks it for the backend. sniffio recognizes asyncio only inside a
    task, so a plain callback needs the backend's name set explicitly.
    """
    context = contextvars.copy_context()
    if sniffio := sys.modules.get("sniffio"):
        context.run(sniffio.current_async_library_cvar.set, "asyncio")
    return context


def clear_sniffio_backend() -> None:
    """In a new task, clear the backend name that `context_for_asyncio` set.

    Otherwise threads that the task starts would inherit the name, and anyio would refuse to start
    an event loop in them.
    """
    if sniffio := sys.modules.get("sniffio"):
        sniffio.current_async_library_cvar.set(None)


def threadsafe_scheduler() -> CallSoon:
    """Return a function by which any thread can schedule a callback on this event loop.

    That function returns `False` if the loop has closed. The callback sees the context variables as
    they are now. Unlike `from_thread.run_sync`, the function does not wait, so it is also safe in
    the loop's own thread and in a signal handler.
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
    """Let concurrent callers continue one at a time, each in its own iteration of the loop.

    A thousand tasks that each block for a millisecond would otherwise stall the loop for a second.
    """
    if (lock := _stagger_lock.get(None)) is None:
        _stagger_lock.set(lock := anyio.Lock(fast_acquire=True))
    async with lock:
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
    """Wait until `future` is done, even if cancelled. Call `on_interrupt` at each cancel.

    Return any cancellation or Ctrl-C that arrived meanwhile, which the caller must raise. A shield
    alone is not enough: `Task.cancel()` and Ctrl-C go straight through one.
    """
    done = anyio.Event()
    call_soon = threadsafe_scheduler()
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


async def run_in_new_task(work: Coroutine[Any, Any, T], *, interruptible: bool = True) -> T:
    """On asyncio: await `work` in a new task, and wait for that task to end even if cancelled.

    A cancel reaches the work as one `Task.cancel()`, so its cleanup can still await. If the work is
    not `interruptible`, the cancel is deferred until it has ended. A cancel scope cannot do this,
    because `Task.cancel()` goes through its shield.
    """
    task = asyncio.create_task(work)
    ended: Future[None] = Future()
    task.add_done_callback(lambda _: ended.set_result(None))
    if interruption := await drain(ended, task.cancel if interruptible else None):
        if not task.cancelled():
            task.exception()  # so that asyncio does not report it as never retrieved
        raise interruption
    return task.result()
