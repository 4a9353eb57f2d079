"""Where the questions go: the server that the user names, or a model run here."""

import os
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import urlsplit

from featcache.errors import FeatcacheError, name_some

if TYPE_CHECKING:
    import torch

KEY_VARIABLE = "FEATCACHE_LLM_KEY"
RETRIES = 3
LOCAL_TOKENS = 48
SERVER_TOKENS = 1024  # room for a model that reasons before it answers
REASONING_TOKENS = 16_384  # `max_completion_tokens` counts the hidden reasoning too
RETRY_TEMPERATURE = 0.7

Chat = list[dict[str, str]]


class Backend(Protocol):
    name: str

    def answer(self, chat: Chat, attempt: int) -> str:
        """The first attempt is greedy, and later ones are sampled."""


def open_backend(llm: str, model: str | None, timeout: float, device: "torch.device") -> Backend:
    if "://" in llm:
        return Server(llm, model, timeout)
    return LocalModel(llm, device)


class Server:
    def __init__(self, url: str, model: str | None, timeout: float) -> None:
        try:
            import openai
        except ImportError:
            raise FeatcacheError(
                'A server needs the llm extra: pip install ".[llm]" in a clone, or pip install openai.'
            ) from None
        parts = urlsplit(url)
        if (
            parts.scheme not in ("http", "https")
            or not parts.hostname
            or parts.username
            or parts.query
        ):
            raise FeatcacheError(
                f"`llm` takes a plain http(s) address. Put a key in ${KEY_VARIABLE}."
            )
        # OpenAI's own variables are for OpenAI, never for whichever server is named.
        is_openai = parts.hostname == "api.openai.com"
        self._key = (
            os.environ.get(KEY_VARIABLE) or (is_openai and os.environ.get("OPENAI_API_KEY")) or ""
        )
        withheld: Any = dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.Omit())
        on_loopback = parts.hostname in ("localhost", "127.0.0.1", "::1")
        self._url = url.rstrip("/") + "/v1" * (not parts.path.strip("/"))
        self._client = openai.OpenAI(
            base_url=self._url,
            api_key=self._key.strip() or "none",
            timeout=timeout,
            max_retries=RETRIES,  # the client waits as long as a rate limit asks
            default_headers=None if is_openai else withheld,
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False, trust_env=not on_loopback
            ),
        )
        self._errors = openai
        self._rejected: set[str] = set()
        self.name = model or self._only_model()

    def answer(self, chat: Chat, attempt: int) -> str:
        messages: Any = chat
        wanted: dict[str, Any] = {
            "max_tokens": SERVER_TOKENS,
            "temperature": RETRY_TEMPERATURE if attempt else 0,
            "seed": attempt,
        }
        if "max_tokens" in self._rejected:
            wanted["max_completion_tokens"] = REASONING_TOKENS
        settings = {name: value for name, value in wanted.items() if name not in self._rejected}
        try:
            reply = self._client.chat.completions.create(
                model=self.name, messages=messages, **settings
            )
            return (reply.choices[0].message.content or "") if reply.choices else ""
        except self._errors.BadRequestError as error:
            # OpenAI's reasoning models reject two of these, while other servers know no others.
            complaint = error.param or str(error.body)
            if not (named := [name for name in settings if name in complaint]):
                raise self._explained(error) from None
            self._rejected.update(named)
            return self.answer(chat, attempt)
        except (self._errors.OpenAIError, AttributeError, ValueError) as error:
            raise self._explained(error) from None

    def _only_model(self) -> str:
        try:
            names = [model.id for model in self._client.models.list()]
        except (self._errors.OpenAIError, AttributeError, ValueError, TypeError) as error:
            raise self._explained(error) from None
        if len(names) != 1:
            raise FeatcacheError(
                f"Name one of {self._url}'s models with `llm_model`: {name_some(names)}."
            )
        return str(names[0])

    def _explained(self, error: Exception) -> FeatcacheError:
        errors = self._errors
        if isinstance(error, errors.APITimeoutError):
            cause = f"did not answer in time, in {RETRIES + 1} tries. Raise `timeout`"
        elif isinstance(error, errors.APIConnectionError):
            cause = "cannot be reached. Check that the server is running"
        elif isinstance(error, errors.RateLimitError):
            cause = f"still limits the rate after {RETRIES + 1} tries. Try later"
        elif isinstance(error, errors.AuthenticationError | errors.PermissionDeniedError):
            cause = f"refused the key. Put the right one in ${KEY_VARIABLE}"
        elif isinstance(error, errors.APIStatusError):
            said = str(error.body or "")
            said = said.replace(self._key.strip(), "[key]") if self._key.strip() else said
            cause = f"answered with status {error.status_code} ({' '.join(said.split())[:200]})"
        else:
            cause = "does not answer as an OpenAI-compatible server does"
        return FeatcacheError(f"{self._url} {cause}.")


class LocalModel:
    def __init__(self, name: str, device: "torch.device") -> None:
        self._source, self._device = name, device
        self._loaded: tuple[Any, Any] | None = None
        self.name = os.path.basename(os.path.abspath(name)) if os.path.isdir(name) else name

    def answer(self, chat: Chat, attempt: int) -> str:
        import torch

        tokenizer, model = self._loaded = self._loaded or self._load()
        inputs = tokenizer.apply_chat_template(
            chat,
            add_generation_prompt=True,
            return_tensors="pt",
            return_dict=True,
            enable_thinking=False,
        ).to(self._device)
        sampling = (
            {"do_sample": True, "temperature": RETRY_TEMPERATURE}
            if attempt
            else {"do_sample": False}
        )
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            torch.manual_seed(attempt)
            output = model.generate(**inputs, max_new_tokens=LOCAL_TOKENS, **sampling)
        return str(
            tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        )

    def _load(self) -> tuple[Any, Any]:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        dtype = "float32" if self._device.type == "cpu" else "auto"
        try:
            tokenizer = AutoTokenizer.from_pretrained(self._source, trust_remote_code=False)
            model = AutoModelForCausalLM.from_pretrained(
                self._source, dtype=dtype, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise FeatcacheError(
                f"Cannot load the language model {self._source}: {str(error).splitlines()[0]} "
                "A server's address begins with http:// or https://."
            ) from None
        if not tokenizer.chat_template:
            raise FeatcacheError(
                f"{self._source} has no chat template. Use an instruction-tuned model."
            )
        return tokenizer, model.to(self._device).eval()
