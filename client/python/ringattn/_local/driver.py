"""What NVIDIA's driver says of this host's GPUs. It needs no CUDA toolkit."""

import ctypes
import itertools
from dataclasses import dataclass

from .._errors import Error

_NO_DEVICE = 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]


class Driver:
    """Raises OSError if there is none, and Error if it fails."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libcuda.so.1")
        self.cuda_version = divmod(self._ask("cuDriverGetVersion") // 10, 100)
        self.count = 0
        if (code := self._library.cuInit(0)) != _NO_DEVICE:
            self._check("cuInit", code)
            self.count = self._ask("cuDeviceGetCount")

    def gpus(self) -> list[Gpu]:
        return [self._describe(self._device(ordinal)) for ordinal in range(self.count)]

    def pairs_without_peer_access(self) -> list[tuple[int, int]]:
        return [
            pair
            for pair in itertools.combinations(range(self.count), 2)
            if not self._ask("cuDeviceCanAccessPeer", *map(self._device, pair))
        ]

    def _device(self, ordinal: int) -> int:
        return self._ask("cuDeviceGet", ordinal)

    def _describe(self, device: int) -> Gpu:
        name = ctypes.create_string_buffer(256)
        self._check("cuDeviceGetName", self._library.cuDeviceGetName(name, len(name), device))
        major = self._ask("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        minor = self._ask("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        return Gpu(name.value.decode(errors="replace"), (major, minor))

    def _ask(self, function: str, *arguments: int) -> int:
        answer = ctypes.c_int(0)
        self._check(function, getattr(self._library, function)(ctypes.byref(answer), *arguments))
        return answer.value

    def _check(self, function: str, code: int) -> None:
        if code != 0:
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(code, ctypes.byref(text))
            raise Error(f"{function} gave error {code}: {(text.value or b'unknown').decode()}")


def count_gpus() -> int:
    try:
        return Driver().count
    except (OSError, Error):
        return 0
