"""A scheduler on a fake model and a fake clock."""

from collections import defaultdict
from unittest.mock import patch

import numpy as np

from engine.placement.plan import Plan, ThreadPlan
from engine.runtime import prefix_cache
from engine.runtime.disk_cache import DiskCache, open_folder
from engine.runtime.prefix_cache import PrefixCache
from engine.runtime.requests import Request, Sampled, Sampling
from engine.runtime.sampler import Sampler
from engine.runtime.scheduler import Scheduler
from tests.runtime.fake_runner import VOCABULARY, FakeRunner, logits_after

GREEDY = Sampling(temperature=0)


class Harness:
    def __init__(self, context=1024, ram_pages=0, slack_pages=0, disk=None, runner=None, **limits):
        self.plan = Plan(context, ThreadPlan(1), **limits)
        self.runner = FakeRunner(self.plan, **runner or {})
        ram = ram_pages * FakeRunner.page_bytes
        with patch.object(prefix_cache, "SLACK_BYTES", slack_pages * FakeRunner.page_bytes):
            self.cache = PrefixCache(self.runner, self.plan.kv_pages, ram, disk)
        self.scheduler = Scheduler(self.runner, self.plan, self.cache, lambda: self.runner.now)
        self.requests = []
        self.events = defaultdict(list)

    def add(self, request):
        self.scheduler.add(len(self.requests), request)
        self.requests.append(request)
        return len(self.requests) - 1

    def turn(self):
        for key, event in self.scheduler.step():
            self.events[key].append(event)

    def run(self, steps=20_000):
        """Until the model has run that many steps, or nothing is left."""
        end = len(self.runner.steps) + steps
        while self.scheduler.busy and len(self.runner.steps) < end:
            self.turn()

    def reply(self, key):
        return tuple(event.token for event in self.events[key] if isinstance(event, Sampled))

    def check_replies(self):
        for key, request in enumerate(self.requests):
            assert self.reply(key) == alone(request, self.plan.context)[0]

    def prompt_cost(self, prompt, max_tokens=1, **options):
        """Run a request alone, and return how many of its prompt's tokens were processed."""
        before = self.runner.processed
        key = self.add(Request(prompt, GREEDY, max_tokens, **options))
        self.run()
        assert self.reply(key) == alone(self.requests[key], self.plan.context)[0]
        cost = self.runner.processed - before - (max_tokens - 1)
        assert self.events[key][0].cached == len(prompt) - cost
        return cost


def disk_in(folder, identity=b"model", most_bytes=1 << 30):
    return DiskCache(open_folder(folder), identity, FakeRunner.page_bytes, most_bytes)


def alone(request, context):
    """The reply with no pages, batches or cache."""
    sampler, reply = Sampler(request.sampling, request.prompt), ()
    while len(reply) != request.max_tokens:
        if len(request.prompt + reply) == context:
            return reply, "context"
        reply += (sampler.sample(logits_after(request.prompt + reply)),)
        if reply[-1] in request.end_tokens:
            return reply, "end"
    return reply, "max_tokens"


def text(seed, length):
    """Seeds below VOCABULARY begin with different tokens."""
    rest = np.random.default_rng(seed).integers(VOCABULARY, size=length).tolist()
    return (seed % VOCABULARY, *rest)[:length]
