"""A back end for torch.compile that lets gradients travel during backward."""

import functools
from collections.abc import Callable
from typing import Any

import torch

_Backend = Callable[..., Any]


def compile_backend(backend: str | _Backend = "inductor", bucket_bytes: int = 25 << 20) -> _Backend:
    """For `torch.compile(model, backend=hvd.compile_backend())`.

    A compiled backward hands over all its gradients at its end. So this cuts the graph after each
    `bucket_bytes` of parameters, as torch does for DDP, and gives the pieces to `backend`.
    """
    # Imported here, since they take a second or two.
    from torch._dynamo import lookup_backend
    from torch._dynamo.backends.distributed import DDPOptimizer
    from torch._inductor import list_mode_options

    if bucket_bytes < 1:
        raise ValueError("bucket_bytes must be at least 1")
    compile_piece = lookup_backend(backend)

    def halay(graph: torch.fx.GraphModule, inputs: list[Any], **settings: Any) -> Any:
        if backend == "inductor":
            of_mode = list_mode_options(settings.get("mode", "default"))
            settings = {"config_patches": of_mode | settings.get("options", {})}
        configured = functools.partial(compile_piece, **settings)
        # torch runs each piece once on fake tensors, where AOTAutograd alone fails on ordered ops.
        namespaces = {getattr(node.target, "namespace", None) for node in graph.graph.nodes}
        if backend != "inductor" and "halay" in namespaces:
            return configured(graph, inputs)
        splitter = DDPOptimizer(bucket_bytes, configured, min(bucket_bytes, 1 << 20))
        return splitter.compile_fn(graph, inputs)

    return halay
