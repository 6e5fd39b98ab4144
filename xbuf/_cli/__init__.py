"""The `xbuf` command."""
