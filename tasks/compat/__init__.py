"""Other launchers' command lines and keys, each translated into a plain config."""
