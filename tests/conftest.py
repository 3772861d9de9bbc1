import os
import signal
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def bin_dir():
    """The directory of the built command, examples and test programs."""
    return Path(os.environ.get("SHOAL_BUILD_DIR", ROOT / "build" / "dev")).resolve() / "bin"


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Keeps jobs out of the user's own directories, and TensorFlow off the network."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["NO_GCE_CHECK"] = "true"


@pytest.fixture(scope="session", autouse=True)
def default_signal_dispositions():
    """nohup and a shell's `&` ignore these, and the programs under test would inherit that."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
