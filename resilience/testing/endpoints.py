"""Ways to point real SDKs at a fake provider."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anthropic import Anthropic, AsyncAnthropic
    from google.genai import Client
    from openai import AsyncOpenAI, OpenAI

_KEY = "fake-key"
_REGION = "us-east-1"


class Endpoints:
    """URLs, environment variables and clients for the server at `url`.

    Options go to the SDK's constructor, and its own defaults, retries included, are left alone.
    It can be pickled, to reach a provider from another process.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self.openai_url = f"{url}/v1"
        self.anthropic_url = self.gemini_url = self.bedrock_url = url

    def environ(self) -> dict[str, str]:
        """The variables that send the SDKs and litellm here, with dummy keys."""
        return {
            "OPENAI_BASE_URL": self.openai_url,
            "OPENAI_API_BASE": self.openai_url,
            "OPENAI_API_KEY": _KEY,
            "AZURE_OPENAI_ENDPOINT": self.url,
            "AZURE_OPENAI_API_KEY": _KEY,
            "AZURE_API_BASE": self.url,
            "AZURE_API_KEY": _KEY,
            "OPENAI_API_VERSION": "2024-10-21",
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_BASE": self.url,
            "ANTHROPIC_API_KEY": _KEY,
            "ANTHROPIC_BEDROCK_BASE_URL": self.url,
            "ANTHROPIC_VERTEX_BASE_URL": self.url,
            "GOOGLE_GEMINI_BASE_URL": self.url,
            "GOOGLE_VERTEX_BASE_URL": self.url,
            "GEMINI_API_BASE": f"{self.url}/v1beta",
            "GEMINI_API_KEY": _KEY,
            "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": self.url,
            "AWS_BEDROCK_RUNTIME_ENDPOINT": self.url,
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _KEY,
            "AWS_DEFAULT_REGION": _REGION,
            "AWS_REGION": _REGION,
        }

    def openai(self, **options: Any) -> "OpenAI":
        from openai import OpenAI

        return OpenAI(**_keyed(self.openai_url, options))

    def async_openai(self, **options: Any) -> "AsyncOpenAI":
        from openai import AsyncOpenAI

        return AsyncOpenAI(**_keyed(self.openai_url, options))

    def anthropic(self, **options: Any) -> "Anthropic":
        from anthropic import Anthropic

        return Anthropic(**_keyed(self.url, options))

    def async_anthropic(self, **options: Any) -> "AsyncAnthropic":
        from anthropic import AsyncAnthropic

        return AsyncAnthropic(**_keyed(self.url, options))

    def google(self, **http_options: Any) -> "Client":
        """Its async form is `.aio`."""
        from google.genai import Client, types

        options = types.HttpOptions(base_url=self.url, **http_options)
        return Client(vertexai=False, api_key=_KEY, http_options=options)

    def bedrock(self, **config: Any) -> Any:
        """A `bedrock-runtime` client. Options are those of botocore's `Config`."""
        import boto3
        from botocore.config import Config

        return boto3.client(
            "bedrock-runtime",
            endpoint_url=self.url,
            region_name=_REGION,
            aws_access_key_id=_KEY,
            aws_secret_access_key=_KEY,
            config=Config(**config),
        )


def _keyed(url: str, options: dict[str, Any]) -> dict[str, Any]:
    return {"base_url": url, "api_key": _KEY, **options}
