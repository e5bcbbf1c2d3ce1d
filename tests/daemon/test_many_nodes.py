"""More folders than a process may have open files, and more nodes than are read from an archive."""

from harness.archived_fleet import make_archived_fleet
from harness.daemon import gradwatch, strict_json
from harness.fleet import OVERFLOW, make_fleet

FEW_FILES = ("prlimit", "--nofile=40")


def test_the_commands_read_every_node_and_the_evidence_has_the_origin(folder):
    fleet = make_fleet(folder, nodes=100, ranks=2, tensors=120, culprit=77)

    def run(*words):
        return gradwatch(*words, "--data", fleet, prefix=FEW_FILES).stdout

    spike, overflow = strict_json(run("incidents", "--json"))
    assert (spike["kind"], overflow["first_step"]) == ("grad_spike", OVERFLOW)
    story = run("explain")
    assert "rank 155 on node-77, in the backward pass" in story
    title, table = story.split(f"The ranks at step {OVERFLOW}")[1].split("\n", 1)
    assert title.endswith(" of 100 nodes")
    assert "node-77" in table
    # This one adds up all 200 shards.
    assert f" {200 << 24} " in run("show", "blocks.0.w0", "--step=149")


def test_an_archive_has_the_origin_and_covers_all_ranks_from_a_few_nodes(folder):
    archive = make_archived_fleet(folder, 100, ranks=2, tensors=8, culprit=77)
    flags = ["--archive", archive, "--owner=ada"]
    for head in archive.glob("*/*/*/heads/1[0-4]?-*"):  # These are never opened.
        head.write_bytes(b"")
    done = gradwatch("explain", *flags)
    assert "rank 155 on node-77, in the backward pass" in done.stdout
    assert "Covers all 200 ranks." in done.stdout and done.stderr == ""
    assert gradwatch("checkpoint", *flags).stdout == f"{folder}/checkpoint-120\n"
    for head in archive.glob("*/*/*/heads/1[0-4]?-*"):
        head.unlink()
    assert "Covers 150 of 200 ranks; missing: 100-149." in gradwatch("explain", *flags).stdout
