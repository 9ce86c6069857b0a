"""FFmpeg filters applied to decoded frames."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, groupby

import av
from av.filter import Graph

# Camcorders flag progressive frames as interlaced too (PsF); `idet` clears the flag on those.
_DEINTERLACE = ("idet", "bwdif=mode=send_frame:deint=interlaced")


def build_graph(template: av.VideoFrame, *filters: str) -> Graph:
    """Return a chain of `filters`, each `name` or `name=options`, for frames like `template`."""
    graph = Graph()
    graph.threads = 1
    source = graph.add_buffer(template, time_base=template.time_base or Fraction(1))
    nodes = [graph.add(*description.split("=", 1)) for description in filters]
    graph.link_nodes(source, *nodes, graph.add("buffersink")).configure()
    return graph


def deinterlace_frames(frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Yield one progressive frame for each of `frames`, at the time of its first field."""
    for _, group in groupby(frames, lambda frame: (frame.width, frame.height, frame.format.name)):
        graph = None
        for frame in chain(group, [None]):  # None flushes the graph
            if graph is None and frame is not None and frame.interlaced_frame:
                graph = build_graph(frame, *_DEINTERLACE)
            if graph is not None:
                graph.vpush(frame)
                with suppress(av.BlockingIOError, av.EOFError):
                    while True:
                        yield graph.vpull()
            elif frame is not None:
                yield frame
