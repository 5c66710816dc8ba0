"""Makes a folder behave, for this process, as a bucket does under gcsfuse or Mountpoint."""

import errno
import os
import sys


def mount_bucket(folder, deletes=True):
    """Nothing in `folder` can be renamed, and no file opened for writing a second time. It cannot be undone."""

    def inside(path):
        return isinstance(path, str | os.PathLike) and os.fspath(path).startswith(str(folder))

    def refuse(event, arguments):
        if event == "os.rename" and inside(arguments[0]):
            raise OSError(errno.ENOSYS, "Function not implemented")
        if event == "shutil.rmtree" and inside(arguments[0]) and not deletes:
            raise OSError(errno.EPERM, "Operation not permitted")
        is_writing = event == "open" and inside(arguments[0]) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_writing and os.path.exists(arguments[0]):
            raise OSError(errno.EPERM, f"Operation not permitted: {arguments[0]}")

    sys.addaudithook(refuse)
