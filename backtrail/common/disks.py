"""Says why a disk refuses a write, in the same words whichever library met the refusal."""

import errno
import os
import resource
from pathlib import Path
from typing import Final

from backtrail.errors import DiskError

_REMEDIES: Final = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some space or raise the quota",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f)",
    errno.EROFS: "Make the disk writable or use another",
}
_NEARLY_FULL_BYTES: Final = 2 * 1024**2  # a library that fails gives back the little that it had written


def is_disk_refusal(error: OSError) -> bool:
    """Whether the disk is full or read-only, as opposed to a path being wrong."""
    return error.errno in _REMEDIES


def disk_error(place: object, number: int | None) -> DiskError:
    """`place` names what could not be written, and `number` is the errno."""
    remedy = _REMEDIES.get(number or 0, "Check its owner and permissions")
    cause = os.strerror(number or errno.EIO)
    return DiskError(f"cannot write to {place}: {cause}. {remedy}, and run the command again.")


def likely_refusal(path: Path) -> int | None:
    """The errno that a write to this existing path probably met, for libraries that hide it. None if no cause shows."""
    try:
        disk = os.statvfs(path)
    except OSError:
        return None
    has_no_inodes_left = disk.f_files and not disk.f_favail
    if disk.f_flag & os.ST_RDONLY:
        return errno.EROFS
    if disk.f_bavail * disk.f_frsize < _NEARLY_FULL_BYTES or has_no_inodes_left:
        return errno.ENOSPC
    if not os.access(path, os.W_OK):
        return errno.EACCES
    if resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
        return errno.EFBIG
    return None
