"""The recorded exchanges, each as JSON and as the objects that its real SDK makes of it."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import unquote, urlsplit

import anthropic
import openai

from budgets.prices import Prices, provider_at
from resilience.clients.formats.anthropic_messages import MESSAGES
from resilience.clients.formats.bedrock_converse import CONVERSE
from resilience.clients.formats.embeddings import EMBEDDINGS
from resilience.clients.formats.gemini import GEMINI
from resilience.clients.formats.openai_chat import CHAT
from resilience.clients.formats.openai_responses import RESPONSES
from resilience.testing import Reply
from tests.shared import recordings

NOW = datetime(2027, 1, 2, tzinfo=UTC).timestamp()
FORMATS = {
    "anthropic": MESSAGES,
    "bedrock": CONVERSE,
    "gemini": GEMINI,
    "openai-chat": CHAT,
    "openai-compatible": CHAT,
    "openai-embeddings": EMBEDDINGS,
    "openai-responses": RESPONSES,
}
PRICES = Prices()


@dataclass
class Exchange:
    api: str
    url: str
    request: dict
    status: int
    content_type: str
    response: dict | str

    @property
    def format(self):
        return FORMATS[self.api]

    @property
    def provider(self):
        return provider_at(self.url)

    @property
    def model(self):
        path = urlsplit(self.url).path.split("/")
        in_url = unquote(path[-2]) if self.api == "bedrock" else path[-1].partition(":")[0]
        return self.request.get("model", in_url)

    @property
    def streamed(self):
        return self.content_type.startswith("text/event-stream")

    def as_json(self):
        """The reply, or a list of its events."""
        if not self.streamed:
            return json.loads(self.response) if isinstance(self.response, str) else self.response
        lines = (line[5:] for line in self.response.splitlines() if line.startswith("data:"))
        return [json.loads(line) for line in lines if line.strip() != "[DONE]"]

    def as_objects(self, fake, client):
        fake.always(Reply(body=self.response, content_type=self.content_type))
        reply = self._call(client)
        if not self.streamed:
            return reply
        events = []
        try:
            events.extend(reply)
        except (openai.APIError, anthropic.APIError) as error:
            events.append({"error": error.body})
        return events

    def _call(self, client):
        asked = {"model": "m", "stream": self.streamed}
        match self.api:
            case "anthropic":
                return client.beta.messages.create(**asked, messages=[], max_tokens=1)
            case "bedrock":
                return client.converse(modelId="m")
            case "gemini":
                models = client.models
                call = models.generate_content_stream if self.streamed else models.generate_content
                return call(model="m", contents="hi")
            case "openai-embeddings":
                return client.embeddings.create(model="m", input="hi")
            case "openai-responses":
                return client.responses.create(**asked)
        return client.chat.completions.create(**asked, messages=[])

    def read(self, reply):
        if not self.streamed:
            return self.format.read(reply)
        reader = self.format.reader(self.request)
        for event in reply:
            reader.feed(event)
        return reader

    def hold_and_cost(self, allowance=0, uncapped=None):
        """In attodollars, or None if unpriced. Output with no cap is held at `uncapped` tokens,
        else at its real length."""
        reading = self.read(self.as_json())
        asked = PRICES.rates(self.provider, self.model, NOW)
        if asked is None or reading.usage is None:
            return None
        demand = self.demand()
        demand.most.input_tokens += allowance * demand.open_ended
        inputs, each_output = asked.ceiling(demand.most)
        outputs = (uncapped or reading.usage.output_tokens) if demand.cap is None else demand.cap
        served = PRICES.rates(self.provider, self.model, NOW, reading.model)
        return inputs + each_output * outputs * demand.choices, sum(served.cost(reading.usage))

    def demand(self):
        return self.format.demand(self.request, self.provider, self.model)


def answered(api):
    return [Exchange(**each) for each in recordings(api) if each["status"] == 200]


def client_for(api, fake):
    makers = {"anthropic": fake.anthropic, "bedrock": fake.bedrock, "gemini": fake.google}
    return makers.get(api, fake.openai)()
