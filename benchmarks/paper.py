"""`speedtune compare --preset paper`, with a MinIO server behind 17 ms of round trip for its remote run.

The arguments go to that command.
"""

import os
import subprocess
import sys

from remote import BUCKET, places, servers

if __name__ == "__main__":
    with places() as ports:
        command = [sys.executable, "-m", "speedtune", "compare", "--preset", "paper", "--remote", BUCKET, *sys.argv[1:]]
        sys.exit(subprocess.run(command, env=os.environ | servers.aws_variables(ports["17 ms"])).returncode)
