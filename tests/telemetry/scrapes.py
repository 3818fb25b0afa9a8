"""Makes calls, and reads metrics as Prometheus would."""

from prometheus_client import REGISTRY, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from resilience import Usage, report_usage

MESSAGES = [{"role": "user", "content": "Hello"}]


def chat(client, model="gpt-4o", **options):
    return client.chat.completions.create(model=model, messages=MESSAGES, **options)


def caller(stack, **usage):
    """A function that stands for a provider, for tests that make many calls."""
    used = Usage(**(usage or {"input_tokens": 10, "output_tokens": 5}))

    @stack(estimate=used)
    def ask(model="gpt-4o"):
        report_usage(used)

    return ask


class Scrape:
    def __init__(self, namespace, registry=REGISTRY, text=None):
        self.text = generate_latest(registry).decode() if text is None else text
        everything = [s for f in text_string_to_metric_families(self.text) for s in f.samples]
        series = [(each.name, *sorted(each.labels.items())) for each in everything]
        assert len(series) == len(set(series)), "a series appears twice"
        self.samples = [each for each in everything if each.labels.get("namespace") == namespace]

    def series(self, name, **labels):
        wanted = f"resilience_{name}"
        return [s for s in self.samples if s.name == wanted and labels.items() <= s.labels.items()]

    def total(self, name, **labels):
        return sum(each.value for each in self.series(name, **labels))

    def one(self, name, **labels):
        (sample,) = self.series(name, **labels)
        return sample.value

    def values_of(self, label):
        return {each.labels[label] for each in self.samples if label in each.labels}
