"""Turns the many exceptions of the loaders, and of the model hub, into one line."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError

from featcache.errors import FeatcacheError

OFFLINE_ADVICE = "To work offline, make a local folder of it, as docs/encoders.md shows."


@contextmanager
def explained(name: str) -> Iterator[None]:
    """open_clip logs the cause that it swallows, so its log is listened to."""
    logged: list[str] = []
    listener = logging.Handler(logging.WARNING)
    listener.emit = lambda record: logged.append(record.getMessage())  # type: ignore[method-assign]
    logging.getLogger("open_clip").addHandler(listener)
    try:
        yield
    except FeatcacheError:
        raise
    except Exception as error:
        raise FeatcacheError(f"Cannot load the encoder {name}: {_cause(error, logged)}") from None
    finally:
        logging.getLogger("open_clip").removeHandler(listener)


def statuses_behind(error: BaseException) -> list[int]:
    """The HTTP statuses of an error, and of those that led to it."""
    return [e.response.status_code for e in _chain(error) if isinstance(e, HfHubHTTPError)]


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while earlier := chain[-1].__cause__ or chain[-1].__context__:
        chain.append(earlier)
    return chain


def _cause(error: BaseException, logged: list[str]) -> str:
    chain, statuses = _chain(error), statuses_behind(error)
    if any(isinstance(e, GatedRepoError) for e in chain) or 403 in statuses:
        return f"it is gated or blocked. Accept its terms and run `hf auth login`. {OFFLINE_ADVICE}"
    if {401, 404} & set(statuses):
        return f"the hub lacks it, or one of its files. Check the spelling. {OFFLINE_ADVICE}"
    if any(isinstance(e, LocalEntryNotFoundError | ConnectionError) for e in chain):
        return f"it is not downloaded yet, and the network cannot be reached. {OFFLINE_ADVICE}"
    return " ".join(" ".join([*logged[:1], str(error)]).split())[:400]
