"""Change a process-wide setting for a while, despite threads, forks and interrupts."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Undo = list[Callable[[], None]]


class Override:
    """A setting that is changed by its first user and restored by its last.

    `change` adds each step's undoing to a list before it takes that step.
    """

    def __init__(self, change: Callable[[Undo], None]) -> None:
        self._change = change
        self._undo: Undo = []
        self._users: set[object] = set()
        self.lock = threading.Lock()
        self.changed = False
        if hasattr(os, "register_at_fork"):
            # A fork waits for the lock, or its child could inherit half a change.
            os.register_at_fork(
                before=self.lock.acquire,
                after_in_parent=self.lock.release,
                after_in_child=self._forget_users,
            )

    @contextmanager
    def held(self) -> Iterator[None]:
        user = object()
        try:
            with self.lock:
                self._users.add(user)
                if not self.changed:
                    self._change(self._undo)
                    self.changed = True
            yield
        finally:
            try:
                self._leave(user)
            finally:
                self._leave(user)  # Ctrl-C may have cut the first short

    def _leave(self, user: object) -> None:
        with self.lock:
            self._users.discard(user)
            if not self._users:
                self.changed = False
                while self._undo:
                    self._undo[-1]()
                    self._undo.pop()

    def _forget_users(self) -> None:
        # The threads that held the setting do not exist in a forked child.
        self.lock.release()
        self._users.clear()
        self._leave(None)
