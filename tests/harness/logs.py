"""What `gradwatch replay` reads from a log."""

from harness.daemon import gradwatch


def read(folder, content, *flags):
    """The attempt, step, loss and norm of each row, and the messages."""
    (folder / "log").write_bytes(content.encode())
    done = gradwatch("replay", folder / "log", "--rows", *flags)
    header, *rows = done.stdout.splitlines()
    assert header == "attempt,step,loss,grad_norm"
    return [tuple(float(c) if c else None for c in row.split(",")) for row in rows], done.stderr
