"""An OpenAI-compatible server over HTTP: its key, bounded retries, and errors of one line."""

import json
import os
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

import httpx

from secot.errors import UserError, one_line
from secot.files import Row

KEY = "SECOT_API_KEY"
_BUSY = (408, 429, 500, 502, 503, 504, 529)
_LONGEST_PAUSE = 120
_SHORTEST_SECRET = 8
_BROKEN = (httpx.NetworkError, httpx.ConnectTimeout, httpx.RemoteProtocolError)


class Refused(UserError):
    """The server will not answer this one request, as when a prompt is filtered or too long."""


class Endpoint:
    def __init__(
        self, url: str, connections: int, read_seconds: float, pauses: Sequence[float]
    ) -> None:
        """`pauses` are the seconds before each further try."""
        self.url, self.pauses = api_root(url), pauses
        self.given_up = threading.Event()
        """Once it is set, no request is tried again."""
        self._key = os.environ.get(KEY, "").strip()
        if not re.fullmatch(r"[!-~]*", self._key):
            raise UserError(f"{KEY} holds a space or a character that is not ASCII")
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(read_seconds, connect=10, pool=None),
            limits=httpx.Limits(max_connections=connections, max_keepalive_connections=0),
            trust_env=url.startswith("https:"),  # A proxy may stand before a provider.
        )

    def rows(self, path: str, key: str, body: Row | None = None) -> list[Row]:
        """The list under `key` in the server's answer, which must not be empty."""
        return list(self.answer(path, key, body)[key])

    def answer(self, path: str, key: str, body: Row | None = None) -> Row:
        """The server's answer, which must have a list of objects under `key`."""
        response, answer = self.send(f"{self.url}/{path}", body), None
        with suppress(ValueError):
            answer = response.json() if response.is_success else None
        rows = answer.get(key) if isinstance(answer, dict) else None
        if (
            answer
            and rows
            and isinstance(rows, list)
            and all(isinstance(row, dict) for row in rows)
        ):
            return dict(answer)
        hint = f"; the key is read from {KEY}" if response.status_code in (401, 403) else ""
        text = self.without_key(response.text)
        error = Refused if response.status_code in (400, 413, 422) else UserError
        raise error(f"{self.url} answered {response.status_code}: {text:.300}{hint}")

    def send(self, url: str, body: Row | None) -> httpx.Response:
        """Work is tried again while a server is busy or restarts. A first look is not."""
        try:
            for pause in self.pauses if body else ():
                with suppress(*_BROKEN):
                    response = self._client.post(url, json=body)
                    if response.status_code not in _BUSY:
                        return response
                    pause = max(pause, _asked_pause(response))
                if self.given_up.wait(pause):
                    raise UserError(f"gave up on {self.url}")
            return self._client.request("POST" if body else "GET", url, json=body)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            cause = one_line(Exception(self.without_key(str(error)))) or type(error).__name__
            raise UserError(f"cannot use the server {self.url}: {cause}") from None

    def without_key(self, text: str) -> str:
        """Servers quote a key that they refuse. A short one, such as `x`, is no secret."""
        for spelling in (self._key, self._key.replace("/", "\\/"), json.dumps(self._key)[1:-1]):
            text = text.replace(spelling, "[key]") if len(self._key) >= _SHORTEST_SECRET else text
        return text

    def close(self) -> None:
        self._client.close()


def api_root(url: str) -> str:
    """`http://host:8000`, with or without `/v1` and `/chat/completions`, ends in its version."""
    url = url.rstrip("/").removesuffix("/chat/completions")
    return url if re.search(r"/v[0-9]", urlsplit(url).path) else f"{url}/v1"


def _asked_pause(response: httpx.Response) -> float:
    seconds = response.headers.get("Retry-After", "")
    return min(float(seconds), _LONGEST_PAUSE) if re.fullmatch(r"[0-9]+\.?[0-9]*", seconds) else 0
