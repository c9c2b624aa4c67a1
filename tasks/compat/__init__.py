"""Support for other launchers' command lines and keys: stool, fairchem and the MPI sweep launcher.

Each is translated into a plain config here, so the packages below need not know where a config came from.
"""
