"""Start Streamlit with settings that keep the dashboard private and quiet."""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Sequence
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from compile_budget.errors import UsageError
from compile_budget.log.folders import require_a_log

HOST = "127.0.0.1"


def serve(folders: Sequence[Path], port: int) -> None:
    """Replace this process with a server of the dashboard for the logs in `folders`.

    It listens on the loopback address only.
    """
    if find_spec("streamlit") is None:
        raise UsageError(
            "The dashboard needs Streamlit 1.69, and so Python 3.11 or later. Open the log from "
            "there, or use compile-budget report."
        )
    require_a_log(folders[0], may_be_missing=True)  # Training may be about to create it.
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise UsageError(
            f"Cannot use port {port}: {error.strerror}. Pick another with --port."
        ) from error
    settings = [
        f"--server.address={HOST}",
        f"--server.port={port}",
        f"--server.allowedHosts={HOST}",
        "--server.allowedHosts=localhost",
        "--server.showEmailPrompt=false",
        "--server.fileWatcherType=none",
        "--browser.gatherUsageStats=false",
        "--client.toolbarMode=minimal",
        "--client.showErrorLinks=false",
        "--runner.magicEnabled=false",
        "--theme.light.primaryColor=#0f6cb0",
        "--theme.dark.primaryColor=#4aa3e8",
        "--theme.codeFontSize=0.85rem",
        "--theme.baseFontSize=15",
        "--theme.metricValueFontSize=1.6rem",
        *(f"--theme.headingFontSizes={size}rem" for size in (1.8, 1.5, 1.2)),
    ]
    app = str(files("compile_budget.dashboard") / "app.py")
    command = [
        sys.executable,
        "-m",
        "compile_budget.dashboard.server",
        "run",
        *settings,
        app,
        "--",
        *(str(folder.absolute()) for folder in folders),
    ]
    os.execv(sys.executable, command)
