"""Confines a fork with seccomp, so that not even C code in it has an effect outside it.

A system call is allowed only if it is listed here. The calls that open, read or map a file raise
SIGSYS instead, and a Python function answers them. This guards against a dataset's ordinary side
effects. It is no defence against code that sets out to escape.
"""

from __future__ import annotations

import ctypes
import errno
import os
import signal
import stat
import struct
import sys
from typing import Any, Callable

from ._faults import Code

READ, _OPEN, MMAP, PREAD, _OPENAT = 0, 2, 9, 17, 257
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_AT_FDCWD = -100
_HARMLESS_DEVICES = (b"/dev/null", b"/dev/zero", b"/dev/random", b"/dev/urandom")

# The numbers in this module are those of x86-64.
_ALLOWED = {
    "write": 1, "close": 3, "stat": 4, "fstat": 5, "lstat": 6, "poll": 7, "lseek": 8,
    "mprotect": 10, "munmap": 11, "brk": 12, "rt_sigaction": 13, "rt_sigprocmask": 14,
    "rt_sigreturn": 15, "pwrite64": 18, "writev": 20, "access": 21, "sched_yield": 24,
    "mremap": 25, "dup": 32, "dup2": 33, "alarm": 37, "setitimer": 38, "getpid": 39, "exit": 60,
    "uname": 63, "getcwd": 79, "readlink": 89, "gettimeofday": 96, "getrusage": 98, "sysinfo": 99,
    "getuid": 102, "getgid": 104, "geteuid": 107, "getegid": 108, "getppid": 110,
    "sigaltstack": 131, "statfs": 137, "fstatfs": 138, "gettid": 186, "futex": 202,
    "sched_getaffinity": 204, "getdents64": 217, "restart_syscall": 219, "clock_gettime": 228,
    "clock_getres": 229, "exit_group": 231, "newfstatat": 262, "readlinkat": 267, "faccessat": 269,
    "set_robust_list": 273, "dup3": 292, "getcpu": 309, "getrandom": 318, "memfd_create": 319,
    "statx": 332, "rseq": 334, "faccessat2": 439,
}  # fmt: skip
# These do nothing and report success, so that a sample goes on to its next file.
_PRETENDED = {
    "select": 23, "nanosleep": 35, "flock": 73, "fsync": 74, "fdatasync": 75, "rename": 82,
    "mkdir": 83, "unlink": 87, "chmod": 90, "readahead": 187, "fadvise64": 221,
    "clock_nanosleep": 230, "mkdirat": 258, "unlinkat": 263, "renameat": 264, "pselect6": 270,
}  # fmt: skip
_IOCTL, _MADVISE, _CLONE, _FCNTL, _CLONE3 = 16, 28, 56, 72, 435
_F_DUPFD, _F_GETFD, _F_SETFD, _F_GETFL, _F_DUPFD_CLOEXEC = 0, 1, 2, 3, 1030
_MADV_DONTNEED, _MAP_ANONYMOUS, _CLONE_THREAD = 4, 0x20, 0x10000
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 4, 22, 38, 2
_AUDIT_ARCH_X86_64 = 0xC000003E
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _TRAP, _ERRNO = 0x7FFF0000, 0x00030000, 0x00050000
_SA_SIGINFO, _SA_NODEFER = 4, 0x40000000
# The kernel ignores the upper half of a descriptor, so this mark there tells our calls apart.
_MARK = 0x0A1CAC4E
# Where `ucontext_t` has its registers, and `siginfo_t` the address of a fault.
_REGISTERS_AT, _ADDRESS_AT = 40, 16
_R8, _R9, _R10, _RDI, _RSI, _RDX, _RAX, _RIP = 0, 1, 2, 8, 9, 12, 13, 16

_Registers = ctypes.c_long * 17
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long
_libc.syscall.argtypes = [ctypes.c_long] * 7
_libc.prctl.argtypes = [ctypes.c_int] + [ctypes.c_ulong] * 4
_handlers: list[Any] = []


class Unavailable(Exception):
    """This process cannot be confined, so it must not run the job's code."""


def call(number: int, *arguments: int) -> int:
    """Makes a system call that the filter would trap. It returns the negated errno on failure."""
    words = [*arguments, 0, 0, 0, 0, 0, 0][:6]
    at = 4 if number == MMAP else 0
    words[at] = words[at] & 0xFFFFFFFF | _MARK << 32
    result: int = _libc.syscall(number, *words)
    return -ctypes.get_errno() if result == -1 else result


def open_file(name: bytes, flags: int) -> int:
    text = ctypes.create_string_buffer(name)
    return call(_OPENAT, _AT_FDCWD, ctypes.addressof(text), flags)


def open_if_harmless(name: bytes, flags: int) -> int:
    """Refuses writing, and also a pipe or a device, whose opening another process may feel."""
    if flags & WRITING:
        return -errno.EACCES
    mode = os.stat(name).st_mode
    is_harmless = stat.S_ISREG(mode) or stat.S_ISDIR(mode) or name in _HARMLESS_DEVICES
    return open_file(name, flags) if is_harmless else -errno.EACCES


def confine(
    channel: int,
    on_open: Callable[[bytes, int], int] = open_if_harmless,
    on_call: Callable[..., int] = call,
    on_fault: Callable[[int, Code], bool] = lambda _address, _code: False,
) -> None:
    """Confines this process, which must have one thread, for the rest of its life.

    `on_open(path, flags)` answers each open.
    `on_call(number, *six_arguments)` answers each read and map, but for reads of `channel`.
    `on_fault(address, code)` says whether it has made the address readable. If not, the process ends.
    """
    if os.uname().machine != "x86_64" or ctypes.sizeof(ctypes.c_void_p) != 8:
        raise Unavailable("a dry run needs x86-64")

    def answer(number: int, *words: int) -> int:
        if number not in (_OPEN, _OPENAT):
            return on_call(number, *words)
        at, address, flags, *_ = words if number == _OPENAT else (_AT_FDCWD, *words)
        directory, name = ctypes.c_int(at).value, ctypes.string_at(address)
        if directory != _AT_FDCWD:
            name = os.path.join(os.readlink(b"/proc/self/fd/%d" % directory), name)
        return on_open(name, flags)

    def trapped(_signal: int, _info: int, context: int) -> None:
        r = _Registers.from_address(context + _REGISTERS_AT)
        try:
            r[_RAX] = answer(r[_RAX], r[_RDI], r[_RSI], r[_RDX], r[_R10], r[_R8], r[_R9])
        except OSError as error:
            r[_RAX] = -(error.errno or errno.EIO)
        except BaseException:
            r[_RAX] = -errno.EIO

    def faulted(_signal: int, info: int, context: int) -> None:
        mended = False
        try:
            instruction = _Registers.from_address(context + _REGISTERS_AT)[_RIP]
            caller = sys._getframe().f_back
            line = (id(caller.f_code), caller.f_lineno) if caller else (0, 0)
            address = ctypes.c_ulong.from_address(info + _ADDRESS_AT).value
            mended = on_fault(address, (instruction, *line))
        finally:
            if not mended:
                os._exit(0)

    _prctl(_PR_SET_DUMPABLE, 0)  # a crash leaves no core dump
    _handle(signal.SIGSYS, trapped)
    _handle(signal.SIGSEGV, faulted)
    program = _program(channel)
    code = ctypes.create_string_buffer(b"".join(program))
    header = ctypes.create_string_buffer(struct.pack("HP", len(program), ctypes.addressof(code)))
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _prctl(_PR_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(header))


def _prctl(option: int, first: int, second: int = 0) -> None:
    if _libc.prctl(option, first, second, 0, 0) != 0:
        reason = os.strerror(ctypes.get_errno())
        raise Unavailable(f"a dry run needs seccomp, which is refused here ({reason})")


def _handle(number: int, function: Callable[[int, int, int], None]) -> None:
    _handlers.append(_Handler(function))
    address = ctypes.cast(_handlers[-1], ctypes.c_void_p).value
    action = struct.pack("P128sIP", address, b"", _SA_SIGINFO | _SA_NODEFER, 0)
    if _libc.sigaction(number, action, None) != 0:
        raise Unavailable("a dry run cannot handle its signals")
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])


def _program(channel: int) -> list[bytes]:
    def step(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
        return struct.pack("HBBI", code, if_true, if_false, value)

    def allow_if(offset: int, test: int, value: int) -> list[bytes]:
        return [step(_LOAD, offset), step(test, value, 0, 1), step(_RETURN, _ALLOW)]

    def low(argument: int) -> int:
        return 16 + 8 * argument

    def marked(argument: int) -> list[bytes]:
        return allow_if(low(argument) + 4, _IF_EQUAL, _MARK)

    refuse = _ERRNO | errno.EPERM
    commands = (_F_DUPFD, _F_GETFD, _F_SETFD, _F_GETFL, _F_DUPFD_CLOEXEC)
    # For each call: the cases that are allowed, and what becomes of the others.
    rules: dict[int, tuple[list[bytes], int]] = {
        READ: (marked(0) + allow_if(low(0), _IF_EQUAL, channel), _TRAP),
        PREAD: (marked(0), _TRAP),
        _OPEN: ([], _TRAP),
        _OPENAT: (marked(0), _TRAP),
        MMAP: (marked(4) + allow_if(low(3), _IF_ANY_BIT, _MAP_ANONYMOUS), _TRAP),
        _MADVISE: (allow_if(low(2), _IF_EQUAL, _MADV_DONTNEED), _ERRNO),
        _FCNTL: ([line for c in commands for line in allow_if(low(1), _IF_EQUAL, c)], _ERRNO),
        _IOCTL: ([], _ERRNO | errno.ENOTTY),
        _CLONE: (allow_if(low(0), _IF_ANY_BIT, _CLONE_THREAD), refuse),
        _CLONE3: ([], _ERRNO | errno.ENOSYS),  # the C library then tries `clone`
        **{number: ([], _ALLOW) for number in _ALLOWED.values()},
        **{number: ([], _ERRNO) for number in _PRETENDED.values()},
    }
    program = [step(_LOAD, 4), step(_IF_EQUAL, _AUDIT_ARCH_X86_64, 1, 0), step(_RETURN, refuse)]
    program.append(step(_LOAD, 0))
    for number, (allowed, otherwise) in rules.items():
        program += [step(_IF_EQUAL, number, 0, len(allowed) + 1), *allowed]
        program.append(step(_RETURN, otherwise))
    return [*program, step(_RETURN, refuse)]
