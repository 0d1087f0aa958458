"""What the three commands share: the target, and prompts for it."""

import hashlib
from argparse import Namespace
from typing import Any, NamedTuple

from mxfour._loading import from_source, with_adapter
from mxfour._ranks import own_device
from mxfour.chat._prompts import Prompter
from mxfour.data._records import read_prompts, template_options
from mxfour.generation._answers import Answerer, Prompts, encode
from mxfour.generation._engine import unwrapped
from mxfour.generation._request import Request
from mxfour.models._folder import ADAPTER_WEIGHTS
from mxfour.models._origin import origin_of
from mxfour.models._source import Source
from mxfour.models._tokenizer import load_tokenizer


class Asked(NamedTuple):
    prompts: Prompts
    digest: str  # which, unlike their tokens, does not change with the date
    tokenizer: Any

    @classmethod
    def of(cls, source: Source, arguments: Namespace) -> "Asked":
        tokenizer = load_tokenizer(source.folder, source.adapter)
        options = template_options(arguments.reasoning_effort, arguments.chat_template_kwargs)
        how = arguments.system, arguments.raw, options
        records = read_prompts(arguments.prompts, arguments.ignore_fields)
        digest = hashlib.sha256(ascii((how, [each.content for each in records])).encode())
        return cls(encode(Prompter(tokenizer, *how), records), digest.hexdigest(), tokenizer)

    def requests(self, model: Any, arguments: Namespace, replies: int = 1) -> list[Request]:
        """All the prompts in turn, so many times."""
        sampling = arguments.temperature, arguments.top_k, arguments.top_p, arguments.seed
        answerer = Answerer(model, self.tokenizer, arguments.max_new_tokens, *sampling)
        return answerer.requests([*self.prompts.items()] * replies)


def load_target(source: Source, arguments: Namespace) -> tuple[Any, str]:
    """With its adapter, and the identity of both."""
    device, home = own_device(arguments.device), arguments.experts_device
    model = from_source(source, device, quantize=arguments.quantize, experts_device=home)
    identity = origin_of(model).identity
    if source.adapter is not None:
        with (source.adapter / ADAPTER_WEIGHTS).open("rb") as file:
            identity += " " + hashlib.file_digest(file, "sha256").hexdigest()
    return unwrapped(with_adapter(model, source, arguments.any_base)), identity
