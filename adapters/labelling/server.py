"""Serves the labelling page, to this computer alone."""

import io
import secrets
from collections.abc import Callable
from urllib.parse import urlsplit

import flask
from pydantic import BaseModel, ValidationError
from waitress.server import BaseWSGIServer, create_server
from werkzeug.wrappers import Response

from adapters.labelling.labeller import Item, Labeller
from featcache import FeatcacheError
from featcache.internal import first_fault, limits

LOOPBACK = "127.0.0.1"
# With any port, since an SSH tunnel may give it another.
OWN_NAMES = (LOOPBACK, "localhost", "::1")
SMALL_SIDE, LARGE_SIDE = 320, 2048
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # patients' images stay out of the browser's files
}


class _Answers(BaseModel):
    labels: dict[int, str | None]
    seen: dict[int, str] = {}


class _Undo(BaseModel):
    change: int


class Server:
    """It listens from the moment that it is made, and answers once `run` is called.

    Attributes:
        address: The page's, with the token that every request needs.
        opening_address: It leads there just once, since other users can read a browser's arguments.
    """

    def __init__(self, labeller: Labeller, port: int = 0) -> None:
        limits.require_whole(0, 65535, port=port)
        labeller.pictures()
        token, ticket = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
        app = _app(labeller, token, [ticket])
        try:
            server = create_server(
                app, host=LOOPBACK, port=port, threads=8, max_request_body_size=2**20
            )
        except OSError as error:
            raise FeatcacheError(f"`port={port}`: {error.strerror}. Choose another.") from None
        assert isinstance(server, BaseWSGIServer)  # it has one address
        self._server, self.port = server, int(server.getsockname()[1])
        self.address = f"http://{LOOPBACK}:{self.port}/{token}/"
        self.opening_address = f"http://{LOOPBACK}:{self.port}/{ticket}/"

    def run(self) -> None:
        """Until Ctrl-C."""
        self._server.run()


def _app(labeller: Labeller, token: str, tickets: list[str]) -> flask.Flask:
    app = flask.Flask(__name__, static_folder="page", static_url_path=f"/{token}")

    @app.before_request
    def admit() -> Response | None:
        request = flask.request
        own_origin = f"http://{request.host}"
        if urlsplit(own_origin).hostname not in OWN_NAMES or request.origin not in (
            None,
            own_origin,
        ):
            flask.abort(403)
        given = request.path.split("/")[1].encode()
        if tickets and secrets.compare_digest(given, tickets[0].encode()):
            tickets.clear()
            return flask.redirect(f"/{token}/")
        if not secrets.compare_digest(given, token.encode()):
            flask.abort(403, "Open the whole address that featcache printed.")
        return None

    @app.after_request
    def with_headers(response: flask.Response) -> flask.Response:
        response.headers.update(HEADERS)
        return response

    @app.errorhandler(FeatcacheError)
    @app.errorhandler(ValidationError)
    def refuse(error: Exception) -> tuple[dict[str, str], int]:
        return {
            "error": first_fault(error) if isinstance(error, ValidationError) else str(error)
        }, 400

    app.register_blueprint(_routes(labeller), url_prefix=f"/{token}")
    return app


def _routes(labeller: Labeller) -> flask.Blueprint:
    routes = flask.Blueprint("labelling", __name__)
    views: dict[str, Callable[[], list[Item]]] = {
        "suggested": labeller.next_images,
        "suspects": labeller.suspects,
        "unfamiliar": labeller.unfamiliar,
    }

    def progress(**more: object) -> dict[str, object]:
        names = {"name": labeller.cache.header.dataset.name, "file": labeller.file.name}
        return {
            "classes": list(labeller.counts().items()),
            "left": labeller.left(),
            **names,
            **more,
        }

    def grid(items: list[Item]) -> dict[str, object]:
        return progress(items=[item._asdict() for item in items])

    @routes.get("/")
    def page() -> Response:
        return flask.current_app.send_static_file("index.html")

    @routes.get(f"/grid/<any({','.join(views)}):view>")
    def grid_of(view: str) -> dict[str, object]:
        return grid(views[view]())

    @routes.get("/grid/like/<int:row>")
    def grid_like(row: int) -> dict[str, object]:
        return grid(labeller.more_like(row))

    @routes.get("/picture/<int:row>/<any(small,large):size>")
    def picture(row: int, size: str) -> Response:
        side, kind = (SMALL_SIDE, "jpeg") if size == "small" else (LARGE_SIDE, "png")
        labeller.picture(row, side).save(data := io.BytesIO(), kind, quality=92, compress_level=1)
        return flask.Response(data.getvalue(), mimetype=f"image/{kind}")

    @routes.get("/accuracy")
    def accuracy() -> dict[str, object]:
        found = labeller.accuracy()
        return {"accuracy": found and found._asdict()}

    @routes.post("/answers")
    def answers() -> dict[str, object]:
        given = _Answers.model_validate(flask.request.get_json())
        return progress(change=labeller.record(given.labels, given.seen))

    @routes.post("/undo")
    def undo() -> dict[str, object]:
        labeller.undo(_Undo.model_validate(flask.request.get_json()).change)
        return progress()

    @routes.post("/save")
    def save() -> dict[str, object]:
        return {"written": [path.name for path in labeller.save()]}

    return routes
