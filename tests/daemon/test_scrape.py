"""A whole scrape, against the one that is kept in scrape.txt."""

import os
import re
from pathlib import Path

from harness import wire

GOLDEN = Path(__file__).with_name("scrape.txt")
VARYING = r"^(gradwatch_(?:process_\w+|store_bytes|last_step_timestamp_seconds)(?:\{.*\})?) .*"


def test_the_scrape_of_a_job_with_an_overflow(daemon):
    """After a change that is meant, run it with GOLDEN=write, and read the difference."""
    rows = wire.summaries(16)
    with wire.Stream(daemon.address) as first, wire.Stream(daemon.address) as second:
        for rank, stream in enumerate((first, second)):
            stream.send(hello=wire.hello(rank, 2), tensors=wire.table(16, rank))
        for rank, stream in enumerate((first, second)):
            good = [wire.step(number, 2, rows, norm=0.5, loss=3 - number) for number in range(2)]
            stream.send(steps=[*good, wire.step(2, 2, rows, bad=rank == 1)])
        scrape = re.sub(VARYING, r"\1 0", daemon.get("/metrics"), flags=re.MULTILINE)
    scrape = re.sub(r'(version|details|link)="[^"]*"', r'\1=""', scrape)
    # Libraries differ in how many digits they print.
    scrape = re.sub(r"(?<= )[-+.e\d]+$", lambda n: f"{float(n[0]):.6g}", scrape, flags=re.MULTILINE)
    if os.environ.get("GOLDEN") == "write":
        GOLDEN.write_text(scrape)
    assert scrape.splitlines() == GOLDEN.read_text().splitlines()
