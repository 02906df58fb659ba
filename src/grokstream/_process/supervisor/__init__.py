"""The supervisor: the parent process of the CLI, or of any other command that the library runs.

It owns the timers, stderr, the removal of the scratch directory and the killing, so none of them
depends on the host's event loop being free, or on the host being alive. On Linux it is a subreaper:
every orphan of the run becomes its child, and it signals only its own descendants.

`launcher.py` sends the bytecode of these modules to a new `python -I -S`, so they import only each
other and the standard library, and as little of that as possible. The descriptors are:

    0   the child's stdin
    1   the pipe to the host, which is also the child's stdout
    2   the control socket. Each input line, `NAME SECONDS`, sets a timer, and end of file means
        stop. The only output is the marshalled report.
"""
