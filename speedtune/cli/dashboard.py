from socketserver import ThreadingMixIn
from typing import Annotated, Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

from typer import Option

from speedtune.cli import flags
from speedtune.errors import InputError, SpeedtuneError

_HOST = "127.0.0.1"
"""The dashboard has no authentication and can delete studies, so it is never offered to the network."""


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, *arguments: Any) -> None:
        pass


def _with_bodies(app: Any) -> Any:
    """Wrap a WSGI app to send `{}` for a 204, which optuna-dashboard 0.21's page would fail to parse as JSON."""

    def answer(environment: dict[str, Any], start: Any) -> Any:
        is_empty = False

        def begin(status: str, headers: list[tuple[str, str]], *rest: Any) -> Any:
            nonlocal is_empty
            is_empty = status.startswith("204")
            return (
                start("200 OK", [("Content-Type", "application/json")]) if is_empty else start(status, headers, *rest)
            )

        body = app(environment, begin)
        return [b"{}"] if is_empty else body

    return answer


def dashboard(
    storage: flags.Storage = None,
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8080,
) -> None:
    """Browse every trial in optuna-dashboard, on 127.0.0.1."""
    import optuna_dashboard

    from speedtune.store.database import Store

    store = Store(storage)
    if not store.has_studies():
        raise InputError(f"There are no studies in {store.name}. Run `speedtune optimize` first.")
    with store.studies(create=False) as studies:
        try:
            server = make_server(_HOST, port, _with_bodies(optuna_dashboard.wsgi(studies)), _Server, _QuietHandler)
        except OSError as error:
            raise SpeedtuneError(
                f"Cannot listen on port {port}: {error.strerror}. Choose another with --port."
            ) from None
        with server:
            print(f"Dashboard at http://{_HOST}:{server.server_port}/ (Ctrl-C stops it)", flush=True)
            server.serve_forever()
