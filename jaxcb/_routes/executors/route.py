"""The route through an executor. The handler passes the whole batch; each worker's plan loops."""

from __future__ import annotations

import math
import uuid
from typing import Any

import numpy as np

from jaxcb import _core
from jaxcb._model.functions import PythonFunction
from jaxcb._routes import python, wrappers
from jaxcb._routes.executors.batch import Batch
from jaxcb._routes.executors.pools import ExecutorSource
from jaxcb._routes.executors.tasks import Buffers, Extent, Job, Runner
from jaxcb._routes.progress import Progress
from jaxcb._routes.route import CallSite, Route
from jaxcb.host.library import Library


def executor_route(site: CallSite, source: ExecutorSource) -> Route:
    call, callee = site.call, site.call.callee
    is_numpy = site.platform == "cpu" and callee.arrays in ("auto", "numpy")
    if not (is_numpy and isinstance(callee.function, PythonFunction)):
        raise TypeError(
            f"{call}: it inherits an executor, which runs only Python functions of NumPy arrays. "
            "Declare this one with executor=None."
        )
    progress = Progress(str(call)) if callee.progress else None
    delegated, name, rank = call.for_worker(), uuid.uuid4(), call.loop_rank(site.batch_rank)
    batches = [batch[rank:] for batch in site.batches]
    runner = Runner(delegated, batches, site.shared, fills_pool=site.fills_pool)
    ports = (*site.as_seen.operands, *site.as_seen.results)

    def run_batch() -> object:
        device_id, batch_shape = _core.current_run()[1], _core.current_position()[1]
        shapes = map(_core.port_shape, range(len(ports)))
        job = Job(
            call=delegated,
            extents=tuple(
                Extent(
                    shape[:rank] or (1,),
                    shape[rank:],
                    math.prod(shape[rank:]) * port.dtype.itemsize,
                )
                for shape, port in zip(shapes, ports, strict=True)
            ),
            loop_rank=rank,
            batch_shape=batch_shape,
            device_id=device_id,
            is_debugging=_core.is_debugging(),
            errstate=_errstate(),
            request=site.owner.request,
        )
        addresses = list(map(_core.port_address, range(len(ports))))
        Batch(site, source, Buffers(job, runner, addresses, (name, device_id)), progress).run()
        return wrappers.SETTLED

    return python.route_to(
        site, wrappers.Wrapped(PythonFunction(run_batch)), None, Library(), progress
    )


def _errstate() -> dict[str, Any]:
    state: dict[str, Any] = dict(np.geterr())
    return state | {"call": np.geterrcall()} if {"call", "log"} & {*state.values()} else state
