"""`python -m langgraph_nappai.cli` is the same as `nappai`."""

from __future__ import annotations

from langgraph_nappai.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
