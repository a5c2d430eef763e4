"""A CPU that behaves like a GPU: what is copied to the host is garbage until its fence passes."""

import threading

import evtrain as ev


class LateDevice(ev.Device):
    """A fence passes when `lag` newer ones exist, or when it or a newer one is waited for."""

    lags = True

    def __init__(self, lag=3):
        super().__init__()
        self.lag = lag
        self.copies = 0
        self.waits = []  # the thread of each
        self._queue = []  # for each fence that has not passed, the copies before it
        self._unfenced = []
        self._passed = 0
        self._lock = threading.Lock()

    def is_remote(self, tensor):
        return True

    def copy_to_host(self, tensor, out):
        self.copies += 1
        self._unfenced.append((tensor.clone(), out))
        return out.fill_(77)

    def copy_aside(self, pairs):
        """The sources are read as late as may be: when their fence is followed or passed."""
        fence = self.fence()
        fence.aside = [(tensor, out.fill_(77)) for tensor, out in pairs]
        return fence

    def follow(self, fence):
        with self._lock:
            while fence.aside:
                tensor, out = fence.aside.pop()
                out.copy_(tensor)

    def fence(self):
        with self._lock:
            self._queue.append(self._unfenced)
            self._unfenced, number = [], self._passed + len(self._queue)
        self.pass_fences(number - self.lag)
        return _Fence(self, number)

    def pass_fences(self, up_to=float("inf")):
        with self._lock:
            while self._queue and self._passed < up_to:
                for source, out in self._queue.pop(0):
                    out.copy_(source)
                self._passed += 1


class _Fence:
    def __init__(self, device, number):
        self._device, self._number, self.aside = device, number, []

    def query(self):
        return self._device._passed >= self._number

    def synchronize(self):
        self._device.waits.append(threading.current_thread())
        self._device.pass_fences(self._number)
        self._device.follow(self)
