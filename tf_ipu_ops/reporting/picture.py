"""Renders a Graphviz graph without the `dot` program, which pip cannot install."""

from __future__ import annotations

from typing import Any

import graphviz


class Picture(graphviz.Digraph):
    """A Digraph that is piped, and shown in a notebook, through the Graphviz in pygraphviz's wheel."""

    def pipe(self, format: str | None = None, *args: Any, encoding: str | None = None, **kwargs: Any) -> Any:
        if args or kwargs:  # These are options of the program.
            return super().pipe(format, *args, encoding=encoding, **kwargs)
        try:
            import pygraphviz
        except ImportError as error:  # It has no wheel before Python 3.10, and slim images lack GLib and X11 for it.
            try:
                return super().pipe(format, encoding=encoding)
            except graphviz.ExecutableNotFound:
                raise OSError(
                    f"Pictures need pygraphviz, which did not load ({error}), or Graphviz's `dot` program "
                    "(apt install graphviz). A .dot file needs neither."
                ) from None
        data = pygraphviz.AGraph(string=self.source).draw(format=format or self.format, prog=self.engine)
        return data.decode(encoding) if encoding else data
