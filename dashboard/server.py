"""Load the pages and the log, then become Streamlit, so that the first visit is quick too.

The arguments are Streamlit's, and those after `--` are the log's folders.
"""

import gc
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    from .navigation import warm_up

    warm_up([*map(Path, sys.argv[sys.argv.index("--") + 1 :])])
    gc.freeze()  # Streamlit collects garbage after every click, and need not walk all this.
    runpy.run_module("streamlit", run_name="__main__")
