"""Usage: type_on_terminal.py COMMAND [EXPECTED KEYS]...

Runs COMMAND on a pseudo-terminal of 40 columns. For each pair, waits until the terminal shows EXPECTED, and then types
KEYS. Prints everything that the terminal showed, and exits with the command's status.
"""

import contextlib
import os
import pty
import sys
import termios

process_id, terminal = pty.fork()
if process_id == 0:
    termios.tcsetwinsize(0, (24, 40))
    os.execvpe("bash", ["bash", "-c", sys.argv[1]], os.environ | {"TERM": "xterm"})

output = b""
search_start = 0
# Linux reports the end of a pseudo-terminal's output as EIO.
with contextlib.suppress(OSError):
    for expected, keys in zip(sys.argv[2::2], sys.argv[3::2], strict=True):
        while (offset := output.find(expected.encode(), search_start)) < 0:
            output += os.read(terminal, 4096)
        search_start = offset + len(expected.encode())
        os.write(terminal, keys.encode())
    while chunk := os.read(terminal, 4096):
        output += chunk
sys.stdout.buffer.write(output.replace(b"\r\n", b"\n"))
sys.exit(os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]))
