"""The promise of docs/determinism.md, as one trial for any device and model.

The server prints digits that read back as the same float, so equal numbers are equal bits.
"""

import itertools
import json
import random
import re
import signal
from collections import Counter, deque
from contextlib import ExitStack, closing, contextmanager

import tensor_files
from harness import strict_json, wait_until

N_TOKENS = 24  # takes each request into a new page
LONG_TOKENS = 100  # and this into a second, which admission does not leave room for
PAGE_TOKENS = 64
FULL_BATCH = 256
LEAST_PREEMPTIONS = 3
MOST_WAVES = 10
# Random weights seldom repeat their text. Held to a few tokens they do, and lookup then drafts.
FAVOURED = [11, 12, 13]
BIAS = dict.fromkeys(FAVOURED, 40)
PENALTIES = {"repetition_penalty": 1.02, "frequency_penalty": 0.1, "presence_penalty": 0.3}
REQUESTS = {
    "greedy": (120, {"logit_bias": BIAS}),
    "seeded": (250, {"logit_bias": BIAS, "temperature": 0.8, "seed": 7} | PENALTIES),
    "free": (50, {"temperature": 1.3, "top_k": 200, "top_p": 0.9, "min_p": 0.02, "seed": 8}),
}
STRANGERS = [{}, {"temperature": 0.7, "top_p": 0.9}, {"do_sample": True} | PENALTIES]
PLAIN = ["--no-prefix-cache", "--no-speculation"]
ROOMY = ["--kv-tokens", 131072, "--max-batch", FULL_BATCH]
SMALL = ["--kv-tokens", 8192, "--max-batch", 32]


@contextmanager
def paused(server):
    """Requests sent meanwhile overlap, however fast the server is."""
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def write_draft(model, folder):
    """A draft model that is sometimes right: the first layer of the model alone."""
    config = json.loads((model / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
    (folder / "tokenizer.json").symlink_to((model / "tokenizer.json").resolve())
    entries = {
        name: entry
        for path in model.glob("model*.safetensors")
        for name, entry in tensor_files.read(path).items()
        if not re.search(r"\.layers\.[1-9]", name)
    }
    tensor_files.write(folder / "model.safetensors", entries)
    return folder


def list_logprobs(tokens):
    return [token["logprob"] for token in tokens]


class Trial:
    """Holds every copy of REQUESTS, on any server, to the answers of the first."""

    def __init__(self, server, vocabulary):
        self.random = random.Random(0)
        self.vocabulary = vocabulary
        self.salts = map(str, itertools.count())
        self.counts = Counter()
        self.prompts = {
            name: self.draw_prompt(length - 40) + self.random.choices(FAVOURED, k=40)
            for name, (length, _) in REQUESTS.items()
        }
        self.solo = {}
        for name in REQUESTS:
            body = self.make_copy(name, max_new_tokens=LONG_TOKENS, decoder_input_details=True)
            self.solo[name] = server.generate(body["inputs"], **body["parameters"])["details"]
            n_distinct = len(set(list_logprobs(self.solo[name]["tokens"])))
            assert n_distinct > LONG_TOKENS // 2, "the logprobs are too alike to show anything"

    def draw_prompt(self, length):
        return self.random.choices(range(self.vocabulary), k=length)

    def make_copy(self, name, **more):
        common = {"max_new_tokens": N_TOKENS, "ignore_eos": True, "details": True}
        parameters = common | {"top_n_tokens": 2} | REQUESTS[name][1] | more
        return {"inputs": self.prompts[name], "parameters": parameters}

    def make_stranger(self, n_prompt, n_tokens):
        parameters = {"max_new_tokens": n_tokens, "ignore_eos": True, "seed": n_prompt}
        parameters |= self.random.choice(STRANGERS)
        return {"inputs": self.draw_prompt(n_prompt), "parameters": parameters}

    def draw_requests(self, n_copies, n_strangers=0, n_free=1, **more):
        """Pairs of a name and a body, in random order. A stranger has no name."""
        requests = []
        for name in ["greedy", "seeded"] * n_copies + ["free"] * n_free:
            ways = [{}, {"cache_salt": next(self.salts)}, {"decoder_input_details": True}]
            way = self.random.choices(ways, [35, 4, 1])[0]
            requests.append((name, self.make_copy(name, **way, **more)))
        for _ in range(n_strangers):
            lengths = self.random.randint(1, 150), self.random.randint(1, 50)
            requests.append((None, self.make_stranger(*lengths)))
        self.random.shuffle(requests)
        return requests

    def check(self, name, body, connection):
        """Strangers that are still running by now are cancelled."""
        with closing(connection):
            if name is None:
                return
            reply = strict_json(connection.getresponse().read())
        assert "details" in reply, reply
        is_scored = "decoder_input_details" in body["parameters"]
        for key in ["tokens", "top_tokens"] + ["prefill"] * is_scored:
            end = None if key == "prefill" else body["parameters"]["max_new_tokens"]
            pairs = zip(self.solo[name][key][:end], reply["details"][key], strict=True)
            for i, (solo, found) in enumerate(pairs):
                assert solo == found, f"{name}, {reply['usage']}, {key}[{i}]: {solo} != {found}"
        is_hit = reply["usage"]["cached_tokens"] > 0
        assert not (is_hit and "cache_salt" in body["parameters"]), "a hit under a new salt"
        self.counts.update([name, "hits" if is_hit else "misses"])

    def send(self, server, requests):
        return [(name, body, server.send("POST", "/generate", body)) for name, body in requests]

    def run_wave(self, server, width, n_copies, n_strangers=0, n_free=1, **more):
        """Keeps `width` requests open until all are answered."""
        requests = self.draw_requests(n_copies, n_strangers, n_free, **more)
        with paused(server):
            waiting = deque(self.send(server, requests[:width]))
        for request in requests[width:]:
            self.check(*waiting.popleft())
            waiting += self.send(server, [request])
        for sent in waiting:
            self.check(*sent)

    def run_full_batch(self, server, n_copies):
        """Long strangers fill the batch, and the copies queue for the places that some give up."""
        bodies = [self.make_stranger(1 + i % 23, 4000) for i in range(FULL_BATCH)]
        with ExitStack() as stack:
            with paused(server):
                crowd = [
                    stack.enter_context(closing(server.send("POST", "/generate", body)))
                    for body in bodies
                ]
            wait_until(lambda: server.health()["running"] == FULL_BATCH, "the batch to fill")
            waiting = self.send(server, self.draw_requests(n_copies, n_free=8))
            for connection in self.random.sample(crowd, FULL_BATCH // 4):
                connection.close()
            for sent in waiting:
                self.check(*sent)

    def run_speculation(self, server, source):
        """Speculation needs a small batch. No stranger is there, so the drafts are the copies'."""
        self.run_wave(server, 1, 1)
        self.run_wave(server, 3, 3)
        health = server.health()
        assert 0 < health["guesses_kept"] < health["guesses"], f"{source}: {health}"
        self.counts[f"{source} drafts"] += health["guesses"]
        self.counts[f"{source} drafts accepted"] += health["guesses_kept"]

    def run_starved(self, server):
        """Whether a wave preempts depends on its order and its drafts, so it may take several."""
        for _ in range(MOST_WAVES):
            self.run_wave(server, 16, 4, n_free=8, max_new_tokens=LONG_TOKENS)
            self.counts["preemptions"] = server.health()["preemptions"]
            if self.counts["preemptions"] >= LEAST_PREEMPTIONS:
                return
        raise AssertionError(f"the pool was not starved: {self.counts}")

    def check_scores(self, server):
        for name, solo in self.solo.items():
            ids = self.prompts[name] + [token["id"] for token in solo["tokens"]]
            reply = server.generate(ids, max_new_tokens=1, decoder_input_details=True)
            expected = list_logprobs(solo["prefill"] + solo["tokens"])
            assert list_logprobs(reply["details"]["prefill"]) == expected, f"{name}, as a prompt"

    def check_next_turn(self, server):
        """Goes on from the middle of an answer, on a page that generation filled."""
        tokens, n_given = self.solo["greedy"]["tokens"], N_TOKENS // 2
        body = self.make_copy("greedy", max_new_tokens=N_TOKENS - n_given)
        ids = body["inputs"] + [token["id"] for token in tokens[:n_given]]
        reply = server.generate(ids, **body["parameters"])
        assert reply["usage"]["cached_tokens"] == 2 * PAGE_TOKENS, reply["usage"]
        assert reply["details"]["tokens"] == tokens[n_given:N_TOKENS], "the next turn differs"


def run_briefly(serve, model, vocabulary):
    """Batching, chunked prefill, prefix hits, lookup and preemption, in a few dozen requests."""
    with serve(model, *SMALL, *PLAIN) as server:
        trial = Trial(server, vocabulary)
        trial.check_scores(server)
    with serve(model, *SMALL) as server:
        trial.run_speculation(server, "lookup")
        trial.run_wave(server, 16, 4, 4)
    with serve(model, "--kv-tokens", 1024, "--max-batch", 32, "--max-step-tokens", 61) as server:
        trial.run_starved(server)
        server.wait_for_idle()
    assert trial.counts["hits"] > 0, trial.counts


def run(serve, model, scratch):
    """`serve(model, *flags)` starts a server. Returns counts of what happened."""
    vocabulary = json.loads((model / "config.json").read_text())["vocab_size"]
    with serve(model, *SMALL, *PLAIN) as server:
        trial = Trial(server, vocabulary)
        trial.check_scores(server)
        trial.run_wave(server, 32, 28, 8)
        assert trial.counts["hits"] == server.health()["guesses"] == 0, "a feature is not off"

    with serve(model, *ROOMY) as server:
        trial.run_speculation(server, "lookup")
        trial.check_next_turn(server)
        trial.run_full_batch(server, 64)
        for width in trial.random.sample([12, 24, 48, 96, 160, 220, 320], 7):
            trial.run_wave(server, width, width, width // 2, width // 8)
        trial.check_scores(server)
        server.wait_for_idle()

    with serve(model, "--kv-tokens", 1024, "--max-batch", 32, "--max-step-tokens", 61) as server:
        trial.run_starved(server)
        trial.check_scores(server)
        server.wait_for_idle()

    draft = write_draft(model, scratch)
    with serve(model, *SMALL, "--max-step-tokens", 100, "--draft-model", draft) as server:
        trial.run_speculation(server, "draft")
        trial.run_wave(server, 12, 16, 8)
        server.wait_for_idle()

    counts = trial.counts
    assert counts["greedy"] == counts["seeded"] >= 1000, counts
    assert counts["hits"] > 1000 and counts["misses"] > 200, counts
    return dict(counts)
