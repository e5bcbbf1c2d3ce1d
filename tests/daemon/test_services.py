"""What each chat and pager gets. A loopback proxy answers for their hosts, and passes nothing on.

The shapes and limits are those that the services document for their webhooks.
"""

import base64
import html
import json
import os
import re
import socket
import ssl
import urllib.parse

import pytest

from harness import eventually, needs, run, wire
from harness.daemon import Daemon, get, refusal
from harness.monitoring import Receiver

OVERFLOW = [wire.step(0), wire.step(1, bad=True)]
KEY = "0123456789abcdef" * 2
MARKUP = "<!channel> <users/all> @everyone *a* [b](c) &lt;"
JOBS = {"plain": "llama", "markup": MARKUP, "long": "é&" * 170}


@pytest.fixture(autouse=True)
def proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with Receiver() as receiver:
        monkeypatch.setenv("http_proxy", receiver.url)
        monkeypatch.setenv("https_proxy", receiver.url.replace("//", "//me:p%40ss@"))
        yield receiver


def post_to(url, proxy, folder, *flags, job="llama", **who):
    with Daemon(folder, "--webhook", url, *flags) as daemon:
        wire.report(daemon.address, OVERFLOW, job=job.encode(), **who)
        eventually(lambda: daemon.metric("pushes_total"))
    return proxy.posts.pop()


# Each of these checks a body, and returns the text that people see and the links.


def slack(body):
    assert set(body) == {"text", "blocks"} and not re.search("[<>]", body["text"])
    assert {block["type"] for block in body["blocks"]} == {"section"}
    texts = [block["text"] for block in body["blocks"]]
    assert all(0 < len(text["text"]) <= 3000 for text in texts)
    plain = "\n".join(text["text"] for text in texts if text["type"] == "plain_text")
    assert not re.search("[<>]", plain)
    marked = [text["text"] for text in texts if text["type"] == "mrkdwn"]
    links = [re.fullmatch(r"<([^<>|]+)\|[\w ]+>", text)[1] for text in marked]
    return html.unescape(plain), list(map(html.unescape, links))


def discord(body):
    assert set(body) == {"content", "embeds", "allowed_mentions"}
    assert body["allowed_mentions"] == {"parse": []}
    (embed,) = body["embeds"]
    assert len(body["content"]) <= 2000 and len(embed["description"]) <= 4096
    title, *links = body["content"].split("\n")
    text = re.fullmatch(r"\*\*(.+)\*\*", title)[1] + "\n" + embed["description"]
    assert not re.search(r"[*_\[<@]", re.sub(r"\\.", "", text))
    return re.sub(r"\\(.)", r"\1", text), [link.strip("<>") for link in links]


def teams(body):
    assert body["type"] == "message" and len(json.dumps(body["attachments"])) < 28_000
    (attachment,) = body["attachments"]
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    card = attachment["content"]
    assert (card["type"], card["version"]) == ("AdaptiveCard", "1.2")
    runs = [inline for block in card["body"] for inline in block["inlines"]]
    assert {each["type"] for each in card["body"] + runs} == {"RichTextBlock", "TextRun"}
    links = [each["url"] for each in card.get("actions", []) if each["type"] == "Action.OpenUrl"]
    return "\n".join(each["text"] for each in runs), links


def google_chat(body):
    assert set(body) == {"text", "cardsV2"} and len(json.dumps(body)) < 32_000
    ((section,),) = (each["card"]["sections"] for each in body["cardsV2"])
    widgets = section["widgets"]
    lines = "\n".join(each["textParagraph"]["text"] for each in widgets if "textParagraph" in each)
    assert not re.search("[<>]", body["text"] + lines)
    buttons = [b for each in widgets if "buttonList" in each for b in each["buttonList"]["buttons"]]
    title = body["text"].replace("\u2039", "<").replace("\u203a", ">")
    return f"{title}\n{html.unescape(lines)}", [b["onClick"]["openLink"]["url"] for b in buttons]


def pagerduty(body):
    assert (body["routing_key"], body["event_action"]) == (KEY, "trigger")
    event = body["payload"]
    assert len(event["summary"]) <= 1024 and len(body["dedup_key"]) <= 255
    assert (event["severity"], event["source"]) == ("critical", socket.gethostname())
    text = f"{event['summary']}\n{event['custom_details']['message']}"
    return text, [link["href"] for link in body.get("links", [])]


SERVICES = {
    "http://hooks.slack.com/services/T0/B0/x": slack,
    "http://discord.com/api/webhooks/1/x": discord,
    "http://canary.discordapp.com/api/v10/webhooks/1/x?thread_id=2": discord,
    "http://team.webhook.office.com/webhookb2/x": teams,
    "http://prod-01.westus.logic.azure.com:443/workflows/x?sig=y": teams,
    "http://x.01.environment.api.powerplatform.com/powerautomate/automations/x": teams,
    "http://CHAT.googleapis.com/v1/spaces/x/messages?key=y&token=z": google_chat,
    f"http://events.pagerduty.com/v2/enqueue?routing_key={KEY}": pagerduty,
    f"http://events.eu.pagerduty.com/integration/{KEY}/enqueue": pagerduty,
}


def posts_by_url(daemon, proxy, job):
    wire.report(daemon.address, OVERFLOW, job=job.encode())
    eventually(lambda: daemon.metric("pushes_total") == len(SERVICES))
    return {path.lower(): post for (path, _), post in zip(proxy.requests, proxy.posts, strict=True)}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_each_service_shows_the_incident_as_text_and_links_to_its_page(folder, proxy, job):
    with Daemon(folder, *(f"--webhook={url}" for url in SERVICES)) as daemon:
        posts = posts_by_url(daemon, proxy, job)
        wire.report(daemon.address, [wire.step(0)], job=b"a later job")
        for url, read in SERVICES.items():
            text, (link,) = read(posts[url.lower()])
            name = re.escape(job) if len(job) < 100 else r"(é&)+é?\.\.\.&?(é&)+"
            assert re.match(f"CRITICAL overflow in {name} at step 1", text), url
            assert 'rank 0 on host0, in the backward pass of module "blocks.3"' in text
            assert "Next: " in text
            assert link.startswith(f"http://{daemon.http}/?")
            if len(job) < 100:
                query = urllib.parse.parse_qs(urllib.parse.urlsplit(link).query)
                assert query == {"job": [job], "attempt": ["first"]}
                assert "blocks.3" in get(link)


@pytest.mark.parametrize(
    "flags, links",
    [
        (["--metrics-only"], []),
        (
            ["--metrics-only", "--page-url=https://a.example/b"],
            ["https://a.example/b?job=llama&attempt=first"],
        ),
    ],
)
def test_the_link_goes_where_there_is_a_page(folder, proxy, flags, links):
    with Daemon(folder, *flags, *(f"--webhook={url}" for url in SERVICES)) as daemon:
        posts = posts_by_url(daemon, proxy, "llama")
    for url, read in SERVICES.items():
        assert read(posts[url.lower()])[1] == links


def test_other_receivers_get_the_incidents_json(folder, proxy):
    others = [
        "http://hook.invalid/hooks.slack.com/services/x",
        "http://discord.com.invalid/api/webhooks/1/x",
        "http://hooks.slack.com/triggers/x",
        "http://discord.com/api/webhooks/1/x/slack",
        "http://prod-01.westus.logic.azure.com/workflows/x",  # It need not be Teams.
    ]
    with Daemon(folder, *(f"--webhook={url}" for url in others)) as daemon:
        wire.report(daemon.address, OVERFLOW)
    (incident,) = daemon.incidents()
    incident |= {key: proxy.posts[0][key] for key in ("details", "link")}
    incident["text"] = f"CRITICAL {incident['message']} Details: {incident['details']}"
    assert [{key: post[key] for key in incident} for post in proxy.posts] == [incident] * 5
    assert proxy.posts.count(incident) == 4


def test_a_jobs_nodes_make_one_pagerduty_alert(folder, proxy):
    url = f"http://events.pagerduty.com/v2/enqueue?routing_key={KEY}"
    first, second, other = (
        post_to(url, proxy, folder / host, job=job, host=host.encode())
        for host, job in (("a", "llama"), ("b", "llama"), ("c", "bert"))
    )
    assert first["dedup_key"] == second["dedup_key"] != other["dedup_key"]


def test_pagerdutys_alert_is_resolved_when_its_incident_heals(folder, proxy):
    url = f"http://events.pagerduty.com/v2/enqueue?routing_key={KEY}"
    with Daemon(folder, "--webhook", url) as daemon:
        wire.report(daemon.address, OVERFLOW, job=b"ruined")
        eventually(lambda: proxy.posts)
        wire.report(daemon.address, [*OVERFLOW, *map(wire.step, range(2, 60))], job=b"healed")
    ruined, healed, resolution = proxy.posts
    assert (ruined["payload"]["group"], healed["event_action"]) == ("ruined", "trigger")
    assert resolution == {
        "routing_key": KEY,
        "event_action": "resolve",
        "dedup_key": healed["dedup_key"],
    }


def test_urls_that_cannot_work_are_refused_at_the_start():
    serve = ("serve", "--http=127.0.0.1:0")
    assert "routing_key=KEY" in refusal(*serve, "--webhook=http://events.pagerduty.com/v2/enqueue")
    for url in ("node-7:19470", "http://node-7/?a=b"):
        assert "--page-url takes a URL" in refusal(*serve, "--page-url", url)


@needs("openssl")
def test_https_goes_through_a_proxy_with_a_password(folder, proxy, monkeypatch):
    new = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out crt"
    )
    run(*new.split(), "-subj", "/CN=hook.invalid", cwd=folder)
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "crt"))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "crt", folder / "key")
    with Daemon(folder, "--webhook=https://you:a%2Fb@hook.invalid/x") as daemon:
        wire.report(daemon.address, OVERFLOW)
        eventually(lambda: "the proxy answered with HTTP status 403" in daemon.log.read_text())
        proxy.tls = tls
        eventually(lambda: proxy.posts)
    assert proxy.logins == {"Basic " + base64.b64encode(b"me:p@ss").decode()}
    assert proxy.requests == [("/x", "Basic " + base64.b64encode(b"you:a/b").decode())]


def test_loopback_needs_no_proxy(folder, proxy):
    with Receiver() as local:
        assert post_to(local.url, local, folder)["job"] == "llama"
    assert proxy.requests == []
