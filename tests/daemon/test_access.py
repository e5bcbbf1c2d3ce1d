"""Who can report, and who can read."""

import base64
import os
import ssl
import stat
import urllib.error

import grpc
import pytest
import torch

import gradwatch
from harness import needs, run, wire
from harness.daemon import Daemon, get, refusal
from harness.daemon import gradwatch as command
from harness.models import Model, train
from harness.mounts import with_mounts
from harness.ranks import Ranks

QUESTION = "/api/v1/store/attempts?attempt=0&sequence=0&limit=0"


def status_of(url, **request):
    try:
        get(url, **request)
    except urllib.error.HTTPError as error:
        return error.code
    return 200


def certified(folder):
    """A folder with a new authority, and a certificate that it has signed for this machine."""
    folder.mkdir()
    new = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
    ]
    usage = ["-addext", "keyUsage=keyCertSign"]
    run(*new, "-subj", "/CN=authority", *usage, "-keyout", "ca.key", "-out", "ca.crt", cwd=folder)
    names = ["-subj", "/CN=node", "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"]
    signer = ["-CA", "ca.crt", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    run(*new, *names, *signer, "-keyout", "tls.key", "-out", "tls.crt", cwd=folder)
    return folder


def three_steps(rank=0):
    model = Model(depth=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradwatch.Watch(model, optimizer) as watch:
        train(model, optimizer, watch, 3)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can try it as another user")
@pytest.mark.parametrize(("flags", "mode"), [((), 0o600), (("--socket-mode", "666"), 0o666)])
def test_another_user_reaches_the_socket_only_if_it_is_shared(folder, flags, mode):
    folder.chmod(0o755)
    with Daemon(folder, *flags) as daemon:
        assert stat.S_IMODE((folder / "socket").stat().st_mode) == mode
        assert stat.S_IMODE(daemon.data.stat().st_mode) == 0o700
        connect = f"print 'in' if IO::Socket::UNIX->new('{folder}/socket')"
        said = run("perl", "-MIO::Socket::UNIX", "-e", connect, user=65534, cwd="/")
        assert (said == "in") == bool(flags)


def test_a_client_cannot_write_into_another_jobs_attempt_even_after_a_restart(daemon):
    wire.report(daemon.address, [wire.step(0)])
    for _ in range(2):
        with pytest.raises(grpc.RpcError, match="belongs to another job"):
            wire.report(daemon.address, [wire.step(1, bad=True)], key=b"guess")
        daemon.stop()
        daemon.start()
    wire.report(daemon.address, [])
    assert ([row["step"] for row in daemon.steps()], daemon.incidents()) == ([0], [])


def test_http_only_reads(daemon):
    for method in ("POST", "PUT", "DELETE", "PATCH"):
        for path in ("/", "/metrics", QUESTION):
            assert status_of(f"http://{daemon.http}{path}", method=method) == 405


def test_wrong_flags_are_named(folder):
    (folder / "blank").write_text(" \n")
    for flags, cause in {
        ("--listen=0.0.0.0:0",): "add --listen-tls, or --listen-insecure",
        ("--listen=127.0.0.1:0", f"--listen-tls={folder}"): f"cannot read {folder}/tls.key",
        (f"--listen-tls={folder}",): "--listen-tls is for HOST:PORT",
        ("--socket-mode=rw",): "--socket-mode takes 600, 660 or 666",
        (f"--http-tls={folder}",): "not a readable certificate and its key",
        (f"--token-file={folder}/blank",): "must hold one token",
        (f"--token-file={folder}/none",): "No such file",
        ("--webhook=ftp://secret",): "--webhook: it is not a URL",
        ("--alertmanager=http://127.0.0.1:99999999999",): "--alertmanager: it is not a URL",
        ("--linger=soon",): "--linger takes a time",
    }.items():
        assert cause in refusal("serve", "--http=127.0.0.1:0", *flags)


def test_the_explicit_flag_allows_any_address(folder):
    # In a network namespace of its own, where any address is still only loopback.
    prefix = with_mounts("true", "--net")
    flags = ["--listen=0.0.0.0:0", "--listen-insecure", "--http=0.0.0.0:0"]
    done = command("run", *flags, "--", "printenv", "GRADWATCH_ADDRESS", prefix=prefix)
    assert done.stdout.startswith("0.0.0.0:")
    assert "can read all stored data" in done.stderr


@needs("openssl")
def test_mutual_tls_takes_a_shim_with_a_certificate_and_nobody_else(folder, monkeypatch):
    ours, theirs = certified(folder / "ours"), certified(folder / "theirs")
    daemon = Daemon(folder, "--listen-tls", ours)
    daemon.address = "127.0.0.1:0"
    with daemon:
        trust = (ours / "ca.crt").read_bytes()
        foreign = [(theirs / name).read_bytes() for name in ("tls.key", "tls.crt")]
        tls = grpc.ssl_channel_credentials
        for credentials in (None, tls(trust), tls(trust, *foreign)):
            with wire.Stream(daemon.address, credentials) as stream, pytest.raises(grpc.RpcError):
                stream.send(hello=wire.hello())

        monkeypatch.setenv("GRADWATCH_ADDRESS", daemon.address)
        for wrong in (theirs, folder / "none"):
            monkeypatch.setenv("GRADWATCH_TLS", str(wrong))
            with Ranks(three_steps, 1) as ranks:
                ranks.results()
                (line,) = ranks.log(0).splitlines()
                assert "cannot be reached" in line and "Training is not affected" in line
        assert daemon.steps() == []

        monkeypatch.setenv("GRADWATCH_TLS", str(ours))
        three_steps()
        assert len(daemon.steps()) == 3


@needs("openssl")
def test_https_with_a_token(folder):
    tls, token = certified(folder / "tls"), folder / "token"
    token.write_text("s3cret\n")
    context = ssl.create_default_context(cafile=tls / "ca.crt")
    with Daemon(folder, "--http-tls", tls, "--token-file", token) as daemon:
        wire.report(daemon.address, [wire.step(0, bad=True)])
        url = f"https://{daemon.http}"

        def status(path, authorization=""):
            return status_of(url + path, context=context, headers={"Authorization": authorization})

        browser = "Basic " + base64.b64encode(b"anyone:s3cret").decode()
        for path in ("/", "/metrics", "/-/../metrics", "/api/v1/store/attempts"):
            for wrong in ("", "Bearer ", "Bearer s3cre", "Bearer s3crets", "Basic !", "s3cret"):
                assert status(path, wrong) == (404 if ".." in path else 401)
        assert status("/metrics", "Bearer s3cret") == status("/", browser) == 200
        assert status("/-/healthy") == status("/-/ready") == 200

        trusting = {**os.environ, "SSL_CERT_FILE": str(tls / "ca.crt")}
        reading = ["explain", "--from", url, "--token-file", token]
        assert "overflow in job at step 0" in command(*reading, env=trusting).stdout
        assert "certificate is not trusted" in refusal(*reading)
        assert "401: this daemon needs its token" in refusal(*reading[:3], env=trusting)


def test_metrics_alone(folder):
    with Daemon(folder, "--metrics-only") as daemon:
        paths = ("/metrics", "/-/ready", "/", QUESTION)
        assert [status_of(f"http://{daemon.http}{path}") for path in paths] == [200, 200, 404, 404]
        assert "--metrics-only" in refusal("explain", "--from", f"http://{daemon.http}")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can try it as another user")
@pytest.mark.parametrize(("path", "status"), [("/", 403), (QUESTION, 403), ("/metrics", 200)])
def test_by_default_another_user_reads_only_the_metrics(daemon, path, status):
    ask = (
        f"$s = IO::Socket::INET->new('{daemon.http}');"
        f"print $s qq(GET {path} HTTP/1.1\\r\\nHost: localhost\\r\\n\\r\\n); print scalar <$s>"
    )
    assert str(status) in run("perl", "-MIO::Socket::INET", "-e", ask, user=65534, cwd="/")
    assert status_of(f"http://{daemon.http}{path}", text=False) == 200


def test_a_page_of_another_site_reads_nothing(daemon):
    assert status_of(f"http://{daemon.http}/", headers={"Host": "other.example"}) == 403


def test_files_are_private_in_a_folder_that_is_not(stopped_daemon):
    stopped_daemon.data.mkdir(0o755)
    stopped_daemon.start(umask=0)
    three_steps()
    assert {stat.S_IMODE(each.stat().st_mode) for each in stopped_daemon.data.iterdir()} == {0o600}
