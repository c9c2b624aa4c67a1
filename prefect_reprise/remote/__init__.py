"""`reprise --host HOST COMMAND...`: running a command on a cluster, through the user's own `ssh`.

    client → request (a line of JSON)                      → server
           ← a line that begins with MARK: what it lacks   ←
           → a tar stream of that, if the work tree is sent →
           ← the command's own output                      ←

The user's words travel only in the request, so no shell on the way reads them.
"""

MARK = b"reprise-serves "
PROTOCOL = 1
SERVE_OPTION = "--serve-over-ssh"
