"""A small disk of the soak's own, which fills up and turns read-only, also for root."""

import contextlib
import ctypes
import os
from pathlib import Path

MEGABYTES = 32
CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_RDONLY, MS_REMOUNT, MS_BIND, MS_REC, MS_PRIVATE = 1, 32, 4096, 16384, 1 << 18
MNT_DETACH = 2

libc = ctypes.CDLL(None, use_errno=True)


def call(name, *arguments):
    if getattr(libc, name)(*(bytes(x) if isinstance(x, Path) else x for x in arguments)):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def mount(source, target, flags, kind=None, options=None):
    call("mount", source, target, kind, ctypes.c_ulong(flags), options)


def enter_own_namespace():
    """No other process sees what is mounted from now on. It needs a process with one thread."""
    user, group = os.getuid(), os.getgid()
    call("unshare", CLONE_NEWNS | (CLONE_NEWUSER if user else 0))
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    mount(None, Path("/"), MS_REC | MS_PRIVATE)


class Disk(contextlib.ExitStack):
    """A tmpfs at `folder`. Making one raises `OSError` where the system allows no mounts."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self._view = folder, folder.with_name("read-only view")
        self._view.mkdir()
        enter_own_namespace()
        mount(b"tmpfs", folder, 0, b"tmpfs", b"size=%dm" % MEGABYTES)
        self.callback(self._unmount)
        mount(folder, self._view, MS_BIND)
        mount(None, self._view, MS_REMOUNT | MS_BIND | MS_RDONLY)

    def _unmount(self):
        for folder in (self._view, self._folder):
            while folder.is_mount():  # a job that was cut short may have left the view on top
                call("umount2", folder, MNT_DETACH)

    @contextlib.contextmanager
    def full(self):
        ballast = self._folder / "ballast"
        with contextlib.suppress(OSError), ballast.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))
        try:
            yield
        finally:
            os.truncate(ballast, 0)  # a loader worker that was forked meanwhile holds it open

    @contextlib.contextmanager
    def read_only(self):
        """The view goes on top, since a mount with a file open for writing cannot be changed."""
        mount(self._view, self._folder, MS_BIND)
        try:
            yield
        finally:
            call("umount2", self._folder, MNT_DETACH)
