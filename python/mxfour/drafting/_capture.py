"""`mxfour draft capture`."""

import shutil
from argparse import Namespace
from pathlib import Path

import torch

from mxfour.drafting._store import Header, Text, Writer
from mxfour.drafting._target import Asked, load_target
from mxfour.generation._engine import Engine
from mxfour.models._source import open_source
from mxfour.models._taps import Tapper
from mxfour.models._view import View
from mxfour.models.drafters.fresh import usual_taps
from mxfour.models.drafters.loading import Stored
from mxfour.train._report import say

_PART_TOKENS = 2**18
_PART_BYTES = 2**28


def run(arguments: Namespace) -> None:
    writer = Writer(Path(arguments.out).expanduser())
    layout = None if arguments.drafter is None else Stored(arguments.drafter).layout
    with writer.locked():
        with open_source(arguments.model, arguments.revision, arguments.adapter) as source:
            asked = Asked.of(source, arguments)
            model, identity = load_target(source, arguments)
        if layout:
            layout.check(model.config)
        taps = [*(layout.taps if layout else usual_taps(model.config.num_hidden_layers))]
        requests = asked.requests(model, arguments, arguments.replies)
        engine = Engine(model, sequences=arguments.batch_size)
        tapper = Tapper(View(model), taps) if arguments.states else None
        sampling = requests[0].temperature, requests[0].top_k, requests[0].top_p
        contents = identity, asked.digest, len(requests), taps if tapper else None
        first = writer.begin(Header(*contents, *sampling, arguments.max_new_tokens, arguments.seed))

        token_bytes = 2 * model.config.hidden_size * (len(taps) + 1) if tapper else 4
        most = token_bytes * sum(len(r.token_ids) + r.max_new_tokens for r in requests[first:])
        say(
            f"{len(requests) - first:,} of {len(requests):,} replies to go, in at most "
            f"{most / 1e9:,.2f} GB of the {shutil.disk_usage(writer.path).free / 1e9:,.0f} free"
        )
        texts, tokens = list[Text](), 0
        for index, done in enumerate(engine.stream(requests[first:]), first):
            prompt, seed = requests[index].token_ids, requests[index].seed or 0
            texts.append(
                Text([*prompt, *done.tokens], index % len(asked.prompts), len(prompt), seed)
            )
            tokens += len(texts[-1].tokens)
            if tokens < min(_PART_TOKENS, _PART_BYTES // token_bytes) and index + 1 < len(requests):
                continue
            with torch.no_grad():
                writer.add(texts, tapper([text.tokens for text in texts]) if tapper else ())
            say(f"Saved {index + 1:,} of {len(requests):,} replies in {writer.path}")
            texts, tokens = [], 0
