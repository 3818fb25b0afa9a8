"""Providers' names, as litellm spells them, and the prefixes that they put on a model's name."""

from typing import Final

CATALOGUE_IDS: Final = {
    "gemini": "google",
    "vertex_ai": "google",
    "vertex_ai_beta": "google",
    "bedrock": "aws",
    "bedrock_converse": "aws",
    "azure": "azure",
    "azure_ai": "azure",
    "azure_text": "azure",
    "openai": "openai",
    "text-completion-openai": "openai",
    "cohere": "cohere",
    "cohere_chat": "cohere",
    "mistral": "mistral",
    "codestral": "mistral",
    "fireworks_ai": "fireworks",
    "github_copilot": "github-copilot",
    "moonshot": "moonshotai",
    "together_ai": "together",
    "voyage": "voyageai",
    "xai": "x-ai",
}
"""What genai-prices calls a provider. The first name for each is the usual one."""

OLLAMA: Final = ("ollama", "ollama_chat")

_PREFIXES: Final = {
    *CATALOGUE_IDS,
    *OLLAMA,
    *("anthropic", "baseten", "cerebras", "cloudflare", "databricks", "deepinfra", "deepseek"),
    *("groq", "hosted_vllm", "huggingface", "litellm_proxy", "lm_studio", "minimax", "nebius"),
    *("novita", "nvidia_nim", "openai_like", "openrouter", "ovhcloud", "perplexity", "replicate"),
    *("sagemaker", "sambanova", "vercel_ai_gateway", "watsonx", "zai"),
}


def prefix_of(model: str) -> str:
    """The provider that the name starts with, or ""."""
    prefix, slash, _ = model.partition("/")
    return prefix if slash and prefix in _PREFIXES else ""


def bare_name(model: str) -> str:
    """The name without its provider's prefix or Google's "models/"."""
    if "/" not in model:
        return model
    return model.removeprefix(f"{prefix_of(model)}/").removeprefix("models/")


def spellings(provider: str, model: str) -> list[str]:
    """The names under which a provider may list the model, the most exact first.

    A prefix may be part of the name (OpenRouter's "openai/o3"), and a path may lead up to it
    (a Bedrock ARN, a Vertex resource name).
    """
    own = model.removeprefix(f"{provider}/")
    return list(dict.fromkeys((own, model, bare_name(own), own.rpartition("/")[2])))


def usual_name(catalogue_id: str) -> str:
    return next((name for name, id_ in CATALOGUE_IDS.items() if id_ == catalogue_id), catalogue_id)
