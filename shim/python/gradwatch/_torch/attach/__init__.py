"""Watching a script that was not edited. It begins in `_gradwatch_boot`."""
