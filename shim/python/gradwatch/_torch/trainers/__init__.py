"""Following a loop that is not the user's, or that does not call `watch.step`."""
