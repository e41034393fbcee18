"""The smallest real site on `bigfair serve --remember`. It needs only Python, so copy it.

python backend.py [--service http://127.0.0.1:8000] [--port 8080]

The browser talks only to this. It holds BIGFAIR_TOKEN, and it alone says who the reader is.
"""

import argparse
import hmac
import json
import os
import secrets
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import ProxyHandler, Request, build_opener

TOKEN = os.environ.get("BIGFAIR_TOKEN", "").strip()
# It signs the cookies. Without it, they last until a restart.
SECRET = (os.environ.get("SITE_SECRET") or secrets.token_hex()).encode()
FILES = {"/": ("index.html", "text/html"), "/site.js": ("site.js", "text/javascript")}
POLICY = "default-src 'self'; style-src 'unsafe-inline'; img-src * data:"
VISITOR = "visitor-"
MOST_BYTES, MOST_LETTERS = 100_000, 100


def service(method: str, path: str, body: dict | None = None) -> dict:
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {TOKEN}".encode()}
    request = Request(options.service + path, body and json.dumps(body).encode(), headers)
    request.method = method
    with build_opener(ProxyHandler({})).open(request, timeout=10) as answer:
        return json.load(answer)


def signed(reader: str) -> str:
    """So that nobody can make up another reader's cookie."""
    return f"{quote(reader, safe='')}.{hmac.new(SECRET, reader.encode(), 'sha256').hexdigest()}"


class Site(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.reader = self.reader_of_cookie()
        name, kind = FILES.get(urlsplit(self.path).path, FILES["/"])
        self.answer(200, Path(__file__).with_name(name).read_bytes(), kind)

    def do_POST(self) -> None:
        self.reader = self.reader_of_cookie()
        try:
            if self.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
                raise ValueError("another site's page sent this")
            if self.cookie != signed(self.reader):  # or each such request would be a new reader
                raise ValueError("it has no cookie of ours")
            if not 0 <= (size := int(self.headers["Content-Length"])) <= MOST_BYTES:
                raise ValueError("it is too long")
            status, result = 200, self.call(json.loads(self.rfile.read(size)))
        except HTTPError as error:
            status, result = error.code, {"message": error.read().decode()}
        except OSError:
            status, result = 502, {"message": f"No answer from {options.service}."}
        except (ValueError, LookupError, TypeError):  # Its text may quote the token.
            status, result = 400, {"message": "A bad request. Allow cookies, and reload the page."}
        self.answer(status, json.dumps(result).encode(), "application/json")

    def call(self, sent: dict) -> dict:
        """It passes on only the fields that a browser may choose."""
        match self.path:
            case "/api/recommend":
                asked = {"interests": sent["interests"], "page": sent["page"], "top": 10}
                # A paywall goes here, as in asked["exclude_tags"] = ["premium"] for a visitor.
                answer = service("POST", "/recommend", asked | {"user_id": self.reader})
                listed = {name: answer[name] for name in ("recommendations", "request_id")}
                return listed | {"is_logged_in": not self.reader.startswith(VISITOR)}
            case "/api/events":
                ours = {"user_id": self.reader, "time": time.time()}
                theirs = ("news_id", "clicked", "impression_id")
                events = [{name: each[name] for name in theirs} | ours for each in sent["events"]]
                service("POST", "/events", {"events": events})
            case "/api/story":  # Your site has the article's text.
                story = service("GET", f"/news/{quote(sent['id'], safe='')}")
                is_out = not story["blocked"] and is_past(story["published"])
                return {"title": story["title"] if is_out else "This story is not available."}
            case "/api/login":  # Your site checks a password here.
                account = str(sent["name"])[:MOST_LETTERS]  # the user_id that your logs have
                if not account or account.startswith(VISITOR):
                    raise ValueError("that is no account")
                if self.reader.startswith(VISITOR):
                    path = f"/users/{quote(account, safe='')}/merge"
                    with suppress(OSError):  # Logging in must work while the service is away.
                        service("POST", path, {"from": self.reader})
                self.reader = account
            case "/api/logout":  # The next person at this browser is a newcomer.
                self.reader = VISITOR + secrets.token_hex(16)
            case _:
                raise LookupError(self.path)
        return {}

    def reader_of_cookie(self) -> str:
        cookies = (
            each.strip().partition("=") for each in self.headers.get("Cookie", "").split(";")
        )
        self.cookie = next((value for name, _, value in cookies if name == "reader"), "")
        reader = unquote(self.cookie.rpartition(".")[0])
        is_ours = hmac.compare_digest(self.cookie.encode(), signed(reader).encode())
        return reader if is_ours else VISITOR + secrets.token_hex(16)

    def answer(self, status: int, content: bytes, kind: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Security-Policy", POLICY)
        self.send_header("Cache-Control", "no-store")
        if (cookie := signed(self.reader)) != self.cookie:  # Behind HTTPS, add `Secure`.
            lasting = f"Max-Age={90 * 86_400}; Path=/; HttpOnly; SameSite=Lax"
            self.send_header("Set-Cookie", f"reader={cookie}; {lasting}")
        self.end_headers()
        self.wfile.write(content)


def is_past(moment: str | None) -> bool:
    return not moment or moment[:19] <= time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--service", default="http://127.0.0.1:8000")
    parser.add_argument("--port", type=int, default=8080)
    options = parser.parse_args()
    with ThreadingHTTPServer(("127.0.0.1", options.port), Site) as server:
        print(f"The site is at http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
