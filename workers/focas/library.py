"""Loads the user's libfwlib32, and makes calls on one handle. All of it blocks, and runs on the device's thread."""

import ctypes
import re
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_char_p, c_long, c_short, c_ushort, c_void_p
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import TYPE_CHECKING

from pipeline.model import status
from pipeline.model.coerce import Refused
from pipeline.model.driver import Closed, LinkError, NoReply
from workers.focas.structs import Code, System

if TYPE_CHECKING:
    from pipeline.model.trace import Trace

# The arguments after the handle. Every function returns a short.
_SIGNATURES = {
    "cnc_freelibhndl": (),
    "cnc_settimeout": (c_long,),
    "cnc_sysinfo": (c_void_p,),
    "cnc_getpath": (c_void_p, c_void_p),
    "cnc_setpath": (c_short,),
    "cnc_statinfo": (c_void_p,),
    "cnc_rdposition": (c_short, c_void_p, c_void_p),
    "cnc_rdspeed": (c_short, c_void_p),
    "cnc_rdsvmeter": (c_void_p, c_void_p),
    "cnc_rdspmeter": (c_short, c_void_p, c_void_p),
    "cnc_rddynamic2": (c_short, c_short, c_void_p),
    "cnc_exeprgname": (c_void_p,),
    "cnc_modal": (c_short, c_short, c_void_p),
    "cnc_rdalmmsg2": (c_short, c_void_p, c_void_p),
    "cnc_rdopmsg3": (c_short, c_void_p, c_void_p),
    "cnc_rdmacro": (c_short, c_short, c_void_p),
    "cnc_rdmacror": (c_short, c_short, c_short, c_void_p),
    "cnc_wrmacro": (c_short, c_short, c_long, c_short),
    "cnc_rdparainfo": (c_short, c_ushort, c_void_p),
    "cnc_rdparam": (c_short, c_short, c_short, c_void_p),
    "pmc_rdpmcrng": (c_short, c_short, c_ushort, c_ushort, c_ushort, c_void_p),
    "pmc_wrpmcrng": (c_ushort, c_void_p),
}
_OPTIONAL = {"cnc_pdf_rdmain": (c_void_p,)}  # a library may lack these
_REFUSALS: dict[int, int] = {
    Code.EW_BUSY: status.BAD_RESOURCE_UNAVAILABLE,
    Code.EW_DATA: status.BAD_OUT_OF_RANGE,
    **dict.fromkeys((Code.EW_FUNC, Code.EW_NOOPT, Code.EW_VERSION), status.BAD_NOT_SUPPORTED),
    **dict.fromkeys((Code.EW_LENGTH, Code.EW_NUMBER, Code.EW_ATTRIB, Code.EW_PATH), status.BAD_CONFIGURATION_ERROR),
    **dict.fromkeys((Code.EW_PROT, Code.EW_PASSWD), status.BAD_USER_ACCESS_DENIED),
}
_MACHINES = {3: "x86", 40: "ARM", 62: "x86-64", 183: "AArch64"}  # by ELF's numbers
_CPP_SYMBOL = re.compile(r"libstdc\+\+|undefined symbol: (_Z|__gxx|__cxa)")
_loading = threading.Lock()


def load(path: Path) -> ctypes.CDLL:
    with _loading:
        return _load(path.resolve())


@cache
def _log_directory() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="ringway-focas-")


@cache
def _load(path: Path) -> ctypes.CDLL:
    try:
        wanted, found = _built_for(Path(sys.executable)), _built_for(path)
    except OSError as error:
        raise LinkError(
            f"cannot read the FOCAS library {path}: {error.strerror}; get libfwlib32 for Linux from FANUC, and set"
            " `library` to its path"
        ) from None
    if found != wanted:
        raise LinkError(
            f"{path} is {found}, but this gateway needs {wanted}; FANUC builds libfwlib32 for x86, x86-64 and 32-bit"
            " ARM, and Python must match it"
        )
    signatures = {name: (c_ushort, *arguments) for name, arguments in _SIGNATURES.items()}
    signatures["cnc_startupprocess"] = (c_long, c_char_p)
    signatures["cnc_allclibhndl3"] = (c_char_p, c_ushort, c_long, c_void_p)
    with suppress(OSError):  # older builds use it without naming it; newer ones say so themselves if it is missing
        ctypes.CDLL("libstdc++.so.6", ctypes.RTLD_GLOBAL)
    try:
        library = ctypes.CDLL(str(path))
        signatures |= {name: (c_ushort, *arguments) for name, arguments in _OPTIONAL.items() if hasattr(library, name)}
        for name, arguments in signatures.items():
            function = getattr(library, name)
            function.argtypes, function.restype = arguments, c_short
    except (OSError, AttributeError) as error:
        cure = "; it needs the C++ runtime, so install libstdc++6" if _CPP_SYMBOL.search(str(error)) else ""
        raise LinkError(f"{path} does not load as a FOCAS 2 library: {error}{cure}") from None
    # The library does not start without a log file. Level 0 writes only its own faults.
    if code := library.cnc_startupprocess(0, bytes(Path(_log_directory().name, "focas.log"))):
        raise LinkError(f"the FOCAS library did not start ({_name(code)})")
    return library


def _built_for(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(20)
    if not head.startswith(b"\x7fELF") or len(head) < 20:
        return "a Windows library" if head.startswith(b"MZ") else "no shared library"
    machine = int.from_bytes(head[18:], "little")
    return f"a Linux library for {32 * head[4]}-bit {_MACHINES.get(machine, f'machine {machine}')}"


def _name(code: int) -> str:
    return next((known.name for known in Code if known == code), f"code {code}")


def _traced(trace: "Trace", name: str, arguments: tuple[object, ...], call: Callable[[], int]) -> int:
    from workers.focas.call_words import call_words, result_words

    trace.sent(words=call_words(name, arguments))
    results = "" if (code := call()) else result_words(arguments)
    trace.received(words=_name(code) + f": {results}" * bool(results))
    return code


class Handle:
    """It belongs to the thread that made it."""

    def __init__(self, path: Path, host: str, port: int, seconds: int, trace: "Trace | None" = None) -> None:
        self._library, number, self.trace = load(path), c_ushort(), trace
        connect = partial(self._library.cnc_allclibhndl3, host.encode(), port, seconds, byref(number))
        if code := _traced(trace, "cnc_allclibhndl3", (host, port, seconds), connect) if trace else connect():
            raise LinkError(
                f"cannot connect to {host}:{port} ({_name(code)}); check that the control is on, that this is the"
                " FOCAS2 port in its Ethernet settings, and that it has a free connection"
            )
        self._number, self._seconds = number.value, seconds
        self.broken = False  # the library does not use a handle again once its connection has failed
        self.path = 0  # the selected one; 0 if it must be selected again
        self.called_at = 0.0  # when the last call began
        self.abandoned = False  # set from the event loop once nobody waits, so that no write leaves unreported
        self.parameter_attributes: dict[int, int] = {}
        try:
            self.call("cnc_settimeout", seconds)
            self.call("cnc_sysinfo", byref(system := System()))
            if system.cnc_type == b"15":
                raise LinkError("a Series 15 control lays its data out differently, and is not supported")
        except (LinkError, Refused) as error:
            self.free()
            kind = type(error) if isinstance(error, LinkError) else LinkError
            raise kind(f"cannot use the control at {host}:{port}: {error}") from None

    def free(self) -> None:
        self._invoke("cnc_freelibhndl", ())

    def has(self, name: str) -> bool:
        return hasattr(self._library, name)

    def call(self, name: str, *arguments: object) -> None:
        """Raises Refused if the control says no, and LinkError if the handle is of no more use."""
        if self.abandoned:
            raise LinkError("the connection was given up")
        self.called_at = monotonic()
        if code := self._invoke(name, arguments):
            if code < 0 and code not in _REFUSALS:
                self.broken = True
                raise self._kind_of_loss(code)(f"the control did not answer {name} ({_name(code)})")
            words = f"the control refuses {name} ({_name(code)})"
            raise Refused(_REFUSALS.get(code, status.BAD_DEVICE_FAILURE), words)

    def _invoke(self, name: str, arguments: tuple[object, ...]) -> int:
        function: Callable[..., int] = getattr(self._library, name)
        if trace := self.trace:
            return _traced(trace, name, arguments, partial(function, self._number, *arguments))
        return function(self._number, *arguments)

    def _kind_of_loss(self, code: int) -> type[LinkError]:
        """The library has one code for a hang-up and for silence. Only the time that it took tells them apart."""
        if code == Code.EW_SOCKET and monotonic() - self.called_at < self._seconds / 2:
            return Closed
        return NoReply if code in (Code.EW_SOCKET, Code.EW_PROTOCOL) else LinkError

    def select(self, path: int) -> None:
        """Path 0 is for what all paths share."""
        if path and path != self.path:
            self.path = 0
            self.call("cnc_setpath", 0 if path == 1 else path)  # 0 is the first, also on a control with just one
            self.path = path
